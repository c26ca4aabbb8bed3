#include "raddle/Routing/Router.h"

#include "Routing/Latent.h"
#include "Routing/Reasons.h"
#include "Routing/Table.h"
#include "raddle/Routing/Listed.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"

#include <bit>

namespace raddle {
namespace {

static_assert(std::ranges::all_of(kElementTypes,
                                  [](const ElementInfo &row) { return &infoOf(row.type) == &row; }),
              "the rows must be in the order of the enum");

/// The most that `#raddle.split` allows.
constexpr int64_t kLongestTime = 1000;

/// Up to this many keys, small tiles beat large ones that leave multiprocessors idle.
constexpr int64_t kFewItemsKeys = 512;

/// A row of tall tiles takes this many percent of the time. It also saves some of the lookups of
/// pages and of ragged sequences.
constexpr int64_t kTallCost = 95, kLookingTallCost = 93;

/// Up to this many keys, tall tiles lose more on a window's edges than they gain within it, unless
/// they also save lookups or widening.
constexpr int64_t kMostNarrowKeys = 2048;

bool hasTypes(const AttentionProblem &problem) {
  return problem.types &&
         (problem.elementBytes == 0 || problem.elementBytes == infoOf(problem.types->q).bytes());
}

/// The shared memory of the rings of a kernel with a producer.
int64_t ringBytes(const AttentionProblem &problem, const Tiling &tiling) {
  constexpr int64_t kBarriers = 1024;
  int64_t each = infoOf(problem.computed()).bytes();
  int64_t key = inPanels(each * tileChannels(problem.headDim, tiling.depth)),
          value = inPanels(each * tileChannels(problem.valueDim, tiling.width));
  int64_t bytes =
      (tiling.prefetch ? 2 : 1) * tiling.rows * key + tiling.stages * tiling.keys * (key + value);
  for (int64_t element : problem.arrayBytes)
    bytes += tiling.ahead * tiling.rows * inPanels(element * tiling.keys);
  for (auto [storage, channels] : {std::pair(problem.keyStorage, problem.headDim),
                                   std::pair(problem.valueStorage, problem.valueDim)})
    bytes += storage == Storage::Codes ? tiling.ahead * tiling.keys * inPanels(channels) : 0;
  return bytes + kBarriers;
}

/// Gives the bias and the mask's array their rings, and gives up what matters least to fit them.
Tiling withArrays(const AttentionProblem &problem, Tiling tiling, const TargetInfo &target) {
  if (problem.arrayBytes.empty())
    return tiling;
  // Beside wide sums, the registers hold 128 keys of only one array of up to 16 bits, and only if
  // the producer needs none for a cache's bounds.
  bool crowded = problem.arrayBytes.size() > 1 || problem.arrayBytes[0] > 2 || problem.cached;
  if (crowded && problem.valueDim > 64)
    tiling.keys = std::min<int64_t>(tiling.keys, problem.valueDim > 192 ? 48 : 64);
  if (problem.hasViews())
    tiling.keys = std::min<int64_t>(tiling.keys, 64);
  // Narrowed queries would take as many stages as the arrays.
  tiling.prefetch &= !problem.narrowsQueries();
  Tiling fitted = tiling;
  fitted.ahead = 2;
  while (ringBytes(problem, fitted) > target.sharedBytesEach(tiling.resident)) {
    if (fitted.stages > 2)
      --fitted.stages;
    else if (fitted.ahead > 1)
      --fitted.ahead;
    else if (!std::exchange(fitted.prefetch, false))
      return tiling;
  }
  return fitted;
}

/// A score that grows along the keys, as ALiBi's does, would spoil most guesses. A guess keeps its
/// scores too, which leaves no registers for arrays, dropout or the scales of single keys.
bool suitsGuessing(const AttentionProblem &problem) {
  return !problem.changesScores && !problem.invariant && !problem.drops && !problem.scalesKeys &&
         problem.arrayBytes.empty();
}

/// A guess writes its weights where the dot of the step before reads them, so it does not hold
/// that dot back.
Tiling guessing(Tiling tiling) {
  tiling.guess = true;
  tiling.lazy = tiling.hold = false;
  return tiling;
}

Tiling smallTiles(const AttentionProblem &problem, const Choice &choice) {
  return suitsGuessing(problem) ? guessing(choice.small) : choice.small;
}

std::optional<ShortSequences> chooseShort(const AttentionProblem &problem, const Choice &choice,
                                          const TargetInfo &target) {
  if (choice.shortKeys == 0 || problem.ragged || problem.raggedKeys || problem.pageSize ||
      problem.blockwise || problem.invariant || problem.maxScratchBytes)
    return std::nullopt;
  // That plan has no block map, so it must give way where one would pay.
  bool wantsMap = problem.predicate || (problem.mapsBias() && !problem.biasByHead);
  return ShortSequences{withArrays(problem, smallTiles(problem, choice), target),
                        wantsMap ? std::min(choice.shortKeys, kMostUnmappedKeys) : choice.shortKeys,
                        2 * target.multiprocessors,
                        problem.route ? 0
                        : wantsMap    ? kMostUnmappedKeys / 4
                                      : kFewItemsKeys};
}

/// Three consumers have registers for little more than a plain softmax. Their producer has some for
/// four pages at a step, but not beside a queue or relays.
std::optional<TallTiles> chooseTall(const AttentionProblem &problem, const Choice &choice,
                                    const Tiling &tiled, const TargetInfo &target) {
  if (choice.tall.rows == 0 || !tiled.guess || tiled.resident > 1 ||
      (problem.ragged && !problem.raggedKeys))
    return std::nullopt;
  bool looksUp = problem.pageSize || problem.ragged;
  if (!looksUp && !choice.tall.paired && problem.window().value_or(INT64_MAX) <= kMostNarrowKeys)
    return std::nullopt;
  if (problem.pageSize && (problem.hasViews() || problem.predicate || *problem.pageSize % 16 != 0))
    return std::nullopt;
  // A table of blocks beside a band, as FlexAttention's are, often says no more than the band.
  bool mayBeBand =
      problem.judgesPredicate() && !problem.pairwise && (problem.left || problem.right);
  if (problem.predicate && !mayBeBand)
    return std::nullopt;
  if (choice.tall.paired &&
      (problem.headDim <= 64 || problem.headDim % infoOf(ElementType::E4M3).wgmmaDepth != 0))
    return std::nullopt;
  TallTiles tall = {guessing(choice.tall), looksUp ? kLookingTallCost : kTallCost,
                    target.multiprocessors};
  tall.tiling.claim = tiled.claim;
  return tall;
}

/// A `depth` or `width` that pads a head to the CPU's vectors of 8, where that is less than to 16.
int64_t cpuChannels(int64_t dim) {
  int64_t padded = Numbers::ceilDiv(dim, 8) * 8;
  return padded < paddedChannels(dim) ? padded : 0;
}

/// The listed route takes the split route's tiles, whose rows are also the heads of one query.
Cases chooseListed(const AttentionProblem &problem, Split split, const TargetInfo &target) {
  Tiling &tiling = split.tiling;
  // Neighbouring queries list many of the same keys.
  tiling.once = false;
  // A step's keys are copied fastest if they lie in one block.
  if (problem.list->block % tiling.keys != 0 && problem.list->block % 64 == 0 && !tiling.fp8)
    tiling.keys = 64;
  if (!target.isGpu && problem.list->heads > problem.kvHeads)
    tiling.rows = 4;
  if (problem.route == "tiled")
    return {tiling, std::nullopt};
  return {std::nullopt, split};
}

/// Under `invariant(all)`, both routes take the same steps, and keep a second set of sums: those of
/// the partitions so far. So the steps are narrower than either route's usual ones.
void takeEqualSteps(const AttentionProblem &problem, const Table &table, const Choice &choice,
                    const TargetInfo &target, Tiling &tiled, Split &split) {
  constexpr int64_t kMostChannels = 128;
  Tiling &steps = split.tiling;
  if (target.isGpu && tileChannels(problem.valueDim, steps.width) > kMostChannels)
    steps.width = kMostChannels;
  if (steps.fp8 || problem.hasViews()) {
    steps.resident = 1;
    split.fill = table.fill;
  }
  Tiling own = steps;
  own.claim = tiled.claim;
  own.once = false;
  own.resident = 1;
  // The CPU's dots of fewer rows add in another order.
  if (!target.isGpu) {
    steps.rows = choice.split.rows;
    own.rows = tiled.rows;
  }
  if (table.producer && !table.square && choice.widest <= 256 && problem.arrayBytes.empty()) {
    const Tiling &usual = choice.tiling;
    own.rows = 128;
    own.stages = !problem.hasViews() && choice.widest <= 128 && steps.keys * choice.widest <= 8192
                     ? 4
                     : usual.stages;
    own.ahead = usual.ahead;
    own.prefetch = usual.prefetch;
    // The joined sums take the registers that a second step's scores would.
    own.overlap = usual.overlap && (steps.keys <= 64 || choice.widest <= 64);
    own.hold = usual.hold && own.overlap;
    own.turns = usual.turns;
  }
  tiled = own;
}

/// Whether sequences of any length take the tiles of short ones.
bool suitsSmallTiles(const AttentionProblem &problem, const Choice &choice) {
  if (choice.small.rows == 0 || problem.blockwise)
    return false;
  // Large tiles would lie mostly outside a narrow window.
  if (problem.window().value_or(INT64_MAX) <= choice.narrowKeys)
    return true;
  // An array doubles a narrow head's work on each score, which three small blocks hide best.
  return choice.widest <= 64 && !problem.arrayBytes.empty() && !problem.pageSize;
}

/// A narrow head's tile takes the copiers longer to start than memory to bring. More keys need the
/// registers of a plain softmax, and would straddle the ends of a window or of blocks.
bool suitsLongGathers(const AttentionProblem &problem, const Choice &choice) {
  return choice.widest <= 64 && suitsGuessing(problem) && !problem.hasViews() &&
         !problem.predicate && !problem.list && !problem.window();
}

Cases chooseCases(const AttentionProblem &problem, const Table &table, const Choice &choice,
                  const TargetInfo &target) {
  bool gpu = target.isGpu;
  Tiling tiled = choice.tiling;
  Times times = choice.times;
  if (choice.guessCost != 0 && suitsGuessing(problem))
    tiled = guessing(tiled);
  // Work that the device lists comes in a queue, and needs no counter.
  tiled.claim = table.producer && !problem.ragged && (problem.uneven() || problem.cached);
  // The counter gives way to a cap where it is all the scratch.
  if (!problem.predicate &&
      problem.maxScratchBytes.value_or(INT64_MAX) < RADDLE_WORKSPACE_ALIGNMENT)
    tiled.claim = false;

  // A predicate or a score function needs registers of its own.
  if (gpu && (problem.predicate || problem.changesScores)) {
    if (table.producer) {
      // Where the exponentials bound two consumers, a block that a predicate cuts would hold up
      // both. They have the third's registers, for a guess's weights beside those of the step
      // before.
      if (tiled.rows > 128 && problem.predicate) {
        tiled.turns = false;
        tiled.stagger = tiled.hold = tiled.overlap && problem.arrayBytes.empty();
      }
      // Turns cost these heads up to 4% beside an array of scores.
      tiled.turns &= choice.widest != 128 || !problem.changesScores || problem.arrayBytes.empty();
      tiled.rows = std::min<int64_t>(tiled.rows, 128);
    } else {
      tiled = choice.split;
      times.cost = 100;
    }
    tiled.keys = choice.widest > 128 && !tiled.fp8 ? std::min<int64_t>(tiled.keys, 64) : tiled.keys;
  }
  // The split route's times are relative to the tiled route's.
  if (tiled.guess)
    for (int64_t *time : {&times.cost, &times.merge, &times.read})
      *time = *time * 100 / choice.guessCost;
  if (suitsSmallTiles(problem, choice)) {
    bool claim = tiled.claim;
    tiled = smallTiles(problem, choice);
    tiled.claim = claim;
  }
  tiled.lazy &= !problem.invariant;
  // The scales of single keys need registers too.
  if (gpu && problem.scalesKeys && tiled.fp8)
    tiled.rows = 128;
  else if (gpu && problem.scalesKeys)
    tiled.keys = std::min<int64_t>(tiled.keys, 64);
  Split split = {choice.split, std::max(kFewQueries, choice.split.rows / problem.headsPerKVHead()),
                 table.fill * choice.split.resident, times};
  // One consumer keeps up with pairs of codes, unless it has more to do for each key.
  if (split.tiling.fp8 && problem.suitsCodePairs && !problem.scalesKeys && !problem.predicate &&
      !problem.changesScores) {
    split.tiling.resident = 1;
    split.fill = table.fill;
  }
  // Narrowed queries stay in registers, which leaves room for a second stage.
  if (problem.narrowsQueries() && std::exchange(split.tiling.prefetch, false))
    split.tiling.stages = 2;
  if (table.producer && !table.square)
    tiled = withArrays(problem, tiled, target);
  if (gpu) {
    split.multiprocessors = target.multiprocessors;
    // A share of a GPU still has all of its memory's speed, which serves fewer items sooner. If
    // memory is slower, that costs only a needless merge.
    split.times.read =
        std::min(times.read * target.multiprocessors / kMultiprocessors, kLongestTime);
  }
  if (problem.weighsRoutes(split))
    split.queries = kFewQueries;

  // The copiers gather small pages best in long runs, and invariant blocks must suit any page.
  if (table.producer && choice.widest <= 128 && choice.split.resident == 1 &&
      (problem.invariant || (problem.pageSize && !tmaTakesPages(*problem.pageSize))))
    split.tiling.keys = suitsLongGathers(problem, choice) ? 192 : 128;
  // The CPU computes every row of a tile, so a decode's has few to spare.
  if (!gpu && choice.widest >= std::max(problem.headDim, problem.valueDim)) {
    split.tiling.rows = std::clamp<int64_t>(std::bit_ceil<uint64_t>(problem.headsPerKVHead()), 4,
                                            split.tiling.rows);
    tiled.depth = split.tiling.depth = cpuChannels(problem.headDim);
    tiled.width = split.tiling.width = cpuChannels(problem.valueDim);
  }
  if (problem.allQueries)
    takeEqualSteps(problem, table, choice, target, tiled, split);
  // Three quarters of the multiprocessors can take all that memory gives. Resident blocks spread
  // over all of them. The producer of three consumers, or of resident blocks, has no registers for
  // following a launch. Without a cache there are seldom decodes, and following an empty launch
  // costs 4 us.
  if (table.producer && problem.ragged && !problem.raggedKeys && !problem.list &&
      tiled.rows <= 128 && tiled.resident == 1)
    split.share = split.tiling.resident > 1 ? 100 : 75;
  tiled = withSharing(problem, tiled, target);
  split.tiling = withSharing(problem, split.tiling, target);
  // A latent cache is read once by a decode, however many blocks of rows its heads make.
  split.tiling.once |= split.tiling.halves;
  if (problem.list)
    return chooseListed(problem, split, target);
  if (problem.route != "tiled" && (problem.route == "split" || problem.partitions > 1))
    return {std::nullopt, split};
  return {tiled, problem.route == "tiled" ? std::nullopt : std::optional(split), false,
          chooseShort(problem, choice, target), chooseTall(problem, choice, tiled, target)};
}

std::optional<CallSizes<int64_t>> sizesOf(const AttentionProblem &problem) {
  if (!problem.batch || !problem.queries || !problem.capacity)
    return std::nullopt;
  return {{*problem.batch, *problem.queries, *problem.capacity}};
}

/// Drops a route that no call can take.
void prune(const AttentionProblem &problem, Cases &cases) {
  if (problem.list && cases.split)
    cases.tiled.reset();
  if (!cases.tiled || !cases.split || !problem.queries)
    return;
  int64_t surely = cases.split->queries, perhaps = surely;
  if (problem.weighsRoutes(*cases.split)) {
    Numbers m;
    perhaps = std::max(surely, problem.capacity.value_or(INT64_MAX) - 1);
    if (std::optional<CallSizes<int64_t>> call = sizesOf(problem))
      surely = perhaps = fewQueries(m, problem, cases, *call);
  }
  if (*problem.queries <= surely)
    cases.tiled.reset();
  else if (!problem.ragged && *problem.queries > perhaps)
    cases.split.reset();
}

/// Drops the plan for short sequences if no call can take it.
void pruneShort(const AttentionProblem &problem, Cases &cases) {
  Numbers m;
  auto takesIt = [&](int64_t unknown) {
    return takesShortPlan(m, problem, cases,
                          {problem.batch.value_or(unknown), problem.queries.value_or(unknown),
                           problem.capacity.value_or(0)}) != 0;
  };
  if (!cases.tiled || problem.list || !(takesIt(1) || takesIt(RADDLE_MAX_AXIS)))
    cases.shortSequences.reset();
}

void pruneTall(const AttentionProblem &problem, Cases &cases) {
  Numbers m;
  // A choice on the device takes scratch, which must not depend on which sizes are known.
  bool known = problem.batch && problem.queries && (problem.capacity || !problem.raggedKeys) &&
               !problem.choosesOnDevice(cases);
  if (!cases.tiled || problem.list ||
      (known &&
       takesTallPlan(m, problem, cases,
                     {*problem.batch, *problem.queries, problem.capacity.value_or(0)}) == 0))
    cases.tall.reset();
}

void measureListed(const AttentionProblem &problem, AttentionPlan &plan) {
  std::optional<CallSizes<int64_t>> call = sizesOf(problem);
  plan.sized = call && problem.list->entries;
  if (!call || !problem.list->entries)
    return;
  Numbers m;
  ListedWork<int64_t> work = countListedWork(m, problem, plan.cases, *call, *problem.list->entries);
  Scratch<Numbers> scratch = listedScratch(m, problem, {problem, plan.cases}, *call, work);
  plan.partitions = work.parts;
  plan.scratchBytes = scratch.bytes;
  plan.maxIntermediate = scratch.largest;
}

/// Fills in the figures of a plan whose cases are those of one call.
void measure(const AttentionProblem &problem, AttentionPlan &plan) {
  if (problem.list)
    return measureListed(problem, plan);
  const Cases &cases = plan.cases;
  plan.scratchBytes = counterBytes(problem, cases, cases.split.has_value());
  std::optional<CallSizes<int64_t>> call = sizesOf(problem);
  plan.sized = call || (!cases.split && !cases.composed && !problem.ragged &&
                        !problem.maps(cases, /*split=*/false) && !cases.shortSequences);
  if (!call)
    return;
  Numbers m;
  auto record = [&](const Scratch<Numbers> &scratch) {
    plan.scratchBytes = scratch.bytes;
    plan.maxIntermediate = scratch.largest;
  };
  if (cases.split) {
    SplitWork<int64_t> work = fitSplitWork(m, problem, cases, *call);
    plan.partitions = work.parts;
    record(splitScratch(m, problem, cases, *call, work));
  } else if (cases.composed) {
    ComposedWork<int64_t> work = fitComposedWork(m, problem, cases, *call);
    record(composedScratch(m, problem, cases, *call, work));
    plan.reasons.push_back(
        llvm::formatv("blocks: {0}, each of up to {1} tiles with {2} rows of {3} scores",
                      Numbers::ceilDiv(work.tiles, std::max<int64_t>(work.blockTiles, 1)),
                      work.blockTiles, work.rows, work.columns));
  } else {
    record(tiledScratch(m, problem, cases, *call));
  }
}

} // namespace

ElementType AttentionProblem::computed() const {
  return hasTypes(*this) ? types->q : floatOfBytes(elementBytes);
}

int64_t AttentionProblem::keyBytes() const {
  int64_t values = sharesKeys ? 0 : valueDim;
  if (!hasTypes(*this))
    return (headDim + values) * elementBytes;
  return headDim * infoOf(types->k).bytes() + values * infoOf(types->v).bytes();
}

int64_t AttentionProblem::headsPerKVHead() const {
  return std::max<int64_t>(queryHeads / std::max<int64_t>(kvHeads, 1), 1);
}

std::optional<int64_t> AttentionProblem::window() const {
  std::optional<int64_t> back = chunk ? std::min(left.value_or(*chunk), *chunk - 1) : left;
  if (!back || !right)
    return std::nullopt;
  return std::clamp<int64_t>(std::min(*back, INT64_MAX / 2) + *right + 1, 0, RADDLE_MAX_AXIS);
}

int64_t paddedChannels(int64_t dim) { return llvm::alignTo(dim, 16); }

int64_t tileChannels(int64_t dim, int64_t most) {
  return most == 0 ? paddedChannels(dim) : std::min(paddedChannels(dim), most);
}

int64_t halfChannels(int64_t dim) { return Numbers::ceilDiv(dim, 128) * 64; }

int64_t valueChunks(const AttentionProblem &problem, int64_t width) {
  return llvm::divideCeilSigned(problem.valueDim, tileChannels(problem.valueDim, width));
}

llvm::Expected<AttentionPlan> routeAttention(const AttentionProblem &problem, Target target) {
  return routeAttention(problem, infoOf(target));
}

llvm::Expected<AttentionPlan> routeAttention(const AttentionProblem &problem,
                                             const TargetInfo &target) {
  bool given = problem.given.tiled || problem.given.split;
  Table table = tableFor(target, problem);
  int64_t widest = std::max(problem.headDim, problem.valueDim);
  const Choice *choice =
      llvm::find_if(table.choices, [&](const Choice &c) { return widest <= c.widest; });
  // Listed keys have no composed route, so wider heads take its tiles and repeat their scores.
  Choice inChunks = {0, table.composed, "", table.composed};
  if (problem.list && choice == table.choices.end())
    choice = &inChunks;
  bool forced = problem.route == "composed", composed = forced || choice == table.choices.end();
  if (composed && !forced &&
      (given || problem.route || problem.invariant || problem.partitions > 1))
    return llvm::createStringError(
        llvm::formatv("{0} has head dim {1}, but past {2} attention on {3} has only the composed "
                      "route{4}",
                      widest == problem.headDim ? "q" : "v", widest, table.choices.back().widest,
                      target.name, problem.invariant ? ", which is not invariant" : ""));

  AttentionPlan plan;
  Cases &cases = plan.cases = given      ? problem.given
                              : composed ? Cases{table.composed, std::nullopt, true}
                                         : chooseCases(problem, table, *choice, target);
  prune(problem, cases);
  pruneShort(problem, cases);
  pruneTall(problem, cases);
  if (const Tiling &first = cases.tiled ? *cases.tiled : cases.split->tiling;
      widest > 1024 && (first.depth == 0 || first.width == 0))
    return llvm::createStringError("a plan for a head dim past 1024 needs a depth and a width");
  plan.route = composed         ? "composed"
               : problem.list   ? "listed"
               : !cases.split   ? "tiled"
               : !cases.tiled   ? "split"
               : problem.ragged ? "tiled and split"
                                : "tiled or split";
  if (!cases.tiled || !cases.split || problem.ragged)
    measure(problem, plan);
  explain(problem, table, target.isGpu,
          given       ? "given by the op"
          : !composed ? choice->why
          : forced    ? "forced by the op"
                      : "no fused plan has heads this wide",
          plan);
  if (!problem.maxScratchBytes || !plan.sized)
    return plan;

  if (plan.scratchBytes > *problem.maxScratchBytes)
    return llvm::createStringError(
        llvm::formatv("max_scratch_bytes is {0}, but the call needs at least {1}",
                      *problem.maxScratchBytes, plan.scratchBytes));
  AttentionProblem uncapped = problem;
  uncapped.maxScratchBytes.reset();
  int64_t wanted = llvm::cantFail(routeAttention(uncapped, target)).scratchBytes;
  plan.capped = wanted != plan.scratchBytes;
  if (plan.capped)
    plan.reasons.push_back(
        llvm::formatv("capped: without max_scratch_bytes, it would take {0} bytes", wanted));
  return plan;
}

} // namespace raddle

#include "raddle/Routing/Router.h"

#include "raddle/Routing/Work.h"
#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"

namespace raddle {
namespace {

/// One row of the table: the tiling for head dims up to `widest`.
struct Choice {
  int64_t widest;
  Tiling tiling;
  const char *why;
  /// Decode is bound by memory, which is fastest with few bytes in flight.
  Tiling split;
};

// docs/performance.md has the measurement behind each choice.
constexpr Choice kSm90Table[] = {
    {64,
     {.rows = 192, .keys = 128, .stages = 4, .prefetch = true, .overlap = true, .turns = true},
     "narrow heads are bound by the exponentials, which three consumers hide best",
     {.rows = 64, .keys = 128, .stages = 2, .prefetch = true, .once = true}},
    {128,
     {.rows = 128, .keys = 128, .stages = 2, .prefetch = true, .overlap = true, .hold = true},
     "a square tile wastes least on a mask's edge, and leaves room to prefetch queries",
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .once = true}},
    {192,
     {.rows = 128, .keys = 96, .stages = 2, .overlap = true, .hold = true, .turns = true},
     "two stages fit shared memory, and more keys lose on short sequences",
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .once = true}},
    {256,
     {.rows = 128, .keys = 80, .stages = 2, .overlap = true, .hold = true, .turns = true},
     "the most keys that fit two stages in shared memory",
     {.rows = 64, .keys = 64, .stages = 2, .prefetch = true, .once = true}},
};

constexpr Choice kCpuTable[] = {
    {1024,
     {.rows = 64, .keys = 64},
     "a step's tiles stay in a core's own cache",
     {.rows = 16, .keys = 64}},
};

/// The work items that fill a target: an H100's multiprocessors, or a fair number of cores.
constexpr int64_t kSm90Fill = 132, kCpuFill = 16;

Cases chooseCases(const AttentionProblem &problem, const Choice &choice, bool gpu) {
  Tiling tiled = choice.tiling;
  // Work that the device lists comes in a queue, and needs no counter.
  tiled.claim = gpu && !problem.ragged && (problem.masked || problem.cached);

  // A predicate or a score function needs registers of its own.
  if (gpu && (problem.predicate || problem.changesScores)) {
    tiled.rows = std::min<int64_t>(tiled.rows, 128);
    tiled.keys = choice.widest > 128 ? 64 : tiled.keys;
  }
  Split split = {choice.split, std::max(kFewQueries, choice.split.rows / problem.headsPerKVHead()),
                 gpu ? kSm90Fill : kCpuFill};

  // The copiers gather small pages best in long runs, and invariant blocks must suit any page.
  if (gpu && choice.widest <= 128 && (problem.invariant || problem.pageSize.value_or(8) % 8 != 0))
    split.tiling.keys = 128;
  if (problem.route == "tiled")
    return {tiled, std::nullopt};
  if (problem.route == "split" || problem.partitions > 1)
    return {std::nullopt, split};
  return {tiled, split};
}

/// Fills in the figures of a plan whose cases are those of one call.
void measure(const AttentionProblem &problem, bool gpu, AttentionPlan &plan) {
  const auto &[tiled, split] = plan.cases;
  bool queued = split ? problem.mayPlan() : problem.ragged;
  plan.counterBytes =
      gpu && !queued && (split ? split->tiling : *tiled).claim ? RADDLE_WORKSPACE_ALIGNMENT : 0;
  plan.scratchBytes = plan.counterBytes;
  plan.sized = (!split && !problem.ragged && !problem.predicate) ||
               (problem.batch && problem.queries && problem.capacity);
  if (!problem.batch || !problem.queries || !problem.capacity)
    return;
  Numbers m;
  CallSizes<int64_t> call = {*problem.batch, *problem.queries, *problem.capacity};
  auto take = [&](int64_t words) {
    int64_t bytes = Numbers::mul(words, 4);
    plan.maxIntermediate = std::max(plan.maxIntermediate, bytes);
    plan.scratchBytes = Numbers::add(
        plan.scratchBytes, static_cast<int64_t>(llvm::alignTo(bytes, RADDLE_WORKSPACE_ALIGNMENT)));
  };
  auto takeList = [&](int64_t entries) {
    take(kQueueWords);
    take(Numbers::mul(entries, kEntryWords));
  };
  for (bool splits : {false, true}) {
    if (!problem.maps(splits) || (splits ? !split : !tiled))
      continue;
    auto [rows, steps] = countMap(m, problem, plan.cases, splits, call);
    take(Numbers::mul(rows, steps + 1));
    take(problem.lacksBounds ? Numbers::mul(rows, steps) : 0);
  }
  if (int64_t entries =
          tiled && problem.ragged ? countTiledEntries(m, problem, plan.cases, call) : 0)
    takeList(entries);
  if (!split)
    return;
  SplitWork<int64_t> work = countSplitWork(m, problem, plan.cases, call);
  plan.partitions = work.parts;
  if (work.planned != 0) {
    takeList(work.entries);
    takeList(work.merges);
  }
  int64_t rows = Numbers::mul(work.partials, problem.kvHeads);
  take(rows);
  take(Numbers::mul(rows, problem.valueDim));
}

std::string describe(const Tiling &tiling, bool gpu, bool queued) {
  std::string text = llvm::formatv("{0} rows by {1} keys", tiling.rows, tiling.keys);
  if (gpu)
    text += llvm::formatv(", {0} consumer{1}, {2} stages{3}{4}, work {5}", tiling.rows / 64,
                          tiling.rows > 64 ? "s" : "", tiling.stages,
                          tiling.overlap ? ", softmax overlapped with a dot" : "",
                          tiling.turns ? ", dots in turns" : "",
                          queued         ? "claimed from a list"
                          : tiling.claim ? "claimed from a counter"
                                         : "dealt evenly");
  return text;
}

void explain(const AttentionProblem &problem, bool gpu, const char *why, AttentionPlan &plan) {
  if (const std::optional<Tiling> &tiled = plan.cases.tiled)
    plan.reasons.push_back("tiled: " + describe(*tiled, gpu, problem.ragged) + "; " + why);
  if (const std::optional<Split> &split = plan.cases.split)
    plan.reasons.push_back(llvm::formatv(
        "split{0}: {1}; {2} query heads share a tile's rows, and keys are partitioned {3}",
        plan.cases.tiled ? llvm::formatv(", for up to {0} queries", split->queries).str() : "",
        describe(split->tiling, gpu, problem.alwaysPlans()), problem.headsPerKVHead(),
        problem.invariant    ? "by position"
        : problem.partitions ? "as the op says"
                             : llvm::formatv("to fill {0} work items", split->fill).str()));
  if (problem.ragged)
    plan.reasons.emplace_back(
        "ragged: a first kernel lists each sequence's work, on the route that suits it");
  if (plan.cases.split && problem.balances())
    plan.reasons.emplace_back("balance: in a batch that can be long, the device gives each "
                              "sequence partitions in proportion to its length");
  if (problem.left || problem.right || problem.chunk) {
    auto side = [](std::optional<int64_t> n) { return n ? std::to_string(*n) : "any"; };
    plan.reasons.push_back("mask: a row sees one run of keys, " + side(problem.left) +
                           " back and " + side(problem.right) + " ahead" +
                           (problem.chunk ? ", within its chunk of " + side(problem.chunk) : "") +
                           "; only blocks on an edge are masked");
  }
  if (problem.predicate)
    plan.reasons.push_back(
        std::string("predicate: a block map, made on the device ") +
        (problem.lacksBounds ? "from bounds and from its values" : "from bounds alone") +
        ", lists the blocks to visit");
  for (int64_t dim : {problem.headDim, problem.valueDim}) {
    if (paddedChannels(dim) != dim)
      plan.reasons.push_back(
          llvm::formatv("head dim {0}: padded with zeros to {1}", dim, paddedChannels(dim)));
    if (problem.headDim == problem.valueDim)
      break;
  }
  if (gpu && problem.pageSize.value_or(8) % 8 != 0)
    plan.reasons.emplace_back("pages: copied row by row, since TMA needs a multiple of 8 slots");
  if (gpu)
    plan.reasons.emplace_back("loads: TMA for each of q, k and v whose address and strides are "
                              "multiples of 16 bytes, else slower predicated loads");
}

} // namespace

int64_t AttentionProblem::headsPerKVHead() const {
  return std::max<int64_t>(queryHeads / std::max<int64_t>(kvHeads, 1), 1);
}

std::optional<int64_t> AttentionProblem::window() const {
  std::optional<int64_t> back = chunk ? std::min(left.value_or(*chunk), *chunk - 1) : left;
  if (!back || !right)
    return std::nullopt;
  return std::clamp<int64_t>(std::min(*back, INT64_MAX / 2) + *right + 1, 0, RADDLE_MAX_AXIS);
}

int64_t paddedChannels(int64_t dim) { return llvm::alignTo(dim, 64); }

llvm::Expected<AttentionPlan> routeAttention(const AttentionProblem &problem, Target target) {
  bool gpu = target != Target::Cpu;
  if (gpu && problem.elementBytes != 2)
    return llvm::createStringError("q holds f32, but attention on " + nameOf(target) +
                                   " takes f16 or bf16");
  llvm::ArrayRef<Choice> table = gpu ? llvm::ArrayRef(kSm90Table) : llvm::ArrayRef(kCpuTable);
  int64_t widest = std::max(problem.headDim, problem.valueDim);
  const Choice *choice = llvm::find_if(table, [&](const Choice &c) { return widest <= c.widest; });
  if (choice == table.end())
    return llvm::createStringError(llvm::formatv(
        "{0} has head dim {1}, but attention on {2} takes at most {3}",
        widest == problem.headDim ? "q" : "v", widest, nameOf(target), table.back().widest));

  AttentionPlan plan;
  bool given = problem.given.tiled || problem.given.split;
  Cases &cases = plan.cases = given ? problem.given : chooseCases(problem, *choice, gpu);
  if (cases.tiled && cases.split && problem.queries) {
    if (*problem.queries <= cases.split->queries)
      cases.tiled.reset();
    else if (!problem.ragged)
      cases.split.reset();
  }
  plan.route = !cases.split     ? "tiled"
               : !cases.tiled   ? "split"
               : problem.ragged ? "tiled and split"
                                : "tiled or split";
  if (!cases.tiled || !cases.split || problem.ragged)
    measure(problem, gpu, plan);
  explain(problem, gpu, given ? "given by the op" : choice->why, plan);
  return plan;
}

} // namespace raddle

#include "raddle/Routing/Matmul.h"

#include "llvm/ADT/STLExtras.h"
#include "llvm/Support/FormatVariadic.h"
#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace raddle {
namespace {

/// One target's table. README.md has the measurement behind each choice.
struct MatmulTable {
  Blocks many;
  /// For up to `fewRows` rows an expert. The columns of an interleaved gate must stay columns.
  Blocks few, fewInterleaved;
  int64_t fewRows;
};

constexpr MatmulTable kSm90Matmuls = {
    .many = {.rows = 128, .columns = 256, .depth = 64, .stages = 4},
    .few = {.rows = 32, .columns = 128, .depth = 128, .stages = 4, .swapped = true, .once = true},
    .fewInterleaved = {.rows = 64, .columns = 128, .depth = 128, .stages = 4, .once = true},
    .fewRows = 24};

/// One group has too few large tiles to fill the GPU. With few rows, it takes the first of these
/// whose items make one wave.
constexpr Blocks kSm90Streamed[] = {
    {.rows = 16,
     .columns = 64,
     .depth = 256,
     .stages = 5,
     .swapped = true,
     .once = true,
     .upTo = 16},
    {.rows = 32, .columns = 64, .depth = 256, .stages = 4, .swapped = true, .once = true}};

/// With more, it takes the one whose waves end first. Each has the microseconds of a wave 4,096
/// deep.
using Timed = std::pair<Blocks, int64_t>;
constexpr Timed kSm90Tiled[] = {
    {kSm90Matmuls.many, 42},
    {{.rows = 192, .columns = 128, .depth = 64, .stages = 5}, 33},
    {{.rows = 144, .columns = 128, .depth = 64, .stages = 6, .swapped = true}, 28},
    {{.rows = 128, .columns = 128, .depth = 64, .stages = 6}, 23},
    {{.rows = 128, .columns = 64, .depth = 128, .stages = 4}, 15}};

constexpr Blocks kSm80Few = {.rows = 64, .columns = 128, .depth = 64, .stages = 4};
constexpr MatmulTable kSm80Matmuls = {
    .many = {.rows = 128, .columns = 128, .depth = 64, .stages = 3},
    .few = kSm80Few,
    .fewInterleaved = kSm80Few,
    .fewRows = 32};

constexpr Blocks kSingleBlocks = {.rows = 64, .columns = 128, .depth = 32, .stages = 3};
constexpr Blocks kDoubleBlocks = {.rows = 64, .columns = 64, .depth = 32, .stages = 3};

constexpr Blocks kCpuFew = {.rows = 8, .columns = 64, .depth = 128};
constexpr MatmulTable kCpuMatmuls = {.many = {.rows = 64, .columns = 64, .depth = 128},
                                     .few = kCpuFew,
                                     .fewInterleaved = kCpuFew,
                                     .fewRows = 16};

const MatmulTable &tableOf(const TargetInfo &target) {
  return !target.isGpu ? kCpuMatmuls : target.hasWgmma ? kSm90Matmuls : kSm80Matmuls;
}

MatmulCases casesForOneGroup(int64_t columns, int64_t multiprocessors) {
  auto across = [&](const Blocks &blocks) {
    return std::max<int64_t>(llvm::divideCeilSigned(columns, blocks.columns), 1);
  };
  MatmulCases cases;
  for (Blocks blocks : kSm90Streamed) {
    blocks.upTo = blocks.upTo != 0 ? blocks.upTo : multiprocessors / across(blocks) * blocks.rows;
    // A second wave of these beats tiles that reach past x, which TMA fills slowly.
    blocks.upTo = blocks.upTo >= 64 ? std::max<int64_t>(blocks.upTo, 127) : blocks.upTo;
    if (cases.empty() || blocks.upTo > cases.back().upTo)
      cases.push_back(blocks);
  }
  // Past four waves of the largest tiles, the last one wastes little.
  constexpr int64_t kStep = 16;
  int64_t most = 4 * multiprocessors / across(kSm90Matmuls.many) * kSm90Matmuls.many.rows;
  const Timed *before = nullptr;
  for (int64_t rows = llvm::alignDown(cases.back().upTo, kStep) + kStep; rows <= most;
       rows += kStep) {
    auto timeOf = [&](const Timed &each) {
      int64_t items = llvm::divideCeilSigned(rows, each.first.rows) * across(each.first);
      return llvm::divideCeilSigned(items, multiprocessors) * each.second;
    };
    const Timed *best = std::ranges::min_element(kSm90Tiled, {}, timeOf);
    if (best != std::exchange(before, best))
      cases.push_back(best->first);
    cases.back().upTo = rows;
  }
  if (before == kSm90Tiled)
    cases.pop_back();
  cases.resize(std::min(cases.size(), kMostFewPlans));
  return cases;
}

/// The plans on sm_90a for plain weights, and more rows than are streamed.
MatmulCases casesForManyRows(const MatmulProblem &problem) {
  constexpr int64_t kNarrowColumns = 192, kLeastStagedColumns = 5120;
  Blocks tiles = kSm90Matmuls.many;
  auto padded = [&](int64_t each) { return llvm::alignTo(problem.columns, each); };
  if (!problem.gated && padded(tiles.columns) * 16 >= padded(kNarrowColumns) * 17) {
    tiles.columns = kNarrowColumns;
    tiles.stages = 5;
  }
  // Around 128 rows an expert, half of the experts would need a second tile for a few rows.
  Blocks taller = {.rows = 160,
                   .columns = problem.gated ? 256 : 128,
                   .depth = 64,
                   .stages = problem.gated ? 4 : 6,
                   .swapped = true};
  // Its sums leave no registers for a weight of each row.
  bool fits = !problem.interleaved && !problem.weighs;
  MatmulCases cases = {tiles, fits ? taller : tiles, tiles};
  cases[0].upTo = 112 * problem.experts;
  cases[1].upTo = 144 * problem.experts;
  cases[2].staged = problem.gathers && problem.columns >= kLeastStagedColumns;
  return cases;
}

/// A plan in which the weights are the first operand, `height` of them in each tile.
Blocks swapped(const MatmulProblem &problem, int64_t height, Blocks blocks) {
  blocks.columns = problem.gated ? 2 * height : height;
  blocks.swapped = true;
  // Where rows of codes are not whole lines of the L2, two steps share each line.
  constexpr int64_t kLineBits = 1024;
  blocks.once =
      blocks.upTo != 0 && blocks.rows <= 64 && problem.depth * problem.codeBits % kLineBits == 0;
  blocks.upTo *= std::max<int64_t>(problem.experts, 1);
  return blocks;
}

MatmulCases casesForFp8(const MatmulProblem &problem) {
  // Each item across the result gathers the same rows, at the price of a fence at every step.
  constexpr int64_t kLeastStagedColumns = 8192;
  auto few = [&](int64_t rows, int64_t upTo) {
    bool large = rows > 32 && problem.gated;
    return swapped(
        problem, problem.gated && !large ? 64 : 128,
        {.rows = rows, .depth = kFp8Depth, .stages = large ? 5 : 8, .upTo = upTo, .fp8 = true});
  };
  // The columns of an interleaved gate are one dot, whose result needs registers beside the sums.
  return {few(8, 1),
          few(16, 10),
          few(64, 48),
          {.rows = 128,
           .columns = problem.interleaved ? 128 : 256,
           .depth = kFp8Depth,
           .stages = 4,
           .fp8 = true,
           .staged = problem.gathers && problem.columns >= kLeastStagedColumns}};
}

/// One consumer widens codes more slowly than memory brings them, so two blocks are resident.
MatmulCases casesForFewBytes(const MatmulProblem &problem) {
  auto few = [&](int64_t rows, int64_t stages, int64_t upTo) {
    return swapped(
        problem, 64,
        {.rows = rows, .depth = 256, .stages = stages, .upTo = upTo, .slice = 128, .resident = 2});
  };
  return {few(8, problem.gated ? 3 : 5, 1), few(16, problem.gated ? 2 : 4, 10)};
}

constexpr int64_t kNibbleDepth = 256;

/// Four bits are twice the work a byte, which wants many consumers on a multiprocessor. That is two
/// blocks of two, or three consumers, which have registers only for dealt codes.
MatmulCases casesForFewNibbles(const MatmulProblem &problem) {
  constexpr int64_t kFewestRows = 8, kSmallExpert = 1 << 22;
  bool deals = problem.suitsDealing && !problem.invariant;
  // Without a gate, a short item takes two strips, which halves the starts and ends. A long one
  // takes steps of twice the depth.
  bool twoStrips = !problem.gated && problem.depth <= 4 * kNibbleDepth,
       deep = deals && !problem.gated && !twoStrips;

  // A token or two have few items. Those of small experts have a multiprocessor each.
  Blocks fewest = {.rows = kFewestRows, .depth = kNibbleDepth, .stages = 8, .upTo = 1};
  if (deals && problem.depth * problem.columns > kSmallExpert) {
    bool doubled = deep || (problem.gated && problem.depth % (2 * kNibbleDepth) == 0);
    fewest.depth *= doubled ? 2 : 1;
    fewest.stages = !doubled ? 5 : problem.gated ? 2 : 4;
    fewest.slice = 128;
    fewest.resident = 2;
  }
  MatmulCases cases = {swapped(problem, 64, fewest)};
  cases[0].upTo = std::min(cases[0].upTo, kFewestRows);

  // Up to 16 rows, each of three consumers is a block.
  cases.push_back(swapped(problem, deals && !twoStrips ? 64 : 128,
                          {.rows = 16,
                           .depth = deep ? 2 * kNibbleDepth : kNibbleDepth,
                           .stages = deep    ? 2
                                     : deals ? 3
                                             : 4,
                           .upTo = 10,
                           .slice = 128,
                           .resident = deals           ? 3
                                       : problem.gated ? 1
                                                       : 2}));
  // More rows are loaded once for all three, unless that pads the columns by more than it gains.
  auto padded = [&](int64_t each) { return llvm::alignTo(problem.columns, 2 * each); };
  bool three = deals && problem.gated && padded(192) * 32 <= padded(128) * 33;
  cases.push_back(swapped(
      problem, three ? 192 : 128,
      {.rows = 32, .depth = kNibbleDepth, .stages = three ? 3 : 4, .upTo = 24, .slice = 128}));
  return cases;
}

/// Codes are widened in registers, so they must be the first operand whatever the rows.
MatmulCases casesForViews(const MatmulProblem &problem, const TargetInfo &target) {
  if (!target.isGpu)
    return {swapped(problem, 32, {.rows = 8, .depth = 128, .upTo = kCpuMatmuls.fewRows}),
            swapped(problem, 32, {.rows = 64, .depth = 128})};
  if (target.hasFp8 && problem.suitsFp8)
    return casesForFp8(problem);
  if (infoOf(problem.computed()).wgmmaDepth == 0)
    return {swapped(problem, 64,
                    {.rows = 32, .depth = problem.computed() == ElementType::F64 ? 16 : 32})};
  if (!target.hasWgmma || problem.codeBits == 0)
    return {swapped(problem, 64, {.rows = 16, .depth = 64, .stages = 3, .upTo = 12}),
            swapped(problem, 64, {.rows = 64, .depth = 64, .stages = 3})};
  // A step takes a row of 128 bytes of codes.
  bool nibbles = problem.codeBits == 4;
  int64_t depth = nibbles ? kNibbleDepth : 128;
  MatmulCases cases = nibbles ? casesForFewNibbles(problem) : casesForFewBytes(problem);
  cases.push_back(
      swapped(problem, 128,
              {.rows = 64, .depth = depth, .stages = nibbles ? 3 : 4, .upTo = 48, .slice = 64}));
  cases.push_back(swapped(
      problem, 128,
      {.rows = problem.gated ? 128 : 192, .depth = depth, .stages = nibbles ? 2 : 3, .slice = 64}));
  // Dealing changes which terms are added first.
  for (Blocks &blocks : cases)
    blocks.dealt = problem.suitsDealing && blocks.upTo != 0 && !problem.invariant;
  return cases;
}

MatmulCases chooseCases(const MatmulProblem &problem, const TargetInfo &target) {
  if (problem.weights != Storage::Plain)
    return casesForViews(problem, target);
  // Multiply-adds gain little from a second kernel.
  if (target.isGpu && infoOf(problem.computed()).wgmmaDepth == 0)
    return {problem.computed() == ElementType::F64 ? kDoubleBlocks : kSingleBlocks};
  const MatmulTable &table = tableOf(target);
  MatmulCases cases;
  if (target.hasWgmma && problem.experts == 1 && !problem.activates) {
    cases = casesForOneGroup(problem.columns, target.multiprocessors);
  } else {
    Blocks few = problem.interleaved ? table.fewInterleaved : table.few;
    if (few.swapped) {
      // With about one row an expert, the fewest that a dot takes leave the least to gather.
      cases.push_back(few);
      cases.back().rows = 8;
      cases.back().upTo = problem.experts;
    }
    few.upTo = table.fewRows * problem.experts;
    cases.push_back(few);
    if (target.hasWgmma) {
      llvm::append_range(cases, casesForManyRows(problem));
      return cases;
    }
  }
  cases.push_back(table.many);
  return cases;
}

std::string describe(const Blocks &blocks, bool gpu) {
  std::string text =
      llvm::formatv("{0} rows by {1} columns, {2} deep", blocks.rows, blocks.columns, blocks.depth);
  if (gpu)
    text += llvm::formatv(", {0} stages", blocks.stages);
  if (blocks.resident > 1)
    text += llvm::formatv(", {0} blocks on a multiprocessor", blocks.resident);
  if (blocks.fp8)
    text += ", in FP8";
  if (blocks.follows)
    text += ", starting while the matmul before still runs";
  if (blocks.dealt)
    text += ", on a copy of x in the order of the codes";
  else if (blocks.staged)
    text += ", on a copy of the gathered rows";
  return text + (blocks.swapped ? ", with the weights as the dot's first operand" : "");
}

} // namespace

ElementType MatmulProblem::computed() const {
  bool agrees = element && (elementBytes == 0 || elementBytes == infoOf(*element).bytes());
  return agrees ? *element : floatOfBytes(elementBytes);
}

Blocks routeProduct(ElementType type, std::optional<int64_t> columns, const TargetInfo &target) {
  constexpr int64_t kLeastColumns = 64;
  Blocks blocks = tableOf(target).many;
  if (target.isGpu && infoOf(type).wgmmaDepth == 0)
    blocks = type == ElementType::F64 ? kDoubleBlocks : kSingleBlocks;
  while (columns && blocks.columns / 2 >= std::max(*columns, kLeastColumns))
    blocks.columns /= 2;
  return blocks;
}

MatmulPlan routeMatmul(const MatmulProblem &problem, Target target) {
  return routeMatmul(problem, infoOf(target));
}

MatmulPlan routeMatmul(const MatmulProblem &problem, const TargetInfo &target) {
  bool gpu = target.isGpu;
  MatmulPlan plan;
  MatmulCases &cases = plan.cases =
      problem.given.empty() ? chooseCases(problem, target) : problem.given;
  // The CPU's dots of few rows add in another order.
  if (problem.given.empty() && problem.invariant && !gpu)
    cases = {cases.back()};
  // Launches overlap where blocks have a producer.
  if (problem.given.empty() && problem.isSecond && target.hasTma &&
      infoOf(problem.computed()).wgmmaDepth != 0)
    for (Blocks &blocks : cases)
      blocks.follows = blocks.upTo != 0 || problem.weights == Storage::Plain;
  if (problem.rows)
    cases = {*std::find_if(cases.begin(), cases.end() - 1,
                           [&](const Blocks &blocks) { return *problem.rows <= blocks.upTo; })};
  // With few rows, the weights' bytes are the cost.
  auto routeOf = [](const Blocks &blocks) {
    return blocks.upTo != 0 && blocks.rows <= 64 ? "streamed" : "tiled";
  };
  plan.route = routeOf(cases.front()) == llvm::StringRef(routeOf(cases.back()))
                   ? routeOf(cases.back())
                   : "tiled or streamed";
  for (const Blocks &blocks : llvm::reverse(cases))
    plan.reasons.push_back(llvm::formatv(
        "{0}{1}: {2}{3}", routeOf(blocks),
        blocks.upTo != 0 ? llvm::formatv(", for up to {0} rows", blocks.upTo).str() : "",
        describe(blocks, gpu),
        !problem.given.empty() ? "; given by the op"
        : blocks.upTo != 0     ? ""
                               : "; each expert's tiles in turn, in bands that share a cache"));
  if (problem.gathers)
    plan.reasons.emplace_back("gather: the loads take each row from its token");
  if (problem.activates)
    plan.reasons.emplace_back("activation: applied to the sums before they are stored");
  if (gpu)
    plan.reasons.emplace_back("loads: 16 bytes at a time for each of x and w whose address and "
                              "strides are multiples of that, else slower copies");
  return plan;
}

} // namespace raddle

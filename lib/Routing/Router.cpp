#include "raddle/Routing/Router.h"

#include "raddle-c/module_format.h"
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
  /// Decode is bound by memory, so its stages fill shared memory.
  Tiling split;
};

// docs/performance.md has the measurement behind each tiled choice; the split ones were not swept.
constexpr Choice kSm90Table[] = {
    {64,
     {.rows = 192, .keys = 128, .stages = 4, .prefetch = true, .overlap = true, .turns = true},
     "narrow heads are bound by the exponentials, which three consumers hide best",
     {.rows = 64, .keys = 128, .stages = 6, .prefetch = true, .overlap = true}},
    {128,
     {.rows = 128, .keys = 128, .stages = 2, .prefetch = true, .overlap = true, .hold = true},
     "a square tile wastes least on a mask's edge, and leaves room to prefetch queries",
     {.rows = 64, .keys = 128, .stages = 3, .prefetch = true, .overlap = true}},
    {192,
     {.rows = 128, .keys = 96, .stages = 2, .overlap = true, .hold = true, .turns = true},
     "two stages fit shared memory, and more keys lose on short sequences",
     {.rows = 64, .keys = 64, .stages = 3, .prefetch = true, .overlap = true}},
    {256,
     {.rows = 128, .keys = 80, .stages = 2, .overlap = true, .hold = true, .turns = true},
     "the most keys that fit two stages in shared memory",
     {.rows = 64, .keys = 64, .stages = 3, .overlap = true}},
};

constexpr Choice kCpuTable[] = {
    {1024,
     {.rows = 64, .keys = 64},
     "a step's tiles stay in a core's own cache",
     {.rows = 16, .keys = 64}},
};

/// The work items that fill a target: an H100's multiprocessors, or a fair number of cores.
constexpr int64_t kSm90Fill = 132, kCpuFill = 16;
/// Up to this many queries always take the split route, as do as many as fit one of its tiles.
constexpr int64_t kFewQueries = 16;

Cases chooseCases(const AttentionProblem &problem, const Choice &choice, bool gpu) {
  Tiling tiled = choice.tiling;
  tiled.claim = gpu && (problem.masked || problem.cached);
  // Beside three consumers, the producer has too few registers to walk a cache.
  if (problem.cached)
    tiled.rows = std::min<int64_t>(tiled.rows, 128);
  Split split = {choice.split,
                 std::max(kFewQueries,
                          choice.split.rows / headsPerKVHead(problem.queryHeads, problem.kvHeads)),
                 gpu ? kSm90Fill : kCpuFill};
  split.tiling.claim = gpu && problem.cached;
  // Small pages are gathered by three warps, which take 32 rows each at a time.
  if (gpu && problem.pageSize.value_or(8) % 8 != 0 && split.tiling.keys == 128) {
    split.tiling.keys = 96;
    split.tiling.stages = split.tiling.stages * 128 / 96;
  }
  if (problem.route == "tiled")
    return {tiled, std::nullopt};
  if (problem.route == "split" || problem.partitions > 1)
    return {std::nullopt, split};
  return {tiled, split};
}

int64_t countPartitions(const AttentionProblem &problem, const Split &split) {
  int64_t rows = *problem.queries * headsPerKVHead(problem.queryHeads, problem.kvHeads);
  int64_t units = llvm::SaturatingMultiply<uint64_t>(*problem.batch * problem.kvHeads,
                                                     llvm::divideCeil(rows, split.tiling.rows)) &
                  INT64_MAX;
  int64_t reach = *problem.capacity;
  if (problem.window)
    reach = std::min(reach, *problem.queries + std::min(*problem.window, RADDLE_MAX_AXIS));
  int64_t steps = llvm::divideCeilSigned(reach, split.tiling.keys);
  int64_t wanted = std::max<int64_t>(split.fill / std::max<int64_t>(units, 1), 1);
  return problem.partitions.value_or(steps < kLeastStepsToSplit ? 1 : std::min(wanted, steps));
}

/// Fills in the figures of a plan that has one case.
void measure(const AttentionProblem &problem, bool gpu, AttentionPlan &plan) {
  const std::optional<Split> &split = plan.cases.split;
  plan.sized = !split || (problem.batch && problem.queries && problem.capacity);
  plan.counterBytes =
      gpu && (split ? split->tiling : *plan.cases.tiled).claim ? RADDLE_WORKSPACE_ALIGNMENT : 0;
  plan.scratchBytes = plan.counterBytes;
  if (!split || !plan.sized)
    return;
  plan.partitions = countPartitions(problem, *split);
  if (plan.partitions == 1)
    return;
  int64_t lseBytes = *problem.batch * problem.queryHeads * *problem.queries * plan.partitions * 4;
  plan.maxIntermediate = lseBytes * problem.valueDim;
  for (int64_t bytes : {plan.maxIntermediate, lseBytes})
    plan.scratchBytes += static_cast<int64_t>(llvm::alignTo(bytes, RADDLE_WORKSPACE_ALIGNMENT));
}

std::string describe(const Tiling &tiling, bool gpu) {
  std::string text = llvm::formatv("{0} rows by {1} keys", tiling.rows, tiling.keys);
  if (gpu)
    text += llvm::formatv(", {0} consumer{1}, {2} stages{3}{4}, work {5}", tiling.rows / 64,
                          tiling.rows > 64 ? "s" : "", tiling.stages,
                          tiling.overlap ? ", softmax overlapped with a dot" : "",
                          tiling.turns ? ", dots in turns" : "",
                          tiling.claim ? "claimed from a counter" : "dealt evenly");
  return text;
}

void explain(const AttentionProblem &problem, bool gpu, const char *why, AttentionPlan &plan) {
  if (const std::optional<Tiling> &tiled = plan.cases.tiled)
    plan.reasons.push_back("tiled: " + describe(*tiled, gpu) + "; " + why);
  if (const std::optional<Split> &split = plan.cases.split)
    plan.reasons.push_back(llvm::formatv(
        "split{0}: {1}; {2} query heads share a tile's rows, and keys are partitioned to fill {3} "
        "work items",
        plan.cases.tiled ? llvm::formatv(", for up to {0} queries", split->queries).str() : "",
        describe(split->tiling, gpu), headsPerKVHead(problem.queryHeads, problem.kvHeads),
        split->fill));
  if (problem.masked)
    plan.reasons.emplace_back(
        "mask: unseen keys are skipped, and only blocks on an edge are masked");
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

int64_t headsPerKVHead(int64_t queryHeads, int64_t kvHeads) {
  return std::max<int64_t>(queryHeads / std::max<int64_t>(kvHeads, 1), 1);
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
  if (cases.tiled && cases.split && problem.queries)
    *problem.queries <= cases.split->queries ? cases.tiled.reset() : cases.split.reset();
  plan.route = !cases.split ? "tiled" : !cases.tiled ? "split" : "tiled or split";
  if (!cases.tiled || !cases.split)
    measure(problem, gpu, plan);
  explain(problem, gpu, given ? "given by the op" : choice->why, plan);
  return plan;
}

} // namespace raddle

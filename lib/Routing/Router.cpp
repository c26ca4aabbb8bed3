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
};

// docs/performance.md has the measurement behind each row. Masked work is uneven, so it is claimed.
constexpr Choice kSm90Table[] = {
    {64,
     {.rows = 192, .keys = 128, .stages = 4, .prefetch = true, .overlap = true, .turns = true},
     "narrow heads are bound by the exponentials, which three consumers hide best"},
    {128,
     {.rows = 128, .keys = 128, .stages = 2, .prefetch = true, .overlap = true, .hold = true},
     "a square tile wastes least on a mask's edge, and leaves room to prefetch queries"},
    {192,
     {.rows = 128, .keys = 96, .stages = 2, .overlap = true, .hold = true, .turns = true},
     "two stages fit shared memory, and more keys lose on short sequences"},
    {256,
     {.rows = 128, .keys = 80, .stages = 2, .overlap = true, .hold = true, .turns = true},
     "the most keys that fit two stages in shared memory"},
};

constexpr Choice kCpuTable[] = {
    {1024, {.rows = 64, .keys = 64}, "a step's tiles stay in a core's own cache"},
};

void explain(const AttentionProblem &problem, Target target, AttentionPlan &plan) {
  const Tiling &tiling = plan.tiling;
  if (problem.masked)
    plan.reasons.emplace_back("mask: unseen keys are skipped, only blocks on an edge are masked, "
                              "and the heaviest rows go first");
  for (int64_t dim : {problem.headDim, problem.valueDim}) {
    if (paddedChannels(dim) != dim)
      plan.reasons.push_back(
          llvm::formatv("head dim {0}: padded with zeros to {1}", dim, paddedChannels(dim)));
    if (problem.headDim == problem.valueDim)
      break;
  }
  if (target == Target::Cpu)
    return;
  plan.reasons.push_back(llvm::formatv("schedule: one producer, {0} consumers, {1} stages{2}{3}",
                                       tiling.rows / 64, tiling.stages,
                                       tiling.overlap ? ", softmax overlapped with a dot" : "",
                                       tiling.turns ? ", dots in turns" : ""));
  plan.reasons.emplace_back(tiling.claim ? "work: persistent blocks claim items from a counter"
                                         : "work: items are dealt evenly to persistent blocks");
  plan.reasons.emplace_back("loads: TMA for each of q, k and v whose address and strides are "
                            "multiples of 16 bytes, else slower predicated loads");
}

} // namespace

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
  plan.route = "tiled";
  plan.tiling = choice->tiling;
  plan.tiling.claim |= gpu && problem.masked;
  plan.tiling = problem.forced.value_or(plan.tiling);
  plan.scratchBytes = gpu && plan.tiling.claim ? RADDLE_WORKSPACE_ALIGNMENT : 0;
  plan.reasons.push_back(llvm::formatv("tiles: {0} queries by {1} keys; {2}", plan.tiling.rows,
                                       plan.tiling.keys,
                                       problem.forced ? "given by the op" : choice->why));
  explain(problem, target, plan);
  return plan;
}

} // namespace raddle

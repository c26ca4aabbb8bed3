#include "raddle/Routing/Gradient.h"

#include <algorithm>

namespace raddle {

/// It takes heads of any width.
static Sweep inParts(int64_t bytes, int64_t met) {
  return {.own = 64, .met = met, .depth = 128 / bytes, .width = 256 / bytes};
}

static Sweeps forHopper(const GradientProblem &problem) {
  int64_t widest = std::max(problem.headDim, problem.valueDim);
  Sweep parts = inParts(2, 64);
  if (widest <= 64)
    return {{.own = 128,
             .met = problem.heavy ? 64 : 128,
             .prefetch = problem.heavy || !problem.mayFuse,
             .turns = !problem.heavy && problem.mayFuse,
             .fused = !problem.heavy},
            {.own = 128, .met = problem.heavy ? 64 : 128, .stages = 3, .prefetch = true},
            parts};
  if (widest <= 128)
    return {{.own = 128, .met = 64, .turns = problem.mayFuse, .fused = true},
            {.own = 128, .met = 64, .stages = 3},
            parts};
  // A consumer's registers hold the sums of 320 channels at most.
  bool apart = problem.headDim + problem.valueDim > 320 || problem.heavy;
  if (widest <= 192)
    return {{.own = 128, .met = apart ? 64 : 32, .apart = apart}, {.own = 128, .met = 64}, parts};
  if (widest <= 256)
    return {{.own = 128, .met = 48, .ahead = 1, .apart = true}, {.own = 128, .met = 48}, parts};
  return {parts, parts, parts};
}

static Sweeps withoutProducer(const GradientProblem &problem) {
  int64_t bytes = infoOf(problem.element).bytes(),
          rowBytes = std::max(problem.headDim, problem.valueDim) * bytes;
  Sweep parts = inParts(bytes, 32);
  Sweep whole = {.own = 64, .met = rowBytes <= 128 && bytes == 2 ? 64 : 32};
  if (rowBytes <= 256)
    return {whole, whole, parts};
  if (rowBytes > 512)
    return {parts, parts, parts};
  whole.stages = 1;
  Sweep byKeys = whole;
  byKeys.apart = true;
  return {byKeys, whole, parts};
}

static Sweeps forCpu(const GradientProblem &problem) {
  int64_t most = std::max(problem.headDim, problem.valueDim) <= 1024 ? 0 : 256;
  Sweep all = {.own = 64, .met = 64, .depth = most, .width = most};
  return {all, all, {.own = 64, .met = 64, .depth = 128, .width = 128}};
}

Sweeps routeGradient(const GradientProblem &problem, const TargetInfo &target) {
  if (!target.isGpu)
    return forCpu(problem);
  Sweeps plan = target.hasWgmma && target.hasTma && infoOf(problem.element).wgmmaDepth != 0
                    ? forHopper(problem)
                    : withoutProducer(problem);
  plan.byKeys.fused &= problem.mayFuse;
  // The last group's longest item should end with its shortest.
  plan.byKeys.last = plan.byQueries.last = plan.byQueries.fill = 3 * target.multiprocessors;
  // Few heads at a time stay in the L2. But items of one head wait for each other's turns, and
  // longest where their lengths differ.
  int64_t waves = !plan.byKeys.fused ? 3 : problem.unordered ? 1 : problem.masked ? 5 : 3;
  plan.byKeys.fill = waves * target.multiprocessors;
  return plan;
}

} // namespace raddle

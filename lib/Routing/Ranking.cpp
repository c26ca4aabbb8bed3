#include "raddle/Routing/Ranking.h"

#include "llvm/Support/MathExtras.h"

#include <algorithm>

namespace raddle {

Ranking routeRanking(const RankingProblem &problem, const TargetInfo &target) {
  auto padded = [](int64_t size, int64_t unit, int64_t most) {
    return std::min<int64_t>(llvm::alignTo(size, unit), most);
  };
  if (!target.isGpu)
    return {.keys = 64,
            .heads = padded(problem.heads, 8, 64),
            .depth = padded(problem.headDim, 8, 256),
            .fill = 64};

  // Several waves of items even out the rows' different lengths.
  Ranking plan = {.keys = 128,
                  .heads = padded(problem.heads, 16, 64),
                  .depth = padded(problem.headDim, 16, 128),
                  .fill = 4 * target.multiprocessors};
  if (target.hasFp8 && problem.suitsFp8 && problem.headDim <= kFp8Depth) {
    plan.depth = padded(problem.headDim, infoOf(ElementType::E4M3).wgmmaDepth, kFp8Depth);
    // Such a dot is short, and only other blocks can fill the waits around it.
    plan.resident = 2;
    plan.stages = 5;
    plan.fp8 = true;
    return plan;
  }
  plan.wide = infoOf(problem.element).wgmmaDepth == 0 ||
              std::max(problem.queryStorage, problem.keyStorage) == Storage::Elements;
  // A tile of q that the consumers compute must be as tall as that of k.
  if (plan.wide || problem.queryStorage != Storage::Plain)
    plan.keys = plan.heads = 64;
  if (plan.wide)
    plan.depth = std::min<int64_t>(plan.depth, 32);
  else if (target.hasTma)
    plan.stages = 4;
  return plan;
}

} // namespace raddle

#include "Conversion/RaddleToTile/Experts/EarlyDealing.h"

#include "raddle/Dialect/Tile/IR/Ops.h"

using namespace mlir;

namespace raddle {

bool dealsEarly(GroupedMatmulOp matmul, size_t plan) {
  auto next =
      matmul && matmul->hasOneUse() ? dyn_cast<GroupedMatmulOp>(*matmul->user_begin()) : nullptr;
  if (!next || next.getX() != matmul.getOut() || next.getGather() ||
      next.getDepth() % tile::kDealtTerms != 0)
    return false;
  SmallVector<BlocksAttr> own = matmul.getPlans(), theirs = next.getPlans();
  auto sameRows = [](BlocksAttr a, BlocksAttr b) { return a.getUpTo() == b.getUpTo(); };
  return llvm::equal(own, theirs, sameRows) && own[plan].getSwapped() && theirs[plan].getDealt();
}

} // namespace raddle

#include "Conversion/RaddleToTile/Experts/EarlyCodes.h"

using namespace mlir;

namespace raddle {

QuantizeOp earlyCodesOf(GroupedMatmulOp matmul) {
  constexpr int64_t kColumns = 128;
  auto op = matmul && matmul->hasOneUse() ? dyn_cast<QuantizeOp>(*matmul->user_begin()) : nullptr;
  if (!op || !op.getScaling() || op.getBlock() != ArrayRef<int64_t>{1, kColumns})
    return nullptr;
  // An item's columns must be one block, and all lie in one tile.
  BlocksAttr plan = matmul.getPlanAttr();
  bool isBlock = matmul.getGate() && plan.getColumns() == 2 * kColumns &&
                 matmul.getType().getDimSize(1) >= kColumns;
  return plan.getFp8() && !plan.getSwapped() && isBlock ? op : nullptr;
}

} // namespace raddle

// The constraints on the operands that attention and its gradient have in common.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

mlir::LogicalResult verifyOperands(AttentionOp op);
mlir::LogicalResult verifyOperands(AttentionGradOp op);

} // namespace raddle

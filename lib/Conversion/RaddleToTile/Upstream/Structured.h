// A structured op of `linalg`, elementwise or with one reduction, as one kernel.
#pragma once

#include "Conversion/RaddleToTile/Host.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace raddle {

/// Reports what in `op` has no kernel.
mlir::LogicalResult checkStructured(mlir::linalg::LinalgOp op);

/// False for a use that needs only a tensor's sizes, or the one value that fills it.
bool readsMemory(mlir::OpOperand &use);

void lower(mlir::linalg::LinalgOp op, Host &host);

void lower(mlir::cf::AssertOp op, Host &host);

/// The size of each loop, as an i64. The call is refused unless the operands agree on them.
Values sizesOfLoops(mlir::linalg::LinalgOp op, Host &host);

/// The scalar that `operand` is, or is filled with; else null.
mlir::Value uniformValue(mlir::Value operand);

} // namespace raddle

// `linalg.batch_matmul`, and `linalg.matmul` whose second operand has a dynamic size.
#pragma once

#include "Conversion/RaddleToTile/Host.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace raddle {

void lowerProduct(mlir::linalg::LinalgOp op, BlocksAttr plan, Host &host);

} // namespace raddle

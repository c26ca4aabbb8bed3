// Constant tensors, which become data of the module.
#pragma once

#include "Conversion/RaddleToTile/Host.h"

namespace raddle {

mlir::LogicalResult checkConstant(mlir::arith::ConstantOp op);
void lower(mlir::arith::ConstantOp op, Host &host);

} // namespace raddle

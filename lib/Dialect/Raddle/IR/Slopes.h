// The derivative of a formula.
#pragma once

#include "mlir/IR/Value.h"

namespace raddle {

/// Appends to the formula's block the ops that give the derivative of `value` with respect to
/// `variable`. Returns null if that is 1 everywhere.
mlir::Value addSlope(mlir::Value value, mlir::Value variable);

} // namespace raddle

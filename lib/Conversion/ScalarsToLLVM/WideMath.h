// Transcendental functions in f64. MLIR's approximations are for f32, and a module links no libm.
#pragma once

#include "Conversion/Support/Emitter.h"

namespace raddle {

/// Replaces `op` by arithmetic, if it is such a function. The relative error is under 1e-13.
void expandWideMath(mlir::Operation *op);

} // namespace raddle

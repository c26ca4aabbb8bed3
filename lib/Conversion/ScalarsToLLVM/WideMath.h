// Transcendental functions in f64, since MLIR's approximations are for f32 and a module links no
// libm. And one in f32 that attention needs to be faster than MLIR's.
#pragma once

#include "Conversion/Support/Emitter.h"

namespace raddle {

/// Replaces `op` by arithmetic, if it is such a function. The relative error is under 1e-13.
void expandWideMath(mlir::Operation *op);

/// 2^x for f32, in half the instructions of MLIR's `exp`, which would take a tenth of attention's
/// time. A result below 2^-126 is 0.
mlir::Value singleExp2(Emitter &b, mlir::Value x);

} // namespace raddle

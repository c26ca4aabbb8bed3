// Widens codes two at a time, in the halves of one register.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"
#include "raddle/Routing/Target.h"

namespace raddle::nvidia {

/// `uint4` comes out larger by this, so that one subtraction removes both it and the zero point.
inline double nibbleBias(mlir::Type half) { return half.isF16() ? 1024 : 128; }

/// A vector of two `half`, which is f16 or bf16, with the exact values of two codes. Codes of 8
/// bits are the low half of an i32. Codes of 4 bits lie at the foot of each half, below any bits.
mlir::Value widenPair(Emitter &b, Target target, tile::CodeFormat format, mlir::Value codes,
                      mlir::Type half);

/// The same for two E2M1 codes, but too small by `e2m1Shortfall`.
mlir::Value widenTinyE2M1(Emitter &b, mlir::Value codes, mlir::Type half);
/// That for one of the four `pairs` of a dealt word, which then take fewer instructions.
mlir::Value widenTinyDealtE2M1(Emitter &b, mlir::ValueRange pairs, int64_t pair, mlir::Type half);
inline double e2m1Shortfall(mlir::Type half) { return half.isF16() ? 0x1p14 : 0x1p126; }

/// Two E4M3 codes that are no NaN as bf16, by integer arithmetic and one product. They are
/// half number `which` of `word`.
mlir::Value widenFinitePair(Emitter &b, mlir::Value word, int64_t which);
/// Whether one of the E4M3 codes in these words is NaN.
mlir::Value holdsNaN(Emitter &b, mlir::ValueRange words);

/// The elements of such a vector, as f32.
std::array<mlir::Value, 2> singlesOf(Emitter &b, mlir::Value pair);

} // namespace raddle::nvidia

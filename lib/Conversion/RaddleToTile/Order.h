// Floats as integers of the same order, for the ops that choose the best of them.
#pragma once

#include "Conversion/Support/Emitter.h"

namespace raddle {

inline mlir::Value flipNegative(Emitter &b, mlir::Value bits) {
  return b.select(b.lt(bits, 0), b.bitXor(bits, INT32_MAX), bits);
}

/// An i32 with the order of an f32, in which -0 is 0. NaN is `lowest`, which must be below -inf's.
inline mlir::Value orderOf(Emitter &b, mlir::Value real, int32_t lowest = INT32_MIN) {
  mlir::Value bits =
      b.make<mlir::arith::BitcastOp>(b.getI32Type(), b.select(b.eq(real, 0.0), 0.0, real));
  return b.select(b.ne(real, real), lowest, flipNegative(b, bits));
}

/// The inverse of `orderOf`.
inline mlir::Value floatOf(Emitter &b, mlir::Value order) {
  return b.make<mlir::arith::BitcastOp>(b.getF32Type(), flipNegative(b, order));
}

} // namespace raddle

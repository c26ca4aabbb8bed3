// Roughly how many instructions scalar ops become. The time to compile a kernel follows that.
#pragma once

#include "mlir/IR/Block.h"

namespace raddle {

/// A GPU repeats a body of up to this cost for each of a thread's elements, in registers.
inline constexpr int64_t kMostUnrolledCost = 256;
/// That of reading an element of an array.
inline constexpr int64_t kReadCost = 12;

struct ScalarCosts {
  int64_t of(mlir::Operation &op) const;
  /// Whether `block` is so long that its costly ops are called, and not written out one by one.
  bool isLong(mlir::Block &block) const;
  /// Whether `op` is such an op.
  bool isCostly(mlir::Operation &op) const;

  /// Whether the target has an instruction for that function of an f32.
  bool hasExp = false, hasTanh = false;
};

} // namespace raddle

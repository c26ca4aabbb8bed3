// Where a tensor's dynamic sizes come from.
#pragma once

#include "mlir/IR/Value.h"

namespace raddle {

/// `factor / divisor` times an axis of a tensor, or times a scalar.
struct SizeSource {
  mlir::Value source;
  int64_t axis = 0, factor = 1, divisor = 1;
};

/// For an op's result: one of its operands. The source is null if no one operand gives the size.
SizeSource sizeStep(mlir::Value tensor, int64_t axis);
/// Follows `sizeStep` as far back as it goes, which is at best to an argument.
SizeSource sizeSource(mlir::Value tensor, int64_t axis);

llvm::SmallVector<int64_t> dynamicAxes(mlir::Value tensor);

} // namespace raddle

// What a caller sees of a graph: its host function's arguments, and how they may overlap.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace raddle {

/// The view that stands for a tensor or a cache, or a scalar's own type. Null after an error.
mlir::Type hostType(mlir::Value value);

/// What gives a tensor its size along a dynamic axis: a multiple of an argument's, or a scalar.
struct SizeSource {
  mlir::Value source;
  int64_t axis, factor;
};
SizeSource sizeSource(mlir::Value tensor, int64_t axis);

llvm::SmallVector<int64_t> dynamicAxes(mlir::Value tensor);

/// The graph's arguments, then its results.
llvm::SmallVector<mlir::Value> parametersOf(mlir::func::FuncOp graph);

/// An empty host function, with an argument for each of those.
mlir::func::FuncOp declareHost(mlir::func::FuncOp graph);

} // namespace raddle

// What a caller sees of a graph: its host function's arguments, and how they may overlap.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace raddle {

/// The view that stands for a tensor or a cache, or a scalar's own type. Null after an error.
mlir::Type hostType(mlir::Value value);

/// The argument that gives a tensor its dynamic sizes, axis for axis.
mlir::BlockArgument sizeSource(mlir::Value tensor);

llvm::SmallVector<int64_t> dynamicAxes(mlir::Value tensor);

/// The graph's arguments, then its results.
llvm::SmallVector<mlir::Value> parametersOf(mlir::func::FuncOp graph);

/// An empty host function, with an argument for each of those.
mlir::func::FuncOp declareHost(mlir::func::FuncOp graph);

} // namespace raddle

// What a caller sees of a graph: its host function's arguments, and how they may overlap.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace raddle {

/// The view that stands for a tensor or a cache, or a scalar's own type. Null after an error.
mlir::Type hostType(mlir::Value value);

/// The input that a rope, alone or in an append, turns into `result`; else null.
mlir::Value rotatedInput(mlir::Value result);

/// The graph's arguments, then its results.
llvm::SmallVector<mlir::Value> parametersOf(mlir::func::FuncOp graph);

/// An empty host function, with an argument for each of those.
mlir::func::FuncOp declareHost(mlir::func::FuncOp graph);

} // namespace raddle

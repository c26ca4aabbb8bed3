// The routers' choices, as JSON and as text.
#pragma once

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "raddle/Compiler/Pipelines.h"
#include "llvm/Support/JSON.h"

namespace raddle {

/// Adds an object for each routed op of `graph`; see raddle_plan. A refusal is an error on its op.
mlir::LogicalResult describePlans(mlir::func::FuncOp graph, const CompileOptions &options,
                                  const TargetInfo &target, llvm::json::Array &list);

} // namespace raddle

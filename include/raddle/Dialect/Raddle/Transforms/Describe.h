// The attention in a graph, for a front end that rewrites its own form of that graph.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/JSON.h"

namespace raddle {

/// An object for each softmax, as `raddle_find_attention` in raddle-c/compiler.h says. It leaves
/// ops in the module that nothing uses.
llvm::json::Array describeAttention(mlir::ModuleOp module);

} // namespace raddle

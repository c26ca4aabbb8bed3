// The code of a host function: the `prepare` and `run` of a RaddleFunctionEntry.
#pragma once

#include "Conversion/HostToLLVM/Globals.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace raddle {

enum class Phase : uint8_t { Prepare, Run };

/// Each GPU kernel's place in the module's table, by the name of its binary.
using KernelNumbers = llvm::DenseMap<mlir::StringAttr, int64_t>;

/// Reports the first op that a host function cannot hold.
mlir::LogicalResult checkHostBody(mlir::func::FuncOp host, const KernelNumbers &kernels);

/// Emits one phase of `host`, and returns its symbol.
mlir::StringAttr emitHostPhase(mlir::func::FuncOp host, Phase phase, Globals &globals,
                               const KernelNumbers &kernels);

} // namespace raddle

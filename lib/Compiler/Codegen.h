// LLVM's optimiser and back ends.
#pragma once

#include "mlir/IR/Operation.h"
#include "raddle/Compiler/Pipelines.h"
#include "llvm/Support/Error.h"

namespace raddle {

/// Compiles a `gpu.module` of the llvm and nvvm dialects.
llvm::Expected<std::string> generatePTX(mlir::Operation *module, llvm::StringRef chip);

/// Compiles a module of the llvm dialect to a position-independent ELF object.
llvm::Expected<std::string> generateObject(mlir::Operation *module, const CompileOptions &options);

void initializeBackEnds();

} // namespace raddle

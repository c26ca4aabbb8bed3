// Finds what would crash MLIR's own parser or verifiers, before they see it.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

namespace raddle {

/// An error's message starts with `name`.
llvm::Error screenText(llvm::StringRef text, llvm::StringRef name);

/// For a module that has been parsed, but not verified.
mlir::LogicalResult screenOps(mlir::ModuleOp module);

} // namespace raddle

// Finds what would crash MLIR's own parser or verifiers, before they see it.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "llvm/Support/Error.h"

namespace raddle {

/// An error's message starts with `name` and a line, where the text starts at `firstLine`.
llvm::Error screenText(llvm::StringRef text, llvm::StringRef name, size_t firstLine = 1);

/// For a module that has been parsed, but not verified.
mlir::LogicalResult screenOps(mlir::ModuleOp module);

} // namespace raddle

// Code that a kernel would repeat many times, kept once as a function.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "mlir/IR/SymbolTable.h"

namespace raddle {

class Subroutines {
public:
  /// Moves the ops that `emit` makes into a function, and returns the result of a call of it. The
  /// values that they use become its arguments, but for constants. Equal ops share one function.
  mlir::Value call(Emitter &b, llvm::function_ref<mlir::Value()> emit);

private:
  mlir::LLVM::LLVMFuncOp functionOf(Emitter &b, mlir::Region &body);

  std::optional<mlir::SymbolTable> symbols;
  llvm::DenseMap<llvm::hash_code, llvm::SmallVector<mlir::LLVM::LLVMFuncOp, 1>> functions;
};

} // namespace raddle

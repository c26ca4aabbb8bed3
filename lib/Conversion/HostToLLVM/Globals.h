// Constant data of a compiled module.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/SymbolTable.h"

#include <variant>

namespace raddle {

/// Adds symbols to a module under names of its own, so that no name of a user's reaches a linker.
class Globals {
public:
  /// Eight bytes: an integer, or the address of a symbol.
  using Field = std::variant<int64_t, mlir::StringAttr>;

  explicit Globals(mlir::ModuleOp module) : module(module), symbols(module) {}

  /// The bytes of `text`, and a zero.
  mlir::StringAttr text(llvm::StringRef text);
  /// An array of bytes, at a multiple of 256.
  mlir::StringAttr data(mlir::DenseElementsAttr bytes);
  mlir::StringAttr table(llvm::ArrayRef<Field> fields);
  /// A table of integers alone, which compiles faster.
  mlir::StringAttr words(llvm::ArrayRef<int64_t> integers);
  /// The one table that the module exports.
  void exportTable(llvm::StringRef name, llvm::ArrayRef<Field> fields);
  mlir::LLVM::LLVMFuncOp function(mlir::Location loc, llvm::StringRef name,
                                  mlir::LLVM::LLVMFunctionType type);

private:
  mlir::LLVM::GlobalOp makeTable(llvm::ArrayRef<Field> fields);

  mlir::ModuleOp module;
  mlir::SymbolTable symbols;
  /// Equal layers have equal messages and tables, of which one copy serves.
  llvm::StringMap<mlir::StringAttr> texts;
  llvm::DenseMap<mlir::Attribute, mlir::StringAttr> tables;
};

} // namespace raddle

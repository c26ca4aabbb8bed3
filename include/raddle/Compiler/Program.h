// A parsed program, and what can be made from it.
#pragma once

#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/Diagnostics.h"
#include "raddle/Compiler/Pipelines.h"
#include "llvm/Support/JSON.h"
#include "llvm/Support/SourceMgr.h"

namespace raddle {

class Program {
public:
  /// Of a text without the data of its constants, and of a whole file.
  static constexpr size_t kMaxBytes = size_t{32} << 20, kMaxFileBytes = size_t{1} << 30;
  static constexpr int kMaxNesting = 128;

  /// `text` may also be MLIR bytecode. Errors give their place in the file `name`, unless that is
  /// empty.
  static llvm::Expected<std::unique_ptr<Program>> parse(llvm::StringRef text, llvm::StringRef name);

  mlir::ModuleOp module() { return *root; }

  /// A list with the plan of each routed op; each plan's "text" explains it.
  llvm::Expected<llvm::json::Array> plans(const CompileOptions &options);

  /// Runs `buildImportPipeline`, after which the reference interpreter knows the program's ops.
  llvm::Error normalize();
  /// See raddle_find_attention.
  llvm::json::Array findAttention();
  /// The passes' remarks and warnings so far, such as of a softmax that is not raised; a line each.
  llvm::StringRef remarks() const { return said; }

  // Each of these lowers the program in place, so only one may be called.
  llvm::Expected<std::string> emitIR(const CompileOptions &options, Level level);
  llvm::Expected<std::string> emitPTX(const CompileOptions &options);
  llvm::Expected<std::string> emitObject(const CompileOptions &options);
  /// An object that can be linked beside other modules. It exports its table as `symbol`, a C
  /// identifier. If that is empty, it does so as `raddle_module` and, for each function F, as
  /// `raddle_module_of_F`; these names are weak.
  llvm::Expected<std::string> emitLinkable(const CompileOptions &options, llvm::StringRef symbol);

private:
  explicit Program(llvm::StringRef name);
  llvm::Error lower(const CompileOptions &options, Level level);
  llvm::Error takeErrors();

  mlir::MLIRContext context;
  llvm::SourceMgr sources;
  std::string errors, said;
  llvm::raw_string_ostream errorStream;
  std::unique_ptr<mlir::ScopedDiagnosticHandler> plainHandler;
  std::unique_ptr<mlir::SourceMgrDiagnosticHandler> placedHandler;
  mlir::OwningOpRef<mlir::ModuleOp> root;
};

/// Links an object into a shared object, with the system's linker, and seals it with digests.
llvm::Expected<std::string> linkSharedObject(llvm::StringRef object);

} // namespace raddle

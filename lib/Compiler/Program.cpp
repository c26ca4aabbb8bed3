#include "raddle/Compiler/Program.h"

#include "Compiler/Codegen.h"
#include "Compiler/Plans.h"
#include "Compiler/Screening.h"

#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/LLVMDialect.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Verifier.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Pass/PassInstrumentation.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Raddle/Transforms/Describe.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Dialect/Tile/IR/Ops.h"
#include "llvm/ADT/StringExtras.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;
using llvm::Expected;

namespace raddle {

Program::Program(StringRef name) : errorStream(errors) {
  DialectRegistry registry;
  registerDialects(registry);
  context.appendDialectRegistry(registry);
  context.printOpOnDiagnostic(false);
  if (name.empty())
    plainHandler = std::make_unique<ScopedDiagnosticHandler>(
        &context, [this](Diagnostic &diagnostic) { errorStream << diagnostic << '\n'; });
  else
    placedHandler = std::make_unique<SourceMgrDiagnosticHandler>(sources, &context, errorStream);
  context.getDiagEngine().registerHandler([this](Diagnostic &diagnostic) {
    if (diagnostic.getSeverity() == DiagnosticSeverity::Warning) {
      said += "warning: " + diagnostic.str() + "\n";
      return success();
    }
    if (diagnostic.getSeverity() != DiagnosticSeverity::Remark)
      return failure();
    if (auto place = diagnostic.getLocation()->findInstanceOf<FileLineColLoc>())
      said += llvm::formatv("{0}:{1}:{2}: ", place.getFilename().getValue(), place.getLine(),
                            place.getColumn());
    said += "remark: " + diagnostic.str() + "\n";
    return success();
  });
}

llvm::Error Program::takeErrors() {
  return llvm::createStringError(StringRef(std::exchange(errors, "")).rtrim());
}

Expected<std::unique_ptr<Program>> Program::parse(StringRef text, StringRef name) {
  StringRef subject = name.empty() ? "the program" : name;
  text.consume_front("\xEF\xBB\xBF");
  if (text.size() > kMaxFileBytes)
    return llvm::createStringError(subject + " is over the limit of 1 GiB");
  if (!isBytecode(llvm::MemoryBufferRef(text, name))) {
    if (text.contains('\0'))
      return llvm::createStringError(subject + " is neither MLIR text in UTF-8 nor MLIR bytecode");
    if (llvm::Error error = screenText(text, subject))
      return error;
  }

  std::unique_ptr<Program> program(new Program(name));
  program->sources.AddNewSourceBuffer(llvm::MemoryBuffer::getMemBufferCopy(text, name), SMLoc());
  program->root = parseSourceFile<ModuleOp>(
      program->sources, ParserConfig(&program->context, /*verifyAfterParse=*/false));
  if (!program->root && isBytecode(llvm::MemoryBufferRef(text, name)))
    program->errorStream << "Raddle reads the bytecode of MLIR up to " << LLVM_VERSION_MAJOR
                         << "; from a later one, pass the module as text";
  if (!program->root || failed(screenOps(*program->root)) || failed(verify(*program->root)))
    return program->takeErrors();
  for (Operation &op : program->root->getOps()) {
    if (!isa<func::FuncOp, tile::KernelOp>(op)) {
      op.emitOpError("cannot be at the top of a program, which holds func.func and rtile.kernel");
      return program->takeErrors();
    }
  }
  if (program->root->getOps<func::FuncOp>().empty())
    return llvm::createStringError(subject + " has no func.func");
  return program;
}

Expected<llvm::json::Array> Program::plans(const CompileOptions &options) {
  Expected<TargetInfo> target = options.planned();
  if (!target)
    return target.takeError();
  PassManager passes(&context);
  buildGraphPipeline(passes);
  if (failed(passes.run(*root)))
    return takeErrors();
  llvm::json::Array list;
  for (func::FuncOp graph : root->getOps<func::FuncOp>())
    if (failed(describePlans(graph, options, *target, list)))
      return takeErrors();
  return list;
}

llvm::Error Program::normalize() {
  PassManager passes(&context);
  buildImportPipeline(passes);
  return failed(passes.run(*root)) ? takeErrors() : llvm::Error::success();
}

llvm::json::Array Program::findAttention() {
  context.loadDialect<RaddleDialect, arith::ArithDialect, math::MathDialect>();
  return describeAttention(*root);
}

namespace {
/// Verifies after each pass that writes new code. For many layers, verifying after the others too
/// would take a tenth of the time.
struct VerifyNewCode final : PassInstrumentation {
  void runAfterPass(Pass *pass, Operation *op) override {
    constexpr StringRef kTidying[] = {"", "canonicalize", "cse", "rtile-merge-kernels",
                                      "raddle-assemble-kernels"};
    if (!llvm::is_contained(kTidying, pass->getArgument()) && failed(verify(op)))
      signalPassFailure(pass);
  }
};
} // namespace

llvm::Error Program::lower(const CompileOptions &options, Level level) {
  if (llvm::Error error = options.planned().takeError())
    return error;
  PassManager passes(&context);
  passes.enableVerifier(false);
  passes.addInstrumentation(std::make_unique<VerifyNewCode>());
  buildPipeline(passes, options, level);
  return failed(passes.run(*root)) ? takeErrors() : llvm::Error::success();
}

Expected<std::string> Program::emitIR(const CompileOptions &options, Level level) {
  if (llvm::Error error = lower(options, level))
    return error;
  std::string text;
  llvm::raw_string_ostream out(text);
  root->print(out, OpPrintingFlags().printNameLocAsPrefix());
  return text;
}

Expected<std::string> Program::emitPTX(const CompileOptions &options) {
  if (llvm::Error error = lower(options, Level::Binary))
    return error;
  std::string text;
  for (gpu::BinaryOp binary : root->getOps<gpu::BinaryOp>())
    text += cast<gpu::ObjectAttr>(binary.getObjects()[0]).getObject().getValue();
  return text;
}

Expected<std::string> Program::emitObject(const CompileOptions &options) {
  if (llvm::Error error = lower(options, Level::LLVM))
    return error;
  return generateObject(*root, options);
}

static bool isCIdentifier(StringRef name) {
  return !name.empty() && !llvm::isDigit(name.front()) &&
         llvm::all_of(name, [](char c) { return llvm::isAlnum(c) || c == '_'; });
}

Expected<std::string> Program::emitLinkable(const CompileOptions &options, StringRef symbol) {
  std::vector<std::string> names = {symbol.empty() ? RADDLE_MODULE_SYMBOL : symbol.str()};
  for (func::FuncOp function : root->getOps<func::FuncOp>())
    if (symbol.empty() && isCIdentifier(function.getName()))
      names.push_back(RADDLE_MODULE_SYMBOL "_of_" + function.getName().str());
  if (!isCIdentifier(names.front()))
    return llvm::createStringError("the symbol '" + symbol + "' is not an identifier of C");
  if (llvm::Error error = lower(options, Level::LLVM))
    return error;
  // The table is a few words that point to the rest, so each name gets a copy.
  SymbolTable symbols(*root);
  OwningOpRef<LLVM::GlobalOp> table = symbols.lookup<LLVM::GlobalOp>(RADDLE_MODULE_SYMBOL);
  symbols.remove(*table);
  (*table)->remove();
  table->setLinkage(symbol.empty() ? LLVM::Linkage::Weak : LLVM::Linkage::External);
  for (const std::string &name : names) {
    if (symbols.lookup(name))
      return llvm::createStringError("the module's code already has a symbol '" + name + "'");
    table->setSymName(name);
    root->push_back(table->clone());
  }
  return generateObject(*root, options);
}

} // namespace raddle

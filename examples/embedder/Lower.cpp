// Raises a file's attention, counts it, and lowers it for a GPU.
#include "mlir/Parser/Parser.h"
#include "raddle/Compiler/Pipelines.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  raddle::registerDialects(registry);
  mlir::MLIRContext context(registry);
  auto module = mlir::parseSourceFile<mlir::ModuleOp>(argv[1], &context);
  mlir::PassManager raising(&context), lowering(&context);
  raising.addPass(raddle::createRaiseAttention());
  raddle::buildPipeline(lowering, llvm::cantFail(raddle::CompileOptions::forTarget("sm_80", "")),
                        raddle::Level::Lowered);
  if (!module || failed(raising.run(*module)))
    return 1;
  module->walk(
      [](raddle::AttentionOp op) { llvm::outs() << "raised " << op.getK().getType() << "\n"; });
  if (failed(lowering.run(*module)))
    return 1;
  module->print(llvm::outs());
  return 0;
}

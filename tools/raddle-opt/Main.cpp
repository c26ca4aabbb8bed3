#include "mlir/IR/AsmState.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "raddle/Compiler/Pipelines.h"
#include "llvm/Support/CommandLine.h"

int main(int argc, char **argv) {
  mlir::DialectRegistry registry;
  raddle::registerDialects(registry);
  raddle::registerPasses();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();

  // Kernels name their values, and read far better with the names shown.
  mlir::registerAsmPrinterCLOptions();
  llvm::StringRef showNames = "mlir-use-nameloc-as-prefix";
  llvm::cl::getRegisteredOptions()[showNames]->addOccurrence(0, showNames, "true");

  return mlir::asMainReturnCode(
      mlir::MlirOptMain(argc, argv, "Runs Raddle's passes and pipelines\n", registry));
}

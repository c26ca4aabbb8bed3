#include "Compiler/Screening.h"
#include "Tools.h"
#include "mlir/Bytecode/BytecodeReader.h"
#include "mlir/IR/AsmState.h"
#include "mlir/Parser/Parser.h"
#include "mlir/Tools/mlir-opt/MlirOptMain.h"
#include "mlir/Transforms/Passes.h"
#include "raddle/Compiler/Files.h"
#include "raddle/Compiler/Pipelines.h"
#include "llvm/Support/CommandLine.h"
#include "llvm/Support/InitLLVM.h"
#include "llvm/Support/MemoryBuffer.h"

using namespace llvm;

/// Refuses what MLIR would crash on. All other errors are left for MlirOptMain to report.
static Error screen(MemoryBufferRef file, const mlir::DialectRegistry &registry,
                    const mlir::MlirOptMainConfig &config) {
  if (mlir::isBytecode(file))
    return Error::success();
  SmallVector<StringRef> programs;
  StringRef marker = config.inputSplitMarker(), name = file.getBufferIdentifier();
  file.getBuffer().split(programs, marker, /*MaxSplit=*/marker.empty() ? 0 : -1);
  mlir::MLIRContext context(registry, mlir::MLIRContext::Threading::DISABLED);
  context.allowUnregisteredDialects(config.shouldAllowUnregisteredDialects());
  std::string problem;
  mlir::ScopedDiagnosticHandler keep(&context,
                                     [&](mlir::Diagnostic &error) { problem = error.str(); });
  size_t line = 1;
  for (StringRef text : programs) {
    if (Error error = raddle::screenText(text, name, line))
      return error;
    auto module = mlir::parseSourceString<mlir::ModuleOp>(
        text.str(), mlir::ParserConfig(&context, /*verifyAfterParse=*/false));
    if (module && failed(raddle::screenOps(*module)))
      return createStringError(name + ": error: " + problem);
    line += text.count('\n');
  }
  return Error::success();
}

int raddle::optMain(int argc, char **argv) {
  mlir::DialectRegistry registry;
  raddle::registerDialects(registry);
  raddle::registerPasses();
  mlir::registerCanonicalizerPass();
  mlir::registerCSEPass();

  // Kernels name their values, and read far better with the names shown.
  mlir::registerAsmPrinterCLOptions();
  StringRef showNames = "mlir-use-nameloc-as-prefix";
  cl::getRegisteredOptions()[showNames]->addOccurrence(0, showNames, "true");

  auto [input, output] = mlir::registerAndParseCLIOptions(
      argc, argv, "Runs Raddle's passes and pipelines\n", registry);
  mlir::MlirOptMainConfig config = mlir::MlirOptMainConfig::createFromCLOptions();
  if (config.shouldShowDialects() || config.shouldListPasses())
    return mlir::asMainReturnCode(mlir::MlirOptMain(argc, argv, input, output, registry));

  InitLLVM crashReports(argc, argv);
  ExitOnError check("raddle-opt: ");
  if (raddle::overwrites(output, input))
    check(createStringError("-o names the input, " + input));
  std::unique_ptr<MemoryBuffer> file = MemoryBuffer::getMemBufferCopy(
      check(raddle::readFile(input)), input == "-" ? "<stdin>" : input);
  check(screen(*file, registry, config));
  std::string text;
  raw_string_ostream out(text);
  // A file is replaced only after a success.
  if (failed(mlir::MlirOptMain(output == "-" ? static_cast<raw_ostream &>(outs()) : out,
                               std::move(file), registry, config)))
    return 1;
  if (output != "-")
    check(raddle::writeFile(output, text));
  return 0;
}

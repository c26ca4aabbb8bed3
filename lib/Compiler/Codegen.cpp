#include "Compiler/Codegen.h"

#include "Conversion/TileToGPU/Ptx/LongCode.h"
#include "mlir/Target/LLVMIR/Export.h"
#include "llvm/IR/DebugInfo.h"
#include "llvm/IR/LegacyPassManager.h"
#include "llvm/IR/Module.h"
#include "llvm/IR/OptBisect.h"
#include "llvm/MC/TargetRegistry.h"
#include "llvm/Passes/PassBuilder.h"
#include "llvm/Support/TargetSelect.h"
#include "llvm/Target/TargetMachine.h"

#include <mutex>

using namespace llvm;

namespace raddle {

void initializeBackEnds() {
  static std::once_flag once;
  std::call_once(once, [] {
    LLVMInitializeX86TargetInfo();
    LLVMInitializeX86Target();
    LLVMInitializeX86TargetMC();
    LLVMInitializeX86AsmPrinter();
    LLVMInitializeNVPTXTargetInfo();
    LLVMInitializeNVPTXTarget();
    LLVMInitializeNVPTXTargetMC();
    LLVMInitializeNVPTXAsmPrinter();
  });
}

/// A GPU's program gets only local passes. Whatever LLVM hoists out of a kernel's loop takes
/// registers from the tiles, and its host code has nothing more to gain.
static void optimize(Module &module, TargetMachine &machine, bool forGpu) {
  // The lowerings have already chosen their vectors and their unrolling.
  PipelineTuningOptions tuning;
  tuning.LoopUnrolling = tuning.LoopInterleaving = false;
  tuning.LoopVectorization = tuning.SLPVectorization = false;
  LoopAnalysisManager loops;
  FunctionAnalysisManager functions;
  CGSCCAnalysisManager callGraph;
  ModuleAnalysisManager modules;
  PassBuilder builder(&machine, tuning);
  builder.registerModuleAnalyses(modules);
  builder.registerCGSCCAnalyses(callGraph);
  builder.registerFunctionAnalyses(functions);
  builder.registerLoopAnalyses(loops);
  builder.crossRegisterProxies(loops, functions, callGraph, modules);
  ModulePassManager passes;
  if (forGpu)
    cantFail(builder.parsePassPipeline(
        passes, "function(sroa,early-cse,instcombine<no-verify-fixpoint>,simplifycfg,adce)"));
  else
    passes = builder.buildPerModuleDefaultPipeline(OptimizationLevel::O2);
  passes.run(module, modules);
}

namespace {
/// Skips the passes of the GPU's back end that compare each addition with the earlier ones. They
/// take half a minute on a mask of a thousand ops.
struct WithoutStrengthReduction final : OptPassGate {
  bool shouldRunPass(StringRef pass, StringRef) const override {
    return pass != "slsr" && pass != "nary-reassociate";
  }
  bool isEnabled() const override { return true; }
};
} // namespace

static Expected<std::string> generate(mlir::Operation *source, const Triple &triple, StringRef cpu,
                                      StringRef features, CodeGenFileType kind, bool forGpu) {
  initializeBackEnds();
  std::string error;
  const llvm::Target *target = TargetRegistry::lookupTarget(triple, error);
  if (!target)
    return createStringError(error);

  std::unique_ptr<TargetMachine> machine(
      target->createTargetMachine(triple, cpu, features, TargetOptions(), Reloc::PIC_));
  WithoutStrengthReduction gate;
  LLVMContext context;
  std::unique_ptr<Module> module = mlir::translateModuleToLLVMIR(source, context, "raddle");
  if (!module)
    return createStringError("cannot translate to LLVM IR");
  module->setTargetTriple(triple);
  module->setDataLayout(machine->createDataLayout());
  // Names of ops would otherwise become line tables.
  StripDebugInfo(*module);
  optimize(*module, *machine, forGpu);
  if (any_of(*module, [](const Function &each) { return each.hasFnAttribute(kLongCodeAttr); }))
    context.setOptPassGate(gate);

  SmallString<0> code;
  raw_svector_ostream stream(code);
  legacy::PassManager passes;
  if (machine->addPassesToEmitFile(passes, stream, nullptr, kind))
    return createStringError("LLVM cannot emit code for " + triple.str());
  passes.run(*module);
  return std::string(code);
}

Expected<std::string> generatePTX(mlir::Operation *module, StringRef chip) {
  // PTX 8.0 is the first with sm_90a, and every driver for CUDA 12 reads it.
  return generate(module, Triple("nvptx64-nvidia-cuda"), chip, "+ptx80",
                  CodeGenFileType::AssemblyFile, /*forGpu=*/true);
}

Expected<std::string> generateObject(mlir::Operation *module, const CompileOptions &options) {
  return generate(module, Triple("x86_64-unknown-linux-gnu"),
                  "x86-64-v" + std::to_string(options.cpuLevel), "", CodeGenFileType::ObjectFile,
                  infoOf(options.target).isGpu);
}

} // namespace raddle

#include "raddle/Compiler/Pipelines.h"

#include "Compiler/Scheduling.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlow.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "mlir/Target/LLVMIR/Dialect/Builtin/BuiltinToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/GPU/GPUToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/LLVMIR/LLVMToLLVMIRTranslation.h"
#include "mlir/Target/LLVMIR/Dialect/NVVM/NVVMToLLVMIRTranslation.h"
#include "mlir/Transforms/Passes.h"
#include "raddle/Conversion/Passes.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "llvm/Support/Process.h"
#include "llvm/TargetParser/Host.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_REGISTRATION
#include "raddle/Compiler/Passes.h.inc"

unsigned hostCpuLevel() {
  static const llvm::StringMap<bool> features = llvm::sys::getHostCPUFeatures();
  auto has = [](std::initializer_list<StringRef> names) {
    return llvm::all_of(names, [](StringRef name) { return features.lookup(name); });
  };
  return has({"avx512bw", "avx512dq", "avx512vl"}) ? 4 : has({"avx2", "fma", "bmi2"}) ? 3 : 1;
}

llvm::Expected<CompileOptions> CompileOptions::forTarget(StringRef target, StringRef planFor,
                                                         std::optional<int64_t> multiprocessors) {
  CompileOptions options;
  if (llvm::Error error = parseTarget(target).moveInto(options.target))
    return error;
  if (llvm::Error error = parseTarget(planFor.empty() ? target : planFor).moveInto(options.planFor))
    return error;
  bool gpu = infoOf(options.target).isGpu;
  if (gpu && options.planFor != options.target)
    return llvm::createStringError("only the cpu target can run another target's plans");
  options.multiprocessors = multiprocessors;
  if (llvm::Error error = options.planned().takeError())
    return error;
  // A GPU module's host code gains nothing from AVX-512, so it stays portable.
  options.cpuLevel = gpu ? 3 : std::max(hostCpuLevel(), 3U);
  std::string trap = llvm::sys::Process::GetEnv("RADDLE_TRAP_ON_STALL").value_or("");
  if (!trap.empty() && trap != "0" && trap != "1")
    return llvm::createStringError("RADDLE_TRAP_ON_STALL is '" + trap + "', expected 0 or 1");
  options.trapOnStall = trap == "1";
  return options;
}

static void simplify(OpPassManager &passes) {
  passes.addPass(createCanonicalizerPass());
  passes.addPass(createCSEPass());
}

void scheduleSequentially(OpPassManager &kernel, Target target) {
  kernel.addPass(tile::createBuildRings());
  kernel.addPass(tile::createInterleavePushes({/*wideOnly=*/infoOf(target).hasWgmma}));
  kernel.addPass(tile::createAddRelays());
  kernel.addPass(tile::createPipelineDots());
  // Where a stage is last read is known only once the dots have their waits.
  kernel.addPass(tile::createPlaceReleases());
}

static void schedule(OpPassManager &passes, const CompileOptions &options) {
  if (options.target == Target::Cpu) {
    passes.addPass(createScheduleForCPU({nameOf(options.planFor).str()}));
    return simplify(passes);
  }
  OpPassManager &kernel = passes.nest<tile::KernelOp>();
  scheduleSequentially(kernel, options.target);
  // Last, so that the producer pushes tiles in the order in which the consumers take them.
  kernel.addPass(tile::createSplitRoles());
  simplify(kernel);
  kernel.addPass(tile::createChooseCopies());
  kernel.addPass(tile::createAllocate());
}

void buildImportPipeline(OpPassManager &passes) {
  passes.addPass(createNormalizeOps());
  passes.addPass(createSimplifySizes());
}

void buildGraphPipeline(OpPassManager &passes) {
  buildImportPipeline(passes);
  passes.addPass(createRaiseAttention());
  passes.addPass(createRaiseMatmuls());
  passes.addPass(createRaiseSoftcap());
  passes.addPass(createFuseElementwise());
  passes.addPass(createFuseRope());
  passes.addPass(createFuseDispatch());
  passes.addPass(createFuseActivation());
  // Sharing makes equal starts one value, which folding needs; folding makes new masks to share.
  passes.addPass(createShareMasks());
  passes.addPass(createFoldBuiltMasks());
  passes.addPass(createShareMasks());
}

void buildPipeline(OpPassManager &passes, const CompileOptions &options, Level level) {
  bool gpu = infoOf(options.target).isGpu;
  buildGraphPipeline(passes);
  passes.addPass(createRoute({nameOf(options.planFor).str(), options.multiprocessors.value_or(0)}));
  passes.addPass(createSpecializeLayouts());
  passes.addPass(createConvertRaddleToTile());
  passes.addPass(tile::createMergeKernels());
  simplify(passes);
  if ((gpu || options.planFor != Target::Cpu) && level >= Level::Schedule)
    schedule(passes, options);
  if (level >= Level::Lowered) {
    // AVX-512 has 32 registers of 16 lanes; AVX2 has 16 of half the width, 4 of them for operands.
    passes.addPass(gpu ? createConvertTileToGPU({options.trapOnStall, nameOf(options.target).str()})
                       : createConvertTileToCPU({options.cpuLevel == 4 ? 16 : 6}));
    // Each function and each kernel apart, and so in parallel.
    passes.nestAny().addPass(createCSEPass());
  }
  if (gpu && level >= Level::Binary) {
    passes.addNestedPass<gpu::GPUModuleOp>(createConvertScalarsToLLVM());
    passes.addPass(createAssembleKernels({/*cubin=*/level > Level::Binary}));
  }
  if (level >= Level::LLVM) {
    passes.addPass(createConvertHostToLLVM({nameOf(options.target).str(), options.cpuLevel}));
    passes.addPass(createConvertScalarsToLLVM());
  }
}

void registerDialects(DialectRegistry &registry) {
  registry.insert<RaddleDialect, tile::TileDialect, affine::AffineDialect, arith::ArithDialect,
                  cf::ControlFlowDialect, func::FuncDialect, gpu::GPUDialect, linalg::LinalgDialect,
                  LLVM::LLVMDialect, math::MathDialect, NVVM::NVVMDialect, scf::SCFDialect,
                  tensor::TensorDialect, vector::VectorDialect>();
  registerBuiltinDialectTranslation(registry);
  registerGPUDialectTranslation(registry);
  registerLLVMDialectTranslation(registry);
  registerNVVMDialectTranslation(registry);
}

namespace {
struct TargetOptions : PassPipelineOptions<TargetOptions> {
  Option<std::string> target{*this, "target", llvm::cl::desc("cpu, sm_90a or sm_80"),
                             llvm::cl::init("cpu")};
  Option<std::string> planFor{*this, "plan-for", llvm::cl::desc("The target whose plans to use")};
  Option<int64_t> multiprocessors{
      *this, "multiprocessors",
      llvm::cl::desc("Those that a GPU's plans should fill; 132 by default")};
};
} // namespace

static void registerPipeline(StringRef name, StringRef summary, Level level) {
  auto build = [level](OpPassManager &passes, StringRef text,
                       function_ref<LogicalResult(const Twine &)> fail) {
    TargetOptions given;
    if (failed(given.parseFromString(text)))
      return failure();
    llvm::Expected<CompileOptions> options = CompileOptions::forTarget(
        given.target, given.planFor,
        given.multiprocessors.hasValue() ? std::optional(given.multiprocessors.getValue())
                                         : std::nullopt);
    if (!options)
      return fail(llvm::toString(options.takeError()));
    buildPipeline(passes, *options, level);
    return success();
  };
  registerPassPipeline(
      name, summary, build,
      [](function_ref<void(const mlir::detail::PassOptions &)> show) { show(TargetOptions()); });
}

void registerPasses() {
  registerGraphPasses();
  tile::registerTilePasses();
  registerConversionPasses();
  registerCompilerPasses();

  registerPipeline("raddle-to-tile", "Route a graph, and write its kernels on tiles", Level::Tile);
  registerPipeline("raddle-to-schedule", "As raddle-to-tile, then schedule for a GPU",
                   Level::Schedule);
  registerPipeline("raddle-to-target", "As raddle-to-schedule, then lower to nvvm or vector",
                   Level::Lowered);
  registerPipeline("raddle-to-llvm", "The whole compiler, down to the llvm dialect", Level::LLVM);
}

} // namespace raddle

#include "Compiler/Codegen.h"
#include "Compiler/ExternalTools.h"
#include "mlir/Dialect/GPU/IR/GPUDialect.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/IR/Threading.h"
#include "raddle/Compiler/Pipelines.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_ASSEMBLEKERNELS
#include "raddle/Compiler/Passes.h.inc"

/// The objects of `module`'s binary: its PTX, and a cubin if a `ptxas` makes one.
static llvm::Expected<SmallVector<Attribute>> compileKernel(gpu::GPUModuleOp module,
                                                            const std::optional<Ptxas> &ptxas) {
  ArrayAttr targets = module.getTargetsAttr();
  auto target = targets ? dyn_cast<NVVM::NVVMTargetAttr>(targets[0]) : nullptr;
  if (!target)
    return llvm::createStringError("a gpu.module needs an nvvm.target");
  auto objectOf = [&](gpu::CompilationTarget format, StringRef code) -> Attribute {
    return gpu::ObjectAttr::get(target, format, StringAttr::get(module.getContext(), code));
  };
  llvm::Expected<std::string> ptx = generatePTX(module, target.getChip());
  if (!ptx)
    return ptx.takeError();
  SmallVector<Attribute> objects = {objectOf(gpu::CompilationTarget::Assembly, *ptx)};
  if (ptxas) {
    llvm::Expected<Assembled> made = assemble(*ptxas, *ptx, target.getChip());
    if (!made)
      return made.takeError();
    if (!made->cubin.empty())
      objects.push_back(objectOf(gpu::CompilationTarget::Binary, made->cubin));
    if (made->serialized)
      emitWarning(module.getLoc())
          << ptxas->path << " has serialised the products of the kernel " << module.getName()
          << ", which may then take up to twice as long. One from before CUDA 12.4 does so with "
             "most kernels; pip install 'raddle[ptxas]' brings a later one";
  }
  return objects;
}

namespace {
struct AssembleKernels final : impl::AssembleKernelsBase<AssembleKernels> {
  using Base::Base;

  void runOnOperation() override {
    std::optional<Ptxas> ptxas = cubin ? findPtxas() : std::nullopt;
    auto modules = llvm::to_vector(getOperation().getOps<gpu::GPUModuleOp>());
    // The longest go first, so that the threads end together.
    DenseMap<Operation *, int64_t> sizes;
    for (gpu::GPUModuleOp module : modules)
      module.walk([&](Operation *) { ++sizes[module]; });
    llvm::sort(modules, [&](Operation *a, Operation *b) { return sizes[a] > sizes[b]; });
    SmallVector<SmallVector<Attribute>> objects(modules.size());
    auto compile = [&](size_t i) -> LogicalResult {
      if (llvm::Error error = compileKernel(modules[i], ptxas).moveInto(objects[i]))
        return modules[i].emitError(llvm::toString(std::move(error)));
      return success();
    };
    if (failed(failableParallelForEachN(&getContext(), 0, modules.size(), compile)))
      return signalPassFailure();
    for (auto [module, code] : llvm::zip(modules, objects)) {
      OpBuilder builder(module);
      gpu::BinaryOp::create(builder, module.getLoc(), module.getName(), nullptr, code);
      module.erase();
    }
  }
};
} // namespace
} // namespace raddle

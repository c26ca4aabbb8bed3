// Turns each kernel into the function of one work item, and each launch into a parallel loop.
#include "Conversion/TileToCPU/WorkItem.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "raddle/Conversion/Passes.h"

using namespace mlir;
using namespace raddle::tile;
using namespace raddle::cpu;

namespace raddle {
#define GEN_PASS_DEF_CONVERTTILETOCPU
#include "raddle/Conversion/Passes.h.inc"

namespace {

void lowerLaunch(LaunchOp launch, KernelOp kernel, LLVM::LLVMFuncOp function, int64_t tileBytes) {
  Emitter b(launch.getLoc(), launch);
  Values words = flattenLaunch(launch, kernel, b);
  for (Value &word : words)
    word = b.wide(b.createOrFold<arith::BitcastOp>(
        b.getIntegerType(word.getType().getIntOrFloatBitWidth()), word));
  // A GPU's plan takes the same workspace here, though the thread pool has a counter of its own.
  bool hasDots = holds<DotOp>(kernel) || holds<StartDotOp>(kernel);
  if (kernel.getScheduleOrDefault().getClaim() && hasDots && !queueOf(kernel))
    b.make<FreeOp>(
        b.make<ScratchOp>(ViewType::get(b.getContext(), {1}, b.getI32Type()), ValueRange()));
  b.make<ParallelOp>(function.getSymName(), launch.getItems(), words, tileBytes);
  launch.erase();
}

LogicalResult checkSequential(KernelOp kernel) {
  auto producer = roleOf<ProducerOp>(kernel);
  if (!producer)
    return success();
  // An empty producer still has its loop over the items.
  Block *body = producer.getBody();
  if (llvm::hasSingleElement(*body) && cast<ForWorkOp>(body->front()).getBody()->empty())
    return success();
  return producer.emitOpError("runs beside its consumers, which needs a GPU; the CPU takes a "
                              "kernel as it is before -rtile-split-roles");
}

struct ConvertTileToCPU final : impl::ConvertTileToCPUBase<ConvertTileToCPU> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    SymbolTableCollection tables;
    SymbolUserMap users(tables, module);
    for (KernelOp kernel : llvm::make_early_inc_range(module.getOps<KernelOp>())) {
      if (failed(checkSequential(kernel)))
        return signalPassFailure();
      Emitter b(kernel.getLoc(), &getContext());
      auto type = LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(&getContext()),
                                              {b.pointerType(), b.getI64Type(), b.pointerType()});
      // The kernel's own name could be that of a C function.
      auto function = b.make<LLVM::LLVMFuncOp>("raddle.work_item", type, LLVM::Linkage::Internal);
      function.setArgAttr(2, LLVM::LLVMDialect::getNoAliasAttrName(), b.getUnitAttr());
      symbols.insert(function, Block::iterator(kernel));
      b.setInsertionPointToStart(function.addEntryBlock(b));
      int64_t tileBytes = WorkItem(b, function.getArguments(), accumulators).lower(kernel);
      b.make<LLVM::ReturnOp>(ValueRange());
      for (Operation *user : users.getUsers(kernel))
        if (auto launch = dyn_cast<LaunchOp>(user))
          lowerLaunch(launch, kernel, function, tileBytes);
      symbols.erase(kernel);
    }
  }
};

} // namespace
} // namespace raddle

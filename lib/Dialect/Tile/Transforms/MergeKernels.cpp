#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_MERGEKERNELS
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

static bool areEqual(KernelOp a, KernelOp b) {
  return a.getSchedule() == b.getSchedule() &&
         a->getDiscardableAttrDictionary() == b->getDiscardableAttrDictionary() &&
         OperationEquivalence::isRegionEquivalentTo(&a.getRegion(), &b.getRegion(),
                                                    OperationEquivalence::IgnoreLocations);
}

/// Equal kernels have one hash, so a kernel is compared with few others.
static llvm::hash_code hashOf(KernelOp kernel) {
  llvm::hash_code hash(0);
  kernel.getBody()->walk(
      [&](Operation *op) { hash = llvm::hash_combine(hash, op->getName(), op->hashProperties()); });
  return llvm::hash_combine(hash, TypeRange(kernel.getBody()->getArgumentTypes()));
}

namespace {
struct MergeKernels final : impl::MergeKernelsBase<MergeKernels> {
  void runOnOperation() override {
    DenseMap<llvm::hash_code, SmallVector<KernelOp, 1>> byHash;
    DenseMap<StringAttr, StringAttr> renamed;
    for (KernelOp kernel : llvm::make_early_inc_range(getOperation().getOps<KernelOp>())) {
      auto &kept = byHash[hashOf(kernel)];
      auto *equal = llvm::find_if(kept, [&](KernelOp other) { return areEqual(other, kernel); });
      if (equal == kept.end()) {
        kept.push_back(kernel);
      } else {
        renamed[kernel.getSymNameAttr()] = equal->getSymNameAttr();
        kernel.erase();
      }
    }
    getOperation().walk([&](LaunchOp launch) {
      if (StringAttr name = renamed.lookup(launch.getKernelAttr().getAttr()))
        launch.setKernelAttr(FlatSymbolRefAttr::get(name));
    });
  }
};
} // namespace
} // namespace raddle::tile

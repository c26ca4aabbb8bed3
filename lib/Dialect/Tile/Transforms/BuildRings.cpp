#include "mlir/IR/Builders.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_BUILDRINGS
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

/// Whether `use` is a factor of a dot, as opposed to its accumulator.
static bool isFactor(OpOperand &use) {
  return isa<DotOp>(use.getOwner()) && use.getOperandNumber() < 2;
}

namespace {
struct BuildRings final : impl::BuildRingsBase<BuildRings> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    ScheduleAttr schedule = kernel.getScheduleOrDefault();
    auto top = OpBuilder::atBlockBegin(kernel.getBody());
    kernel.walk([&](LoadOp load) {
      bool feedsDots = llvm::any_of(load->getUses(), isFactor);
      if (load.getTransposed() || isSliced(load.getView()) || !(feedsDots || load.getAhead()))
        return;
      bool streamed = load->getParentOfType<StreamOp>() != nullptr;
      int64_t stages = streamed ? schedule.getStages() : schedule.getPrefetch() ? 2 : 1;
      if (load.getAhead() && schedule.getAhead() != 0)
        stages = schedule.getAhead();
      Location loc = load.getLoc(), ringLoc = loc;
      if (auto name = dyn_cast<NameLoc>(loc))
        ringLoc = NameLoc::get(top.getStringAttr(name.getName().getValue() + "_ring"), loc);
      Value ring =
          RingOp::create(top, ringLoc, RingType::get(&getContext(), stages, load.getType()));

      OpBuilder builder(load);
      PushOp::create(builder, loc, load.getView(), load.getIndices(), ring);
      Value stage = AcquireOp::create(builder, loc, ring);
      load.getTile().replaceUsesWithIf(stage, isFactor);
      // Other users get the tile in registers: from the stage if it comes ahead, else from memory.
      if (load.getAhead() && !load->use_empty())
        load.replaceAllUsesWith(FetchOp::create(builder, loc, stage).getTile());
      if (load->use_empty())
        load.erase();
    });
  }
};
} // namespace
} // namespace raddle::tile

#include "Dialect/Tile/Transforms/Rings.h"
#include "mlir/IR/Builders.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_BUILDRINGS
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

/// Whether `use` can read a stage: it is codes to unpack, or a dot's factor and not its
/// accumulator.
static bool readsStages(OpOperand &use) {
  return (isa<DotOp>(use.getOwner()) && use.getOperandNumber() < 2) ||
         (isa<UnpackOp>(use.getOwner()) && use.getOperandNumber() == 0);
}

static void bringThroughRing(OpBuilder &top, LoadOp load, ScheduleAttr schedule) {
  bool feedsStages = llvm::any_of(load->getUses(), readsStages);
  if (load.getTransposed() || isSliced(load.getView()) || !(feedsStages || load.getAhead()))
    return;
  int64_t stages = stagesAt(load);
  bool unpacked =
      load->getParentOfType<StreamOp>() && llvm::any_of(load->getUsers(), llvm::IsaPred<UnpackOp>);
  if ((load.getAhead() || unpacked) && schedule.getAhead() != 0)
    stages = schedule.getAhead();
  Location loc = load.getLoc();
  Value ring = declareRing(top, load, stages);

  OpBuilder builder(load);
  PushOp::create(builder, loc, load.getView(), load.getIndices(), ring);
  Value stage = AcquireOp::create(builder, loc, ring);
  load.getTile().replaceUsesWithIf(stage, readsStages);
  // Other users get the tile in registers: from the stage if it comes ahead, else from memory.
  if (load.getAhead() && !load->use_empty())
    load.replaceAllUsesWith(FetchOp::create(builder, loc, stage).getTile());
  if (load->use_empty())
    load.erase();
}

/// Puts a factor that is in registers into shared memory, just before its dot.
static void stash(OpBuilder &top, OpOperand &factor) {
  Value tile = factor.get();
  if (!isa<TileType>(tile.getType()))
    return;
  Value ring = declareRing(top, tile, 1);
  OpBuilder builder(factor.getOwner());
  StashOp::create(builder, tile.getLoc(), tile, ring);
  factor.set(AcquireOp::create(builder, tile.getLoc(), ring));
}

namespace {
struct BuildRings final : impl::BuildRingsBase<BuildRings> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    auto top = OpBuilder::atBlockBegin(kernel.getBody());
    kernel.walk([&](LoadOp load) { bringThroughRing(top, load, kernel.getScheduleOrDefault()); });
    kernel.walk([&](DotOp dot) {
      if (dot.getTransposedA())
        stash(top, dot.getAMutable());
      stash(top, dot.getBMutable());
    });
  }
};
} // namespace
} // namespace raddle::tile

#include "Dialect/Tile/Transforms/Rings.h"
#include "mlir/IR/Builders.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_BUILDRINGS
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

/// Whether `use` can read a stage: it is codes to unpack, a tile to take columns or a row of, or a
/// dot's factor and not its accumulator.
static bool readsStages(OpOperand &use) {
  return (isa<DotOp>(use.getOwner()) && use.getOperandNumber() < 2) ||
         (isa<UnpackOp, ColumnsOp, RowOp>(use.getOwner()) && use.getOperandNumber() == 0);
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

static Value stash(OpBuilder &top, OpBuilder builder, Value tile) {
  Value ring = declareRing(top, tile, 1);
  StashOp::create(builder, tile.getLoc(), tile, ring);
  return AcquireOp::create(builder, tile.getLoc(), ring);
}

/// Puts a tile into shared memory as soon as it is computed, once for all who can read it there.
static void stashForAll(OpBuilder &top, Value tile) {
  OpBuilder builder(tile.getContext());
  builder.setInsertionPointAfterValue(tile);
  tile.replaceUsesWithIf(stash(top, builder, tile), [](OpOperand &use) {
    return readsStages(use) && !isa<UnpackOp, RowOp>(use.getOwner());
  });
}

/// Puts a factor that is in registers into shared memory: just before its dot, unless that is in a
/// lead, which holds no ring's ops.
static void stash(OpBuilder &top, OpOperand &factor) {
  if (!isa<TileType>(factor.get().getType()))
    return;
  if (factor.getOwner()->getParentOfType<LeadOp>())
    stashForAll(top, factor.get());
  else
    factor.set(stash(top, OpBuilder(factor.getOwner()), factor.get()));
}

namespace {
struct BuildRings final : impl::BuildRingsBase<BuildRings> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    auto top = OpBuilder::atBlockBegin(kernel.getBody());
    kernel.walk([&](LoadOp load) { bringThroughRing(top, load, kernel.getScheduleOrDefault()); });
    kernel.walk([&](ColumnsOp columns) {
      if (isa<TileType>(columns.getInput().getType()))
        stashForAll(top, columns.getInput());
      columns.getTile().setType(StageType::get(&getContext(), heldTile(columns.getType())));
    });
    kernel.walk([&](AccumulateOp op) {
      if (!isa<TileType>(op.getSource().getType()))
        return;
      Value ring = declareRing(top, op.getSource(), 1);
      OpBuilder builder(op);
      StashOp::create(builder, op.getLoc(), op.getSource(), ring);
      op.getSourceMutable().set(ring);
    });
    kernel.walk([&](DotOp dot) {
      if (dot.getTransposedA())
        stash(top, dot.getAMutable());
      // Bytes in registers have their terms in another order than a loaded tile's rows.
      else if (auto a = dyn_cast<TileType>(dot.getA().getType());
               a && a.getElementBytes() == 1 && dot.getTransposed())
        stashForAll(top, dot.getA());
      stash(top, dot.getBMutable());
    });
  }
};
} // namespace
} // namespace raddle::tile

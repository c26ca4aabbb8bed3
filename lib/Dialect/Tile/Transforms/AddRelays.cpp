#include "Dialect/Tile/Transforms/Rings.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_ADDRELAYS
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

/// The acquire that gives `stage`, if a push fills its ring and nothing else uses that.
static AcquireOp soleAcquireOf(Value stage) {
  auto acquire = stage.getDefiningOp<AcquireOp>();
  auto push = acquire ? dyn_cast_or_null<PushOp>(acquire->getPrevNode()) : nullptr;
  return push && push.getRing() == acquire.getRing() && acquire.getRing().hasNUses(2) ? acquire
                                                                                      : nullptr;
}

static void widenByRelay(StashOp stash) {
  auto unpack = stash.getTile().getDefiningOp<UnpackOp>();
  AcquireOp codes = unpack ? soleAcquireOf(unpack.getCodes()) : nullptr;
  auto values = dyn_cast_or_null<AcquireOp>(stash->getNextNode());
  if (!codes || !codes->hasOneUse() || !values || values.getRing() != stash.getRing() ||
      !stash.getRing().hasNUses(2) || codes->getBlock() != stash->getBlock() ||
      !unpack->hasOneUse() || unpack.getScales() || unpack.getFrom() ||
      codesPerByte(unpack.getFormat()) != 1 || unpack.getType().getElementBytes() != 2)
    return;
  stash.getRing().setType(RingType::get(stash.getContext(), stagesAt(stash), unpack.getType()));
  OpBuilder builder(codes);
  RelayOp::create(builder, unpack.getLoc(), unpack.getFormatAttr(), codes.getRing(),
                  stash.getRing());
  values->moveBefore(codes);
  stash.erase();
  unpack.erase();
  codes.erase();
}

static void turnByRelay(DotOp dot) {
  AcquireOp acquire = soleAcquireOf(dot.getB());
  TileType tile = heldTile(dot.getB().getType());
  auto needsTurning = [](OpOperand &use) {
    auto user = dyn_cast<DotOp>(use.getOwner());
    return user && use.getOperandNumber() == 1 && !user.getTransposed();
  };
  if (!acquire || !llvm::all_of(acquire->getUses(), needsTurning) ||
      !tile.getElementType().isInteger(8) || tile.getRows() != 128)
    return;
  OpBuilder top(acquire.getRing().getDefiningOp()), builder(acquire);
  Value turned = declareRing(top, acquire, stagesAt(acquire));
  RelayOp::create(builder, acquire.getLoc(), CodeFormatAttr(), acquire.getRing(), turned);
  acquire.getRingMutable().assign(turned);
}

namespace {
struct AddRelays final : impl::AddRelaysBase<AddRelays> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    // Two halves widen a stage together, far faster than the copiers would.
    if (roleOf<ProducerOp>(kernel) || hasHalves(kernel))
      return;
    SmallVector<StashOp> stashes;
    kernel.walk([&](StashOp stash) { stashes.push_back(stash); });
    llvm::for_each(stashes, widenByRelay);
    kernel.walk(turnByRelay);
  }
};
} // namespace
} // namespace raddle::tile

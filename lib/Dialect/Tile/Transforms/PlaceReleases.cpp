#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_PLACERELEASES
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

/// Releases `stage` once on every path through `block`, after the ops in `readers`.
static void release(Value stage, ArrayRef<Operation *> readers, Block &block) {
  Operation *last = nullptr;
  for (Operation *reader : readers)
    if (Operation *op = block.findAncestorOpInBlock(*reader))
      if (!last || last->isBeforeInBlock(op))
        last = op;
  if (auto branch = dyn_cast_or_null<scf::IfOp>(last); branch && branch.elseBlock()) {
    release(stage, readers, *branch.thenBlock());
    return release(stage, readers, *branch.elseBlock());
  }
  auto builder = OpBuilder::atBlockBegin(&block);
  if (last)
    builder.setInsertionPointAfter(last);
  ReleaseOp::create(builder, stage.getLoc(), stage);
}

/// Whether `ring` is pushed to between two ops of one block. That push may wait for the very stage
/// that the first has read.
static bool isRefilledBetween(Value ring, Operation *first, Operation *last) {
  return llvm::any_of(ring.getUsers(), [&](Operation *user) {
    Operation *place =
        isa<PushOp>(user) ? first->getBlock()->findAncestorOpInBlock(*user) : nullptr;
    return place && first->isBeforeInBlock(place) && place->isBeforeInBlock(last);
  });
}

namespace {
struct PlaceReleases final : impl::PlaceReleasesBase<PlaceReleases> {
  void runOnOperation() override {
    getOperation().walk([](AcquireOp acquire) {
      SmallVector<Operation *> readers = {acquire};
      for (Operation *user : readersOf(acquire)) {
        if (isa<ReleaseOp>(user))
          return;
        // An unpack's reads may still be under way until something needs all of its result.
        if (isa<UnpackOp>(user) && user->hasOneUse() &&
            user->user_begin()->getBlock() == user->getBlock() &&
            isa<DotOp, StartDotOp, StashOp>(*user->user_begin()) &&
            !isRefilledBetween(acquire.getRing(), user, *user->user_begin()))
          readers.push_back(*user->user_begin());
        // A dot in flight reads its stages until its wait, which is its one user.
        readers.push_back(isa<StartDotOp>(user) ? *user->user_begin() : user);
      }
      release(acquire, readers, *acquire->getBlock());
    });
  }
};
} // namespace
} // namespace raddle::tile

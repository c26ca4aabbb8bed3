#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_FUSEROPE
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

/// Whether `rope` can run as part of `append`: its input is ready by then, and nothing needs its
/// result sooner. Tensors are values, so no write to a cache can change what it reads.
static bool canJoin(RopeOp rope, AppendOp append) {
  Operation *source = rope.getX().getDefiningOp();
  Block *block = append->getBlock();
  if (rope->getBlock() != block ||
      (source && (source->getBlock() != block || !source->isBeforeInBlock(append))))
    return false;
  return llvm::all_of(rope->getUses(), [&](OpOperand &use) {
    return &use == &append.getKMutable() ||
           (use.getOwner()->getBlock() == block && append->isBeforeInBlock(use.getOwner()));
  });
}

/// The ropes by the same angles as `keys` that join it; `keys` itself only if others read it.
static SmallVector<RopeOp> findSiblings(RopeOp keys, AppendOp append) {
  SmallVector<RopeOp> siblings;
  for (Operation &op : *append->getBlock()) {
    auto rope = dyn_cast<RopeOp>(op);
    // A rope that ran before another op could no longer overwrite an array that the op reads.
    if (!rope && op.getNumOperands() != 0 && append->isBeforeInBlock(&op))
      break;
    if (!rope || !canJoin(rope, append) || (rope == keys && rope->hasOneUse()))
      continue;
    bool chained = llvm::is_contained(siblings, rope.getX().getDefiningOp<RopeOp>()) ||
                   rope.getX() == keys.getOut();
    if (!chained && rope.getInterleaved() == keys.getInterleaved() &&
        llvm::equal(rope.getOperands().drop_front(), keys.getOperands().drop_front()))
      siblings.push_back(rope);
  }
  return siblings;
}

static void fuse(AppendOp append) {
  auto keys = append.getK().getDefiningOp<RopeOp>();
  if (!keys || !append.getRope().empty() || !canJoin(keys, append))
    return;
  SmallVector<RopeOp> siblings = findSiblings(keys, append);
  auto also = llvm::map_to_vector(siblings, [](RopeOp rope) -> Value { return rope.getX(); });
  OpBuilder builder(append);
  auto fused = AppendOp::create(
      builder, append.getLoc(), ValueRange(also).getTypes(), append.getKCache(), keys.getX(),
      append.getValues(), append.getStarts(), append.getSlots(), append.getPageTable(),
      append.getQOffsets(), keys.getOperands().drop_front(), keys.getInterleaved(), also);
  append.erase();
  if (keys->use_empty())
    keys.erase();
  for (auto [rope, result] : llvm::zip(siblings, fused.getRotated())) {
    rope.replaceAllUsesWith(result);
    rope.erase();
  }
}

namespace {
struct FuseRope final : impl::FuseRopeBase<FuseRope> {
  void runOnOperation() override {
    SmallVector<AppendOp> appends;
    getOperation().walk([&](AppendOp append) { appends.push_back(append); });
    llvm::for_each(appends, fuse);
  }
};
} // namespace
} // namespace raddle

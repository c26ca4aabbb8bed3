#include "mlir/IR/Builders.h"
#include "mlir/IR/BuiltinOps.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_FOLDBUILTMASKS
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

/// Whether the op's rows and keys can take the positions that the mask was built with.
static bool canShareOrigin(AttentionOp op, BuildMaskOp built) {
  // A bias is indexed by slot, but left padding moves the positions.
  if (op.getKvStarts())
    return false;
  if (!op.getMask() && !op.getScore())
    return true;
  bool whole = !op.getKvLengths() && !op.getQOffsets() && !op.getKvOffsets();
  return op.getQStart() == built.getQStart() && (whole || op.getQStart());
}

static void fold(AttentionOp op) {
  auto built = op.getBias() ? op.getBias().getDefiningOp<BuildMaskOp>() : nullptr;
  // A mask that cannot be built stays, to be refused.
  if (!built || !dependsOnPositionsAlone(built.getMask()) || !op.getExtent().empty() ||
      !canShareOrigin(op, built) || llvm::is_contained(built.getType().getShape(), 1))
    return;
  OpBuilder builder(op);
  op.getMaskMutable().assign(
      op.getMask() ? AndMaskOp::create(builder, op.getLoc(), op.getMask(), built.getMask())
                   : built.getMask());
  op.getQStartMutable().assign(built->getOperands().drop_front(3));
  op.getExtentMutable().assign({built.getLq(), built.getLk()});
  op.getBiasMutable().clear();
  if (built->use_empty())
    built.erase();
}

namespace {
struct FoldBuiltMasks final : impl::FoldBuiltMasksBase<FoldBuiltMasks> {
  void runOnOperation() override { getOperation().walk(fold); }
};
} // namespace
} // namespace raddle

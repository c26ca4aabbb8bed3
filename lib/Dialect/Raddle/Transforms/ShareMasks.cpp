#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_SHAREMASKS
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

static bool isReturnedArray(Operation *op) {
  return isa<BuildMaskOp>(op) && llvm::any_of(op->getUsers(), [](Operation *user) {
           return user->hasTrait<OpTrait::IsTerminator>();
         });
}

static bool isShareable(Operation &op) {
  return isa<BuildMaskOp, ScoreOp>(op) || op.hasTrait<OpTrait::ConstantLike>() ||
         llvm::any_of(op.getResultTypes(), llvm::IsaPred<MaskType>);
}

static void mergeEqualOps(Block &block) {
  DenseMap<llvm::hash_code, SmallVector<Operation *>> earlier;
  for (Operation &op : llvm::make_early_inc_range(block)) {
    if (!isShareable(op))
      continue;
    auto &alike = earlier[OperationEquivalence::computeHash(
        &op, OperationEquivalence::directHashValue, OperationEquivalence::ignoreHashValue,
        OperationEquivalence::IgnoreLocations)];
    // Two results of a graph are two arrays.
    auto *equal = llvm::find_if(alike, [&](Operation *other) {
      return OperationEquivalence::isEquivalentTo(other, &op,
                                                  OperationEquivalence::IgnoreLocations) &&
             !(isReturnedArray(other) && isReturnedArray(&op));
    });
    if (equal == alike.end()) {
      alike.push_back(&op);
    } else {
      op.replaceAllUsesWith(*equal);
      op.erase();
    }
  }
}

namespace {
struct ShareMasks final : impl::ShareMasksBase<ShareMasks> {
  void runOnOperation() override {
    RewritePatternSet patterns(&getContext());
    WindowMaskOp::getCanonicalizationPatterns(patterns, &getContext());
    BandMaskOp::getCanonicalizationPatterns(patterns, &getContext());
    AndMaskOp::getCanonicalizationPatterns(patterns, &getContext());
    OrMaskOp::getCanonicalizationPatterns(patterns, &getContext());
    FrozenRewritePatternSet frozen(std::move(patterns));
    for (auto graph : getOperation().getOps<FunctionOpInterface>()) {
      for (Block &block : graph.getBlocks()) {
        mergeEqualOps(block);
        SmallVector<Operation *> masks;
        for (Operation &op : block)
          if (llvm::any_of(op.getResultTypes(), llvm::IsaPred<MaskType>))
            masks.push_back(&op);
        (void)applyOpPatternsGreedily(
            masks, frozen,
            GreedyRewriteConfig().setStrictness(GreedyRewriteStrictness::ExistingAndNewOps));
        mergeEqualOps(block);
      }
    }
  }
};
} // namespace
} // namespace raddle

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_FUSEELEMENTWISE
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

bool isView(Operation *op) {
  if (auto turn = dyn_cast<linalg::TransposeOp>(op))
    return op->getNumResults() == 1 && !turn.getPermutation().empty() &&
           turn.getPermutation().back() == std::ssize(turn.getPermutation()) - 1 &&
           llvm::all_of(op->getUsers(), llvm::IsaPred<AttentionOp, AttentionGradOp, TopKeysOp,
                                                      ChannelsOp, RopeOp, AppendOp, tensor::DimOp>);
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op))
    return slice.hasUnitStride() && slice.getType().getRank() == slice.getSourceType().getRank();
  return isa<tensor::CastOp, tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op);
}

namespace {

bool isUpstreamTensorOp(Operation &op) {
  return !isa_and_nonnull<RaddleDialect>(op.getDialect()) &&
         llvm::any_of(op.getResultTypes(), llvm::IsaPred<TensorType>);
}

Value emptyLike(OpBuilder &builder, Value tensor) {
  return tensor::EmptyOp::create(builder, tensor.getLoc(),
                                 tensor::getMixedSizes(builder, tensor.getLoc(), tensor),
                                 getElementTypeOrSelf(tensor));
}

/// A fill stays one, which a kernel takes as a scalar. So do a product, and a transpose that is a
/// view.
struct Generalize final : OpInterfaceRewritePattern<linalg::LinalgOp> {
  using OpInterfaceRewritePattern::OpInterfaceRewritePattern;
  LogicalResult matchAndRewrite(linalg::LinalgOp op, PatternRewriter &rewriter) const override {
    if (isa<linalg::GenericOp, linalg::FillOp>(op) || isView(op) || isProduct(op))
      return failure();
    return linalg::generalizeNamedOp(rewriter, op);
  }
};

LogicalResult spellOut(linalg::SoftmaxOp op, PatternRewriter &rewriter) {
  if (op->getNumResults() != 1 || op.getInput().getType() != op.getResult()[0].getType() ||
      !getElementTypeOrSelf(op.getInput()).isFloat())
    return failure();
  if (Type real = sumTypeOf(getElementTypeOrSelf(op.getInput()));
      real != getElementTypeOrSelf(op.getInput())) {
    // The powers and their sum would lose too much in 16 bits.
    Type type = op.getInput().getType();
    Value wide = arith::ExtFOp::create(rewriter, op.getLoc(), op.getInput().getType().clone(real),
                                       op.getInput());
    auto own = linalg::SoftmaxOp::create(rewriter, op.getLoc(), wide.getType(), wide,
                                         emptyLike(rewriter, wide), op.getDimension());
    rewriter.replaceOpWithNewOp<arith::TruncFOp>(op, type, own.getResult()[0]);
    return success();
  }
  std::optional<SmallVector<Value>> results = op.decomposeOperation(rewriter);
  if (results)
    rewriter.replaceOp(op, *results);
  return success(results.has_value());
}

/// Whether to compute a producer's elements anew within one of its users.
bool shouldFuse(OpOperand *use) {
  constexpr size_t kMostOperands = 8, kMostOps = 128;
  Operation *producer = use->get().getDefiningOp();
  auto source = dyn_cast_or_null<linalg::GenericOp>(producer),
       user = dyn_cast<linalg::GenericOp>(use->getOwner());
  if (!source || !user)
    return true;
  size_t ops = source.getBody()->getOperations().size();
  if (source->getNumOperands() + user->getNumOperands() > kMostOperands + 3 ||
      ops + user.getBody()->getOperations().size() > kMostOps)
    return false;
  return source->getNumResults() == 1 && source.getRegionOutputArgs()[0].use_empty() &&
         (ops == 1 || getElementTypeOrSelf(use->get()).isInteger(1) ||
          llvm::all_of(source->getUsers(), [&](Operation *other) {
            return other == user || isa<tensor::DimOp>(other);
          }));
}

/// Whether a slice may have left gaps between axes that `op` joins.
bool joinsCutAxes(tensor::CollapseShapeOp op) {
  SmallVector<ReassociationIndices> groups = op.getReassociationIndices();
  for (Operation *view = op.getSrc().getDefiningOp(); view && isView(view);
       view = view->getOperand(0).getDefiningOp()) {
    auto slice = dyn_cast<tensor::ExtractSliceOp>(view);
    auto isCut = [&](int64_t axis) {
      return slice.getType().isDynamicDim(axis) ||
             slice.getType().getDimSize(axis) != slice.getSourceType().getDimSize(axis);
    };
    auto hasGaps = [&](ArrayRef<int64_t> group) { return llvm::any_of(group.drop_front(), isCut); };
    if (slice && (groups.empty() || llvm::any_of(groups, hasGaps)))
      return true;
    if (!slice && !isa<tensor::CastOp>(view))
      groups.clear();
  }
  return false;
}

Value copyOf(OpBuilder builder, Value tensor) {
  return linalg::CopyOp::create(builder, tensor.getLoc(), tensor, emptyLike(builder, tensor))
      .getResult(0);
}

/// A tensor's memory is an op's own, so constants become fills, and views become copies if they are
/// returned or cannot be reshaped.
void giveMemory(func::FuncOp graph) {
  for (auto collapse : graph.getOps<tensor::CollapseShapeOp>())
    if (!isByte(getElementTypeOrSelf(collapse)) && joinsCutAxes(collapse))
      collapse.getSrcMutable().assign(copyOf(OpBuilder(collapse), collapse.getSrc()));
  for (auto constant : llvm::make_early_inc_range(graph.getOps<arith::ConstantOp>())) {
    auto all = dyn_cast<SplatElementsAttr>(constant.getValue());
    auto type = dyn_cast<RankedTensorType>(constant.getType());
    if (!all || !type || !type.getElementType().isIntOrFloat())
      continue;
    ImplicitLocOpBuilder b(constant.getLoc(), constant);
    Value value = arith::ConstantOp::create(b, all.getSplatValue<TypedAttr>());
    constant->replaceAllUsesWith(linalg::FillOp::create(
        b, value, tensor::EmptyOp::create(b, type, ValueRange()).getResult()));
    constant.erase();
  }
  for (auto end : graph.getOps<func::ReturnOp>()) {
    DenseSet<Value> seen;
    for (OpOperand &use : end->getOpOperands()) {
      Value result = use.get();

      if (isa<RankedTensorType>(result.getType()) &&
          (!seen.insert(result).second || !result.getDefiningOp() ||
           isView(result.getDefiningOp()) || result.getDefiningOp<arith::ConstantOp>()))
        use.set(copyOf(OpBuilder(end), result));
    }
  }
}

struct FuseElementwise final : impl::FuseElementwiseBase<FuseElementwise> {
  void runOnOperation() override {
    for (auto graph : getOperation().getOps<func::FuncOp>()) {
      if (llvm::none_of(graph.getOps(), isUpstreamTensorOp)) {
        giveMemory(graph);
        continue;
      }
      RewritePatternSet patterns(&getContext());
      patterns.add<Generalize>(&getContext());
      patterns.add(spellOut);
      linalg::populateElementwiseToLinalgConversionPatterns(patterns);
      linalg::populateElementwiseOpsFusionPatterns(patterns, shouldFuse);
      tensor::DimOp::getCanonicalizationPatterns(patterns, &getContext());
      tensor::EmptyOp::getCanonicalizationPatterns(patterns, &getContext());
      // A long chain need not converge: what is left is still right.
      (void)applyPatternsGreedily(graph, std::move(patterns),
                                  GreedyRewriteConfig().setUseTopDownTraversal());
      giveMemory(graph);
    }
  }
};

} // namespace
} // namespace raddle

#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/Transforms/Transforms.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/Math/Transforms/Passes.h"
#include "mlir/IR/DialectResourceBlobManager.h"
#include "mlir/Transforms/GreedyPatternRewriteDriver.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_NORMALIZEOPS
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

namespace {

bool hasNoAxes(Type type) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getRank() == 0;
}

/// An input without axes becomes a scalar.
LogicalResult takeScalars(linalg::GenericOp op, PatternRewriter &rewriter) {
  for (OpOperand *input : op.getDpsInputOperands()) {
    if (!hasNoAxes(input->get().getType()))
      continue;
    Value scalar = tensor::ExtractOp::create(rewriter, op.getLoc(), input->get(), ValueRange());
    rewriter.modifyOpInPlace(op, [&] { input->set(scalar); });
    return success();
  }
  return failure();
}

/// An op without loops becomes scalar arithmetic, and a fill.
LogicalResult computeScalars(linalg::GenericOp op, PatternRewriter &rewriter) {
  if (op.getNumLoops() != 0 || op->getNumResults() != 1 || !op.hasPureTensorSemantics() ||
      !hasNoAxes(op.getType(0)) || !op.getRegionOutputArgs()[0].use_empty() ||
      llvm::any_of(op.getInputs().getTypes(), llvm::IsaPred<ShapedType>))
    return failure();
  IRMapping scalars;
  scalars.map(op.getRegionInputArgs(), op.getInputs());
  for (Operation &each : op.getBody()->without_terminator())
    rewriter.clone(each, scalars);
  rewriter.replaceOpWithNewOp<linalg::FillOp>(
      op, scalars.lookupOrDefault(op.getBody()->getTerminator()->getOperand(0)), op.getOutputs());
  return success();
}

/// Each element of the result comes from the last input that starts at or before it.
LogicalResult spellOutConcat(tensor::ConcatOp op, PatternRewriter &rewriter) {
  Location loc = op.getLoc();
  int64_t rank = op.getType().getRank(), axis = static_cast<int64_t>(op.getDim());
  SmallVector<Value> starts = {arith::ConstantIndexOp::create(rewriter, loc, 0)}, sizes;
  auto sizeOf = [&](Value input, int64_t own) {
    return rewriter.createOrFold<tensor::DimOp>(loc, input, own);
  };
  for (Value input : op.getInputs())
    starts.push_back(rewriter.createOrFold<arith::AddIOp>(loc, starts.back(), sizeOf(input, axis)));
  for (int64_t own = 0; own < rank; ++own) {
    Value size = own == axis ? starts.back() : sizeOf(op.getInputs()[0], own);
    if (op.getType().isDynamicDim(own))
      sizes.push_back(size);
    for (Value input : own == axis ? ValueRange() : ValueRange(op.getInputs()).drop_front())
      cf::AssertOp::create(rewriter, loc,
                           rewriter.createOrFold<arith::CmpIOp>(loc, arith::CmpIPredicate::eq, size,
                                                                sizeOf(input, own)),
                           "the inputs of a tensor.concat differ in another axis than its own");
  }
  auto choose = [&](OpBuilder &builder, Location, ValueRange) {
    ImplicitLocOpBuilder b(loc, builder);
    auto at = llvm::map_to_vector(
        llvm::seq(rank), [&](int64_t own) -> Value { return linalg::IndexOp::create(b, own); });
    Value place = at[axis], element;
    for (auto [input, start] : llvm::zip(op.getInputs(), starts)) {
      at[axis] = b.createOrFold<arith::SubIOp>(place, start);
      Value own = tensor::ExtractOp::create(b, input, at);
      element = element ? arith::SelectOp::create(
                              b, arith::CmpIOp::create(b, arith::CmpIPredicate::sge, place, start),
                              own, element)
                        : own;
    }
    linalg::YieldOp::create(b, element);
  };
  Value room = tensor::EmptyOp::create(rewriter, loc, op.getType(), sizes);
  rewriter.replaceOpWithNewOp<linalg::GenericOp>(
      op, op.getType(), ValueRange(), room, rewriter.getMultiDimIdentityMap(rank),
      SmallVector(rank, utils::IteratorType::parallel), choose);
  return success();
}

LogicalResult multiplyOut(math::FPowIOp op, PatternRewriter &rewriter) {
  constexpr int64_t kHighest = 64;
  std::optional<int64_t> exponent = getConstantIntValue(op.getRhs());
  if (!exponent || *exponent < 1 || *exponent > kHighest)
    return failure();
  Value product = op.getLhs();
  for (int64_t i = 1; i < *exponent; ++i)
    product = arith::MulFOp::create(rewriter, op.getLoc(), product, op.getLhs());
  rewriter.replaceOp(op, product);
  return success();
}

/// A power of a positive constant.
LogicalResult raiseTwo(math::PowFOp op, PatternRewriter &rewriter) {
  APFloat base(0.0);
  if (!matchPattern(op.getLhs(), m_ConstantFloat(&base)) || !isReal(op.getType()) ||
      !(base.convertToDouble() > 0))
    return failure();
  if (base.isExactlyValue(1)) {
    rewriter.replaceOp(op, op.getLhs());
    return success();
  }
  ImplicitLocOpBuilder b(op.getLoc(), rewriter);
  Type real = sumTypeOf(op.getType());
  auto as = [&](Value x, Type type) {
    return convertScalarToDtype(b, op.getLoc(), x, type, false);
  };
  Value rate =
      arith::ConstantOp::create(b, b.getFloatAttr(real, std::log2(base.convertToDouble())));
  rewriter.replaceOp(
      op, as(math::Exp2Op::create(b, arith::MulFOp::create(b, as(op.getRhs(), real), rate)),
             op.getType()));
  return success();
}

/// torch-mlir asserts this of each divisor of `reciprocal`. Without it, `1 / 0` is PyTorch's `inf`.
bool guardsReciprocal(Operation *op) {
  auto check = dyn_cast<cf::AssertOp>(op);
  return check && isa<linalg::GenericOp>(op->getParentOp()) &&
         check.getMsg() == "unimplemented: tensor with zero element";
}

LogicalResult allowZeros(cf::AssertOp op, PatternRewriter &rewriter) {
  if (!guardsReciprocal(op))
    return failure();
  rewriter.eraseOp(op);
  return success();
}

LogicalResult readResource(arith::ConstantOp op, PatternRewriter &rewriter) {
  auto resource = dyn_cast<DenseResourceElementsAttr>(op.getValue());
  Type element = getElementTypeOrSelf(op);
  if (!resource || !resource.getRawHandle().getBlob() || !element.isIntOrFloat())
    return failure();
  ArrayRef<char> bytes = resource.getData();
  if (std::cmp_not_equal(bytes.size(), resource.getNumElements() *
                                           llvm::divideCeil(element.getIntOrFloatBitWidth(), 8)))
    return failure();
  rewriter.replaceOpWithNewOp<arith::ConstantOp>(
      op, element.isInteger(1)
              ? DenseElementsAttr::get(resource.getType(),
                                       llvm::map_to_vector(bytes, [](char x) { return x != 0; }))
              : DenseElementsAttr::getFromRawBuffer(resource.getType(), bytes));
  return success();
}

bool needsNormalizing(Operation *op) {
  return op->getAttrOfType<DenseResourceElementsAttr>("value") ||
         isa<tensor::ConcatOp, math::FPowIOp, math::PowFOp>(op) || guardsReciprocal(op) ||
         (isa<linalg::GenericOp>(op) &&
          (llvm::any_of(op->getOperandTypes(), hasNoAxes) ||
           llvm::any_of(op->getResults(), std::mem_fn(&Value::use_empty))));
}

struct NormalizeOps final : impl::NormalizeOpsBase<NormalizeOps> {
  void runOnOperation() override {
    auto isPlain = [](Operation *op) { return WalkResult(failure(needsNormalizing(op))); };
    for (auto graph : getOperation().getOps<func::FuncOp>()) {
      if (!graph.walk(isPlain).wasInterrupted())
        continue;
      RewritePatternSet patterns(&getContext());
      patterns.add(readResource)
          .add(takeScalars)
          .add(computeScalars)
          .add(spellOutConcat)
          .add(multiplyOut)
          .add(allowZeros)
          .add(raiseTwo);
      populateMathAlgebraicSimplificationPatterns(patterns);
      linalg::populateEraseUnusedOperandsAndResultsPatterns(patterns);
      linalg::FillOp::getCanonicalizationPatterns(patterns, &getContext());
      // What is left is still right, or is refused by name.
      (void)applyPatternsGreedily(graph, std::move(patterns));
    }
  }
};

} // namespace
} // namespace raddle

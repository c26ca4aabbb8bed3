// The verifiers of MaskOps.td, whose numbers these are, and the masks' canonical forms.
#include "Dialect/Raddle/IR/Constraints.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/PatternMatch.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

using namespace mlir;
using namespace raddle;

template <typename Op> static LogicalResult verifySize(Op op) {
  if (op.getSize() < 1)
    return op.emitOpError("(C1) size must be at least 1, got ") << op.getSize();
  return success();
}

LogicalResult WindowMaskOp::verify() { return verifySize(*this); }
LogicalResult ChunkedMaskOp::verify() { return verifySize(*this); }

LogicalResult BandMaskOp::verify() {
  for (int64_t side : {getLeft().value_or(0), getRight().value_or(0)})
    if (side <= -WindowMaskOp::kUnlimited || side >= WindowMaskOp::kUnlimited)
      return emitOpError("(C1) left and right must be below 2^62 in magnitude, got ") << side;
  return success();
}

LogicalResult PrefixMaskOp::verify() {
  if (!holdsIndices(getData(), kAnySize))
    return emitOpError("(C1) a prefix's lengths must have one axis of i32 or i64, got ")
           << getData().getType();
  return success();
}

LogicalResult DocumentMaskOp::verify() {
  if (!holdsIndices(getData(), {kAnySize, kAnySize}))
    return emitOpError("(C1) a document's ids must have two axes of i32 or i64, got ")
           << getData().getType();
  return success();
}

LogicalResult TreeMaskOp::verify() {
  if (RankedTensorType type = getData().getType();
      type.getRank() != 3 || !type.getElementType().isInteger(1))
    return emitOpError("(C1) a tree must have three axes of booleans, got ") << type;
  if (getDepths() && !holdsIndices(getDepths(), {kAnySize, kAnySize}))
    return emitOpError("(C2) a tree's depths must have two axes of i32 or i64, got ")
           << getDepths().getType();
  return success();
}

LogicalResult ArrayMaskOp::verify() {
  if (RankedTensorType type = getData().getType();
      type.getRank() < 1 || type.getRank() > 4 || !type.getElementType().isInteger(1))
    return emitOpError("(C1) a mask's array must have one to four axes of booleans, got ") << type;
  return success();
}

LogicalResult SelectMaskOp::verify() {
  RankedTensorType type = getIndices().getType();
  if ((type.getRank() != 3 && type.getRank() != 4) ||
      !holdsIndices(getIndices(), type.getShape()) || type.isDynamicDim(kHead))
    return emitOpError("(C1) indices must be [B,Hs,Lq,n] or [total,Hs,n] of i32 or i64, with a "
                       "static Hs, got ")
           << type;
  if (getBlock() < 1 || getBlock() > kMostKeys || type.getShape().back() > kMostKeys / getBlock())
    return emitOpError("(C2) block must be at least 1, and n * block at most 2^20, got a block of ")
           << getBlock() << " and " << type;
  return success();
}

static bool isFormulaOp(Operation &op, Type real) {
  using namespace arith;
  auto isScalar = [&](Type type) {
    return type.isSignlessInteger(1) || type.isSignlessInteger(64) || type == real;
  };
  if (!llvm::all_of(op.getResultTypes(), isScalar))
    return false;
  if (auto compare = dyn_cast<CmpIOp>(op))
    return compare.getPredicate() <= CmpIPredicate::sge && compare.getLhs().getType().isInteger(64);
  if (auto compare = dyn_cast<CmpFOp>(op))
    return compare.getPredicate() == CmpFPredicate::UNE ||
           (compare.getPredicate() >= CmpFPredicate::OEQ &&
            compare.getPredicate() <= CmpFPredicate::OLE);
  if (isa<AddIOp, SubIOp, MulIOp, FloorDivSIOp, MinSIOp, MaxSIOp, FPToSIOp>(op))
    return op.getResult(0).getType().isInteger(64);
  if (isa<SIToFPOp>(op))
    return op.getOperand(0).getType().isInteger(64);
  return isa<LookupOp, ModOp, DetachOp, ConstantOp, AndIOp, OrIOp, XOrIOp, SelectOp, ExtUIOp,
             AddFOp, SubFOp, MulFOp, DivFOp, NegFOp, MinNumFOp, MaxNumFOp, math::AbsFOp,
             math::ErfOp, math::ExpOp, math::Exp2Op, math::FloorOp, math::LogOp, math::SqrtOp,
             math::TanhOp>(op);
}

static LogicalResult verifyFormula(Operation *owner, ArrayRef<Type> arguments, Type result,
                                   StringRef signature) {
  Block &body = owner->getRegion(0).front();
  Type real = result.isFloat() ? result : Float32Type::get(owner->getContext());
  auto yield = dyn_cast<YieldOp>(body.back());
  if (!llvm::equal(body.getArgumentTypes(), arguments) || !yield ||
      yield.getValue().getType() != result)
    return owner->emitOpError("(C1) its region must take ")
           << signature << ", and yield " << result;
  if (body.getOperations().size() > 4097)
    return owner->emitOpError("(C2) its region has more than 4096 ops");
  for (Operation &op : body) {
    if (&op != yield && !isFormulaOp(op, real))
      return owner->emitOpError("(C2) its region cannot hold this '")
             << op.getName() << "'"
             << (isa<arith::RemSIOp, arith::DivSIOp>(op)
                     ? "; divide with arith.floordivsi, and write a remainder as a - (a floordivsi "
                       "b) * b"
                     : "");
    for (Value operand : op.getOperands().drop_front(isa<LookupOp>(op) ? 1 : 0))
      if (operand.getParentBlock() != &body && !(operand.getDefiningOp<arith::ConstantOp>() &&
                                                 isFormulaOp(*operand.getDefiningOp(), real)))
        return owner->emitOpError("(C2) its region may use only tables and constants from outside");
  }
  return success();
}

LogicalResult WhereMaskOp::verifyRegions() {
  Builder types(getContext());
  return verifyFormula(*this, SmallVector<Type>(4, types.getI64Type()), types.getI1Type(),
                       "b, h, p and j as i64");
}

static Type realOf(Region &region) {
  return region.getNumArguments() == 0 ? Float32Type::get(region.getContext())
                                       : sumTypeOf(region.getArgument(0).getType());
}

LogicalResult ScoreOp::verifyRegions() {
  Type real = realOf(getRegion()), index = IntegerType::get(getContext(), 64);
  return verifyFormula(*this, {real, index, index, index, index}, real,
                       "a float, then b, h, p and j as i64");
}

LogicalResult ActivationOp::verifyRegions() {
  unsigned count = getRegion().getNumArguments();
  Type real = realOf(getRegion());
  return verifyFormula(*this, SmallVector<Type>(std::clamp(count, 1U, 2U), real), real,
                       "one or two floats of one type");
}

LogicalResult LookupOp::verify() {
  RankedTensorType table = getTable().getType();
  if (getIndices().empty() || std::ssize(getIndices()) != table.getRank())
    return emitOpError("(C1) needs an index for each axis of ")
           << table << ", and at least one, got " << getIndices().size();
  Type element = table.getElementType();
  bool integers = element.isSignlessInteger(32) || element.isSignlessInteger(64);
  if (getType().isFloat()       ? !isReal(element)
      : getType().isInteger(64) ? !integers
                                : element != getType())
    return emitOpError("(C2) a table of ") << element << " cannot give " << getType();
  return success();
}

LogicalResult BlockTableOp::verify() {
  auto allHaveRank = [](ValueRange arrays, size_t rank) {
    return llvm::all_of(
        arrays, [&](Value x) { return holdsIndices(x, SmallVector<int64_t>(rank, kAnySize)); });
  };
  if (getCounts().empty() || getCounts().size() != getIndices().size() ||
      getNumOperands() % 2 == 0 || !allHaveRank(getCounts(), 3) || !allHaveRank(getIndices(), 4) ||
      getType().getRank() != 4 || !getType().getElementType().isInteger(1))
    return emitOpError("(C1) needs pairs of counts with three axes and indices with four, of i32 "
                       "or i64, and gives four axes of i1");
  for (Value list : getOperands().drop_front())
    if (!llvm::equal(cast<ShapedType>(list.getType()).getShape().take_front(3),
                     getType().getShape().take_front(3), std::not_fn(differ)))
      return emitOpError("(C2) the first three sizes of ")
             << list.getType() << " differ from those of " << getType();
  return success();
}

LogicalResult BuildMaskOp::verify() {
  if (Type element = getType().getElementType(); getType().getRank() != 2 || (!isReal(element)))
    return emitOpError("(C1) a built mask must have two axes of f16, bf16, f32 or f64, got ")
           << getType();
  return success();
}

std::optional<Band> raddle::bandOf(Value mask) {
  Operation *op = mask.getDefiningOp();
  if (auto band = dyn_cast_or_null<BandMaskOp>(op))
    return Band{band.getLeft(), band.getRight()};
  if (auto window = dyn_cast_or_null<WindowMaskOp>(op);
      window && window.getSize() < WindowMaskOp::kUnlimited)
    return Band{window.getSize() - 1, 0};
  return isa_and_nonnull<CausalMaskOp, WindowMaskOp>(op) ? std::optional(Band{std::nullopt, 0})
                                                         : std::nullopt;
}

static bool isWindow(const Band &band) {
  return band.right == 0 && band.left.value_or(0) >= 0 && band.left != WindowMaskOp::kUnlimited - 1;
}

/// Replaces `op` by the plainest op for `band`.
static LogicalResult replaceWithBand(Operation *op, const Band &band, PatternRewriter &rewriter) {
  auto attribute = [&](std::optional<int64_t> side) {
    return side ? rewriter.getIntegerAttr(rewriter.getIntegerType(64, /*isSigned=*/true), *side)
                : nullptr;
  };
  if (!isWindow(band))
    rewriter.replaceOpWithNewOp<BandMaskOp>(op, attribute(band.left), attribute(band.right));
  else if (band.left)
    rewriter.replaceOpWithNewOp<WindowMaskOp>(op, *band.left + 1);
  else
    rewriter.replaceOpWithNewOp<CausalMaskOp>(op);
  return success();
}

LogicalResult WindowMaskOp::canonicalize(WindowMaskOp op, PatternRewriter &rewriter) {
  if (op.getSize() < kUnlimited)
    return rewriter.notifyMatchFailure(op, "has a limit");
  return replaceWithBand(op, {std::nullopt, 0}, rewriter);
}

LogicalResult BandMaskOp::canonicalize(BandMaskOp op, PatternRewriter &rewriter) {
  Band band = {op.getLeft(), op.getRight()};
  return isWindow(band) ? replaceWithBand(op, band, rewriter)
                        : rewriter.notifyMatchFailure(op, "is no window");
}

static LogicalResult dropRepeat(Operation *op, PatternRewriter &rewriter) {
  if (op->getOperand(0) != op->getOperand(1))
    return rewriter.notifyMatchFailure(op, "joins two different masks");
  rewriter.replaceOp(op, op->getOperand(0));
  return success();
}

LogicalResult AndMaskOp::canonicalize(AndMaskOp op, PatternRewriter &rewriter) {
  std::optional<Band> a = bandOf(op.getLhs()), b = bandOf(op.getRhs());
  if (!a || !b)
    return dropRepeat(op, rewriter);
  a->narrow(*b);
  return replaceWithBand(op, *a, rewriter);
}

LogicalResult OrMaskOp::canonicalize(OrMaskOp op, PatternRewriter &rewriter) {
  return dropRepeat(op, rewriter);
}

OpFoldResult NotMaskOp::fold(FoldAdaptor) {
  auto inner = getInput().getDefiningOp<NotMaskOp>();
  return inner ? OpFoldResult(inner.getInput()) : OpFoldResult();
}

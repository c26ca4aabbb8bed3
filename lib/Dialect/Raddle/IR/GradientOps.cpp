// The verifier of GradientOps.td, whose numbers these are.
#include "Dialect/Raddle/IR/AttentionOperands.h"
#include "Dialect/Raddle/IR/Constraints.h"
#include "llvm/ADT/StringSwitch.h"

using namespace mlir;
using namespace raddle;

static SmallVector<StringRef> namesOf(AttentionGradOp op) {
  ArrayAttr wrt = op.getWrtAttr();
  return wrt ? llvm::to_vector(wrt.getAsValueRange<StringAttr>()) : SmallVector<StringRef>();
}

Value AttentionGradOp::operandNamed(StringRef name) {
  return llvm::StringSwitch<Value>(name)
      .Case("q", getQ())
      .Case("k", getK())
      .Case("v", getV())
      .Case("bias", getBias())
      .Case("sinks", getSinks())
      .Default(nullptr);
}

Value AttentionGradOp::gradientOf(StringRef name) {
  for (auto [own, result] : llvm::zip(namesOf(*this), getGradients()))
    if (own == name)
      return result;
  return nullptr;
}

Value AttentionGradOp::operandOf(Value result) {
  return operandNamed(namesOf(*this)[cast<OpResult>(result).getResultNumber()]);
}

static LogicalResult verifyForwardResults(AttentionGradOp op) {
  RankedTensorType q = op.getQ().getType();
  SmallVector<int64_t> shape(q.getShape());
  shape.back() = sizesOf(op.getV())[kChannel];
  auto suits = [](RankedTensorType type, RankedTensorType wanted) {
    return type.getElementType() == wanted.getElementType() &&
           llvm::equal(type.getShape(), wanted.getShape(), std::not_fn(differ));
  };
  RankedTensorType out = q.clone(shape),
                   lse = q.clone(q.getShape().drop_back(), sumTypeOf(q.getElementType()));
  for (auto [name, array] : {std::pair("out", op.getOut()), std::pair("d_out", op.getDOut())})
    if (!suits(array.getType(), out) || !holdsHeads(array))
      return op.emitOpError("(C1) ") << name << " must be " << out << ", got " << array.getType();
  for (auto [name, array] : {std::pair("lse", op.getLse()), std::pair("d_lse", op.getDLse())})
    if (array && !suits(array.getType(), lse))
      return op.emitOpError("(C2) ") << name << " must be " << lse << ", got " << array.getType();
  return success();
}

static LogicalResult verifyGradients(AttentionGradOp op) {
  SmallVector<StringRef> names = namesOf(op);
  if (names.empty())
    return op.emitOpError("(C3) wrt must name one or more of q, k, v, bias and sinks");
  for (StringRef name : names)
    if (!op.operandNamed(name) || llvm::count(names, name) != 1)
      return op.emitOpError("(C3) wrt can name q, k, v, and a bias or sinks that are given, each "
                            "once, but has '")
             << name << "'";
  if (names.size() != op.getNumResults())
    return op.emitOpError("(C4) needs a result for each name in wrt");
  for (auto [name, result] : llvm::zip(names, op.getGradients())) {
    auto type = cast<ShapedType>(op.operandNamed(name).getType());
    if (Type wanted = RankedTensorType::get(type.getShape(), type.getElementType());
        result.getType() != wanted)
      return op.emitOpError("(C4) the gradient of ")
             << name << " must be " << wanted << ", got " << result.getType();
  }
  return success();
}

static bool isValidSweep(AttentionGradOp op, SweepAttr sweep, bool byKeys) {
  constexpr int64_t kMostChannels = 1024;
  int64_t headDim = sizesOf(op.getQ())[kChannel],
          widest = std::max(headDim, sizesOf(op.getV())[kChannel]);
  auto isExtent = [](int64_t n) { return n >= 16 && n <= 256 && n % 16 == 0; };
  auto isChunk = [&](int64_t n) {
    return n >= 0 && n % 8 == 0 && (n == 0 ? widest : n) <= kMostChannels;
  };
  bool canFuse = !sweep.getApart() && sweep.getDepth() == 0 && sweep.getWidth() == 0 &&
                 !getElementTypeOrSelf(op.getQ()).isF64() &&
                 (sweep.getMet() == sweep.getOwn() || headDim <= sweep.getOwn());
  return isExtent(sweep.getOwn()) && isExtent(sweep.getMet()) && sweep.getStages() >= 1 &&
         sweep.getStages() <= 8 && sweep.getAhead() >= 0 && sweep.getAhead() <= 8 &&
         std::min(sweep.getFill(), sweep.getLast()) >= 1 &&
         std::max(sweep.getFill(), sweep.getLast()) <= 1 << 20 && isChunk(sweep.getDepth()) &&
         isChunk(sweep.getWidth()) && (byKeys || (!sweep.getApart() && !sweep.getFused())) &&
         (!sweep.getFused() || canFuse);
}

LogicalResult AttentionGradOp::verify() {
  if (failed(verifyOperands(*this)) || failed(verifyForwardResults(*this)) ||
      failed(verifyGradients(*this)))
    return failure();
  if (getMaxScratchBytes().value_or(1) < 1)
    return emitOpError("(C6) max_scratch_bytes must be at least 1, got ") << *getMaxScratchBytes();
  if (SweepsAttr plan = getPlanAttr(); plan && !(isValidSweep(*this, plan.getByKeys(), true) &&
                                                 isValidSweep(*this, plan.getByQueries(), false) &&
                                                 isValidSweep(*this, plan.getByPairs(), false)))
    return emitOpError("(C7) a sweep has a size out of range, or a flag that it cannot have, in ")
           << plan;
  return success();
}

void AttentionGradOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addCacheEffects(*this, MemoryEffects::Read::get(), effects);
}

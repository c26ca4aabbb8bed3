#include "Dialect/Raddle/IR/AttentionOperands.h"

#include "Dialect/Raddle/IR/Constraints.h"
#include "raddle/Dialect/Raddle/IR/Sequences.h"

using namespace mlir;

namespace raddle {

template <typename Op> static LogicalResult verifyTypes(Op op, const Sequences &in) {
  const std::tuple<StringRef, Value, Value> arrays[] = {{"q", op.getQ(), op.getQOffsets()},
                                                        {"k", op.getK(), op.getKvOffsets()},
                                                        {"v", op.getV(), op.getKvOffsets()},
                                                        {"out", op.getOut(), op.getQOffsets()}};
  Type element = op.getQ().getType().getElementType();
  for (auto [name, array, offsets] : arrays) {
    auto type = cast<ShapedType>(array.getType());
    if (type.getRank() != (offsets ? 3 : 4))
      return in.error(1)
             << name
             << (offsets ? " has offsets, so it must have 3 axes (tokens, heads, head dim), got "
                         : " must have 4 axes (batch, heads, length, head dim), got ")
             << type;
    if (!isReal(element))
      return in.error(2) << "q must hold f16, bf16, f32 or f64, got " << element;
    if (type.getElementType() != element)
      return in.error(3) << name << " holds " << type.getElementType() << ", but q holds "
                         << element;
    if (sizesOf(array)[kHead] == kAnySize || sizesOf(array)[kChannel] == kAnySize)
      return in.error(4) << name << " must have a static head count and head dim, got " << type;
    if (sizesOf(array)[kChannel] < 1)
      return in.error(5) << name << " must have a head dim of at least 1, got 0";
  }
  return success();
}

template <typename Op> static LogicalResult verifyInputShapes(Op op, const Sequences &in) {
  auto q = sizesOf(op.getQ()), k = sizesOf(op.getK()), v = sizesOf(op.getV());
  bool paged = static_cast<bool>(in.pageTable);
  int64_t batch = batchOf(op.getQ(), op.getQOffsets());
  if (paged && v[kRow] < 1)
    return in.error(17) << "the page size must be static and at least 1, got "
                        << op.getV().getType();
  if (paged && differ(k[kBatch], v[kBatch]))
    return in.error(6) << "v has " << v[kBatch] << " pages, but k has " << k[kBatch];
  if (!paged && !op.getKvOffsets() &&
      (differ(batch, k[kBatch]) || differ(batch, v[kBatch]) || differ(k[kBatch], v[kBatch])))
    return in.error(6) << "q, k and v must have one batch size, got " << op.getQ().getType() << ", "
                       << op.getK().getType() << " and " << op.getV().getType();
  if (k[kHead] != v[kHead])
    return in.error(7) << "v has " << v[kHead] << " heads, but k has " << k[kHead];
  if (k[kHead] == 0 ? q[kHead] != 0 : q[kHead] % k[kHead] != 0)
    return in.error(8) << "q has " << q[kHead] << " heads, which is no multiple of k's " << k[kHead]
                       << "; heads are axis 1, so pass "
                       << (paged ? "a pool of [pages,page_size,Hkv,D]" : "an array of [B,L,H,D]")
                       << " with axes 1 and 2 swapped";
  if (differ(k[kRow], v[kRow]))
    return in.error(9) << "v has length " << v[kRow] << ", but k has " << k[kRow];
  if (q[kChannel] != k[kChannel])
    return in.error(10) << "k has head dim " << k[kChannel] << ", but q has " << q[kChannel];
  return success();
}

template <typename Op> static LogicalResult verifyScores(Op op, const Sequences &in) {
  if (auto bias = op.getBias();
      bias && (bias.getType().getRank() < 1 || bias.getType().getRank() > 4 ||
               !isReal(bias.getType().getElementType())))
    return in.error(21) << "bias must have one to four axes of f16, bf16, f32 or f64, got "
                        << bias.getType();
  if (auto score = op.getScore() ? op.getScore().template getDefiningOp<ScoreOp>() : nullptr) {
    Type wanted = sumTypeOf(op.getQ().getType().getElementType());
    if (score.getRegion().getNumArguments() != 0 &&
        score.getRegion().getArgument(0).getType() != wanted)
      return in.error(23) << "the score function must compute in " << wanted;
  }
  if (auto sinks = op.getSinks();
      sinks && (sinks.getType().getRank() != 1 || !isReal(sinks.getType().getElementType()) ||
                differ(sinks.getType().getDimSize(0), sizesOf(op.getQ())[kHead])))
    return in.error(22) << "sinks must hold a float for each of q's heads, got " << sinks.getType();
  return success();
}

template <typename Op> static LogicalResult verifyDropout(Op op, const Sequences &in) {
  ValueRange own = op.getDropout();
  Type real = sumTypeOf(getElementTypeOrSelf(op.getQ()));
  if (!own.empty() && (own.size() != 2 || own[0].getType() != real || !holdsIndices(own[1], 1) ||
                       !getElementTypeOrSelf(own[1]).isInteger(64)))
    return in.error(30) << "dropout must be an " << real
                        << " and a seed, which is an array of one i64";
  return success();
}

template <typename Op> static LogicalResult verifyAll(Op op) {
  Sequences in(op);
  return failure(failed(verifyTypes(op, in)) || failed(in.verify()) ||
                 failed(verifyInputShapes(op, in)) || failed(verifyScores(op, in)) ||
                 failed(verifyDropout(op, in)));
}

LogicalResult verifyOperands(AttentionOp op) { return verifyAll(op); }
LogicalResult verifyOperands(AttentionGradOp op) { return verifyAll(op); }

} // namespace raddle

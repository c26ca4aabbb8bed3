// The verifiers. Their numbers are those of Ops.td.
#include "raddle/Dialect/Raddle/IR/Ops.h"

using namespace mlir;
using namespace raddle;
using enum AttentionOp::Axis;

LogicalResult WindowMaskOp::verify() {
  if (getSize() < 1)
    return emitOpError("(C1) size must be at least 1, got ") << getSize();
  return success();
}

/// Whether two sizes are known to differ before the call.
static bool differ(int64_t a, int64_t b) {
  return ShapedType::isStatic(a) && ShapedType::isStatic(b) && a != b;
}

static LogicalResult verifyTypes(AttentionOp op) {
  const std::pair<StringRef, RankedTensorType> tensors[] = {{"q", op.getQ().getType()},
                                                            {"k", op.getK().getType()},
                                                            {"v", op.getV().getType()},
                                                            {"out", op.getOut().getType()}};
  Type element = op.getQ().getType().getElementType();
  for (auto [name, type] : tensors) {
    if (type.getRank() != 4)
      return op.emitOpError("(C1) ")
             << name << " must have 4 axes (batch, heads, length, head dim), got " << type;
    if (!element.isF16() && !element.isBF16() && !element.isF32())
      return op.emitOpError("(C2) q must hold f16, bf16 or f32, got ") << element;
    if (type.getElementType() != element)
      return op.emitOpError("(C3) ")
             << name << " holds " << type.getElementType() << ", but q holds " << element;
    if (type.isDynamicDim(kHead) || type.isDynamicDim(kChannel))
      return op.emitOpError("(C4) ")
             << name << " must have a static head count and head dim, got " << type;
    if (type.getDimSize(kChannel) < 1)
      return op.emitOpError("(C5) ") << name << " must have a head dim of at least 1, got 0";
  }
  return success();
}

static LogicalResult verifyInputShapes(AttentionOp op) {
  ArrayRef<int64_t> q = op.getQ().getType().getShape(), k = op.getK().getType().getShape(),
                    v = op.getV().getType().getShape();
  if (op.getPageTable() && differ(k[kBatch], v[kBatch]))
    return op.emitOpError("(C6) v has ") << v[kBatch] << " pages, but k has " << k[kBatch];
  if (!op.getPageTable() && (differ(q[kBatch], k[kBatch]) || differ(q[kBatch], v[kBatch]) ||
                             differ(k[kBatch], v[kBatch])))
    return op.emitOpError("(C6) q, k and v must have one batch size, got ")
           << op.getQ().getType() << ", " << op.getK().getType() << " and " << op.getV().getType();
  if (k[kHead] != v[kHead])
    return op.emitOpError("(C7) v has ") << v[kHead] << " heads, but k has " << k[kHead];
  if (k[kHead] == 0 ? q[kHead] != 0 : q[kHead] % k[kHead] != 0)
    return op.emitOpError("(C8) q has ")
           << q[kHead] << " heads, which is no multiple of k's " << k[kHead];
  if (differ(k[kRow], v[kRow]))
    return op.emitOpError("(C9) v has length ") << v[kRow] << ", but k has " << k[kRow];
  if (q[kChannel] != k[kChannel])
    return op.emitOpError("(C10) k has head dim ") << k[kChannel] << ", but q has " << q[kChannel];
  return success();
}

/// Whether `type` has `rank` axes of integers, of which the first is the batch.
static bool indexesSequences(Type type, int64_t rank, int64_t batch) {
  auto tensor = dyn_cast<RankedTensorType>(type);
  return tensor && tensor.getRank() == rank && !differ(tensor.getDimSize(0), batch) &&
         (tensor.getElementType().isSignlessInteger(32) ||
          tensor.getElementType().isSignlessInteger(64));
}

static LogicalResult verifyCache(AttentionOp op) {
  int64_t batch = op.getQ().getType().getDimSize(kBatch);
  for (auto [name, value] :
       {std::pair("kv_lengths", op.getKvLengths()), std::pair("kv_starts", op.getKvStarts())})
    if (value && !indexesSequences(value.getType(), 1, batch))
      return op.emitOpError("(C15) ")
             << name << " must hold an i32 or i64 for each sequence, got " << value.getType();
  if (!op.getPageTable())
    return success();
  if (!indexesSequences(op.getPageTable().getType(), 2, batch))
    return op.emitOpError("(C16) page_table must hold a row of i32 or i64 for each sequence, got ")
           << op.getPageTable().getType();
  if (!op.getKvLengths())
    return op.emitOpError("(C16) page_table needs kv_lengths");
  for (RankedTensorType type : {op.getK().getType(), op.getV().getType()})
    if (type.getDimSize(kRow) < 1)
      return op.emitOpError("(C17) the page size must be static and at least 1, got ") << type;
  return success();
}

static LogicalResult verifyRoute(AttentionOp op) {
  if (op.getRoute() && op.getRoute() != "tiled" && op.getRoute() != "split")
    return op.emitOpError("(C18) route must be 'tiled' or 'split', got '") << *op.getRoute() << "'";
  int64_t partitions = op.getPartitions().value_or(1);
  if (partitions < 1 || partitions > 1024)
    return op.emitOpError("(C18) partitions must be from 1 to 1024, got ") << partitions;
  if (partitions > 1 && op.getRoute() == "tiled")
    return op.emitOpError("(C18) the tiled route has one partition, but partitions is ")
           << partitions;
  if ((op.getPlan() && (op.getRoute() == "split" || partitions > 1)) ||
      (op.getSplit() && op.getRoute() == "tiled"))
    return op.emitOpError("(C18) has a plan for a route that it rules out");
  return success();
}

static bool isValidPlan(PlanAttr plan) {
  auto isExtent = [](int64_t n) { return n >= 16 && n <= 256 && n % 16 == 0; };
  return isExtent(plan.getRows()) && isExtent(plan.getKeys()) && plan.getStages() >= 1 &&
         plan.getStages() <= 8;
}

std::optional<int64_t> AttentionOp::getWindowSize() {
  auto window = getMask() ? getMask().getDefiningOp<WindowMaskOp>() : nullptr;
  return window ? std::optional(window.getSize()) : std::nullopt;
}

LogicalResult AttentionOp::verify() {
  if (failed(verifyTypes(*this)) || failed(verifyInputShapes(*this)) ||
      failed(verifyCache(*this)) || failed(verifyRoute(*this)))
    return failure();
  RankedTensorType q = getQ().getType();
  ArrayRef<int64_t> rows = q.getShape().drop_back();
  RankedTensorType out = q.clone({rows[0], rows[1], rows[2], getV().getType().getShape().back()});
  if (getOut().getType() != out)
    return emitOpError("(C11) out must be ") << out << ", got " << getOut().getType();
  RankedTensorType lse = q.clone(rows, Float32Type::get(getContext()));
  if (getLse() && getLse().getType() != lse)
    return emitOpError("(C12) lse must be ") << lse << ", got " << getLse().getType();
  if (getQStart() && !getQStart().getType().isSignlessInteger(64) &&
      !indexesSequences(getQStart().getType(), 1, rows[kBatch]))
    return emitOpError("(C13) q_start must be an i64, or hold an i32 or i64 for each sequence, "
                       "got ")
           << getQStart().getType();
  SplitAttr split = getSplitAttr();
  for (PlanAttr plan : {getPlanAttr(), split ? split.getPlan() : PlanAttr()})
    if (plan && !isValidPlan(plan))
      return emitOpError(
                 "(C14) a plan needs rows and keys that are multiples of 16 from 16 to 256, "
                 "and 1 to 8 stages, got ")
             << plan;
  if (split && (std::min(split.getQueries(), split.getFill()) < 1 ||
                std::max(split.getQueries(), split.getFill()) > 1 << 20))
    return emitOpError("(C14) a split needs queries and fill from 1 to 2^20, got ") << split;
  return success();
}

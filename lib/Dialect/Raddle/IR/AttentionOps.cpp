// The verifiers of AttentionOps.td, whose numbers these are.
#include "Dialect/Raddle/IR/AttentionOperands.h"
#include "Dialect/Raddle/IR/Constraints.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/IR/Sequences.h"
#include "raddle/Routing/Work.h"

using namespace mlir;
using namespace raddle;

static LogicalResult verifyRoute(AttentionOp op) {
  StringRef route = op.getRoute().value_or("split");
  if (route != "tiled" && route != "split" && route != "composed")
    return op.emitOpError("(C18) route must be 'tiled', 'split' or 'composed', got '")
           << route << "'";
  if (op.getMaxScratchBytes().value_or(1) < 1)
    return op.emitOpError("(C24) max_scratch_bytes must be at least 1, got ")
           << *op.getMaxScratchBytes();
  int64_t partitions = op.getPartitions().value_or(1);
  if (partitions < 1 || partitions > 1024)
    return op.emitOpError("(C18) partitions must be from 1 to 1024, got ") << partitions;
  if (partitions > 1 && route != "split")
    return op.emitOpError("(C18) the " + route + " route has one partition, but partitions is ")
           << partitions;
  if ((op.getPlan() && (op.getRoute() == "split" || partitions > 1)) ||
      (op.getSplit() && route != "split"))
    return op.emitOpError("(C18) has a plan for a route that it rules out");
  if (route == "composed" && Sequences(op).walked)
    return op.emitOpError(
        "(C26) the composed route cannot serve mask.select, alone or under `and`");
  return success();
}

static LogicalResult verifyEqualSteps(AttentionOp op) {
  PlanAttr tiled = op.getPlanAttr(), split = op.getSplit() ? op.getSplit()->getPlan() : nullptr;
  auto stepOf = [](PlanAttr plan) {
    return std::tuple(plan.getKeys(), plan.getDepth(), plan.getWidth(), plan.getFp8());
  };
  auto suits = [](PlanAttr plan) {
    return !plan || (plan.getKeys() > 0 && kInvariantWidth % plan.getKeys() == 0 &&
                     !plan.getHalves() && !plan.getPaired());
  };
  if (op.getShortPlan() || !suits(tiled) || !suits(split) ||
      (tiled && split && stepOf(tiled) != stepOf(split)))
    return op.emitOpError("(C20) invariant(all) needs plans with the same keys, depth, width and "
                          "fp8, whose keys divide 1024, without halves, paired or short");
  return success();
}

static LogicalResult verifyWork(AttentionOp op) {
  OperandRange work = op.getWork();
  if (work.empty())
    return success();
  auto isWork = [&](OpOperand &use) {
    auto user = dyn_cast<AttentionOp>(use.getOwner());
    return user && !user.getWork().empty() &&
           use.getOperandNumber() == user.getWork().getBeginOperandIndex();
  };
  Builder builder(op);
  if (work.size() != 2 || !isa<BlockArgument>(work[0]) ||
      !llvm::all_of(work[0].getUses(), isWork) ||
      work[0].getType() != RankedTensorType::get({kAnySize, kEntryWords}, builder.getI32Type()) ||
      !work[1].getType().isSignlessInteger(64))
    return op.emitOpError(
        "(C29) work must be an argument of type tensor<?x8xi32> that has no other use, and an i64");
  if (op.getInvariant() || op.getPartitions() || op.getMaxScratchBytes() || Sequences(op).walked)
    return op.emitOpError(
        "(C29) work excludes invariant, partitions, max_scratch_bytes and mask.select");
  return success();
}

static LogicalResult verifyInvariant(AttentionOp op) {
  if (op.getAllQueries() && !op.getInvariant())
    return op.emitOpError("(C20) all_queries needs invariant");
  if (!op.getInvariant())
    return success();
  if (op.getAllQueries() && op.getRoute())
    return op.emitOpError("(C20) invariant(all) chooses its own routes, so it excludes route");
  if (op.getAllQueries() && !Sequences(op).walked && failed(verifyEqualSteps(op)))
    return failure();
  SplitAttr split = op.getSplitAttr();
  if (op.getPartitions() || op.getRoute().value_or("split") != "split" ||
      (op.getPlan() && !split && (isRagged(op.getQ()) || sizesOf(op.getQ())[kRow] <= kFewQueries)))
    return op.emitOpError(
        "(C20) invariant fixes the partitions, so it excludes partitions and the other routes");
  if (split &&
      (split.getQueries() < kFewQueries || kInvariantWidth % split.getPlan().getKeys() != 0))
    return op.emitOpError(
               "(C20) invariant needs a split of at least 16 queries, whose keys divide 1024, got ")
           << split;
  return success();
}

static bool isValidPlan(PlanAttr plan) {
  auto isExtent = [](int64_t n) { return n >= 16 && n <= 256 && n % 16 == 0; };
  auto isChunk = [](int64_t n) { return n >= 0 && n <= 1024 && n % 8 == 0; };
  return (isExtent(plan.getRows()) || plan.getRows() == 4 || plan.getRows() == 8) &&
         isExtent(plan.getKeys()) && plan.getStages() >= 1 && plan.getStages() <= 8 &&
         isChunk(plan.getDepth()) && isChunk(plan.getWidth()) && plan.getAhead() >= 0 &&
         plan.getAhead() <= 8 && plan.getResident() >= 1 && plan.getResident() <= 4;
}

static LogicalResult verifyPaired(AttentionOp op, PlanAttr plan) {
  if (!plan.getPaired())
    return success();
  int64_t channels = sizesOf(op.getQ())[kChannel];
  if (!suitsCodePairs(op) || channels > 256 || channels % 32 != 0)
    return op.emitOpError("(C28) paired needs a plain q of bf16 with up to 256 channels in a "
                          "multiple of 32, and a k and a v of E4M3, got ")
           << plan;
  if (plan.getDepth() != 0 || plan.getFp8() || plan.getShared() || plan.getParts() ||
      plan.getHalves() || op.getRoute() == "composed")
    return op.emitOpError("(C28) paired excludes a depth, fp8, shared, parts, halves and the "
                          "composed route, got ")
           << plan;
  return success();
}

static LogicalResult verifyTall(AttentionOp op) {
  TallAttr tall = op.getTallAttr();
  if (!tall)
    return success();
  PlanAttr plan = op.getPlanAttr(), own = tall.getPlan();
  if (!plan || plan.getClaim() != own.getClaim() || plan.getWidth() != own.getWidth() ||
      plan.getHalves() != own.getHalves() || plan.getRows() > own.getRows() ||
      op.getRoute() == "composed" || op.getInvariant())
    return op.emitOpError("(C32) tall needs a plan beside it with the same claim, width and halves "
                          "and no more rows, and excludes the composed route and invariant");
  if (tall.getCost() < 1 || tall.getCost() > 1000 || tall.getFill() < 1 || tall.getFill() > 1 << 20)
    return op.emitOpError("(C32) tall needs a cost from 1 to 1000, and a fill from 1 to 2^20, got ")
           << tall;
  return success();
}

static LogicalResult verifyLatent(AttentionOp op, PlanAttr plan) {
  if (!plan.getShared() && !plan.getParts() && !plan.getHalves())
    return success();
  auto covers = [](int64_t most, Value array) {
    int64_t channels = sizesOf(array)[kChannel];
    return channels <= 1024 && (most == 0 || most >= channels);
  };
  auto error = [&](StringRef text) { return op.emitOpError("(C27) ") << text << ", got " << plan; };
  if (plan.getFp8() || !covers(plan.getDepth(), op.getQ()))
    return error("shared, parts and halves exclude fp8, and need a tile with all channels of q");
  if (plan.getParts() && !suitsParts(op))
    return error("parts needs parts that start at multiples of 64 channels, of which only k's "
                 "first is quantised");
  bool inOneTile = sourceOf(op.getV()) == (plan.getParts() ? partsOf(op.getK())[0] : op.getK());
  if (plan.getShared() &&
      (!inOneTile || !covers(plan.getWidth(), op.getV()) || op.getRoute() == "composed"))
    return error("shared needs an item with all of v, as the first channels of one tile of k");
  if (plan.getHalves() && (plan.getWidth() != 0 || plan.getTurns() || plan.getStagger() ||
                           op.getRoute() == "composed" || getElementTypeOrSelf(op.getQ()).isF64() ||
                           sizesOf(op.getV())[kChannel] > 512))
    return error(
        "halves excludes a width, turns, stagger, the composed route, f64 and over 512 channels");
  return success();
}

SmallVector<std::pair<StringRef, Value>> AttentionOp::getBroadcastArrays() {
  return Sequences(*this).broadcastArrays();
}

LogicalResult AttentionOp::verify() {
  if (failed(verifyOperands(*this)) || failed(verifyRoute(*this)))
    return failure();
  if (!getExtent().empty() && getExtent().size() != 2)
    return emitOpError("(C21) extent must be two sizes");
  if (!getDropout().empty() && getInvariant())
    return emitOpError(
        "(C30) dropout depends on a row's place in the batch, so it excludes invariant");
  RankedTensorType q = getQ().getType();
  ArrayRef<int64_t> rows = q.getShape().drop_back();
  SmallVector<int64_t> shape(rows);
  shape.push_back(sizesOf(getV())[kChannel]);
  RankedTensorType out = q.clone(shape);
  if (getOut().getType() != out)
    return emitOpError("(C11) out must be ") << out << ", got " << getOut().getType();
  RankedTensorType lse = q.clone(rows, sumTypeOf(q.getElementType()));
  if (getLse() && getLse().getType() != lse)
    return emitOpError("(C12) lse must be ") << lse << ", got " << getLse().getType();
  SplitAttr split = getSplitAttr();
  PlanAttr brief = getShortPlanAttr() ? getShortPlanAttr().getPlan() : PlanAttr();
  if (brief && (!getPlan() || brief.getClaim() || getRoute() == "composed" || getQOffsets() ||
                getMaxScratchBytes()))
    return emitOpError(
        "(C25) short needs a plan beside it, and excludes claim, the composed route, "
        "q_offsets and max_scratch_bytes");
  if (failed(verifyTall(*this)))
    return failure();
  std::array plans = {getPlanAttr(), split ? split.getPlan() : PlanAttr(), brief,
                      getTall() ? getTall()->getPlan() : PlanAttr()};
  for (PlanAttr plan : plans)
    if (plan && !isValidPlan(plan))
      return emitOpError(
                 "(C14) a plan needs rows and keys that are multiples of 16 from 16 to 256, "
                 "1 to 8 stages, up to 8 ahead, 1 to 4 resident blocks, and a depth and width that "
                 "are multiples of 8 up to 1024, got ")
             << plan;
  for (PlanAttr plan : plans)
    if (plan && plan.getFp8() &&
        (!(suitsFp8(*this) || suitsCodePairs(*this)) || plan.getKeys() != kFp8Depth ||
         plan.getDepth() != 0 || q.getShape().back() > 1024))
      return emitOpError(
                 "(C14) fp8 needs q, k and v of E4M3 whose scales do not change along a head, "
                 "128 keys, and no depth; q may also be plain bf16, got ")
             << plan;
  for (PlanAttr plan : plans) {
    if (plan && (failed(verifyLatent(*this, plan)) || failed(verifyPaired(*this, plan))))
      return failure();
    if (plan && plan.getLazy() && plan.getFp8())
      return emitOpError("(C31) lazy excludes fp8, got ") << plan;
    if (plan && plan.getGuess() && (plan.getFp8() || getInvariant()))
      return emitOpError("(C31) guess excludes fp8 and invariant, got ") << plan;
  }
  if (split && (std::min(split.getQueries(), split.getFill()) < 1 ||
                std::max(split.getQueries(), split.getFill()) > 1 << 20 ||
                std::min({split.getCost(), split.getMerge(), split.getRead()}) < 0 ||
                std::max({split.getCost(), split.getMerge(), split.getRead()}) > 1000))
    return emitOpError(
               "(C14) a split needs queries and fill from 1 to 2^20, and times up to 1000, got ")
           << split;
  if (split &&
      (split.getMultiprocessors() < 1 || split.getMultiprocessors() > kMostMultiprocessors))
    return emitOpError("(C14) a split needs multiprocessors from 1 to ")
           << kMostMultiprocessors << ", got " << split.getMultiprocessors();
  if (split && (split.getShare() < 0 || split.getShare() > 100))
    return emitOpError("(C14) a split's share must be from 0 to 100, got ") << split.getShare();
  return failure(failed(verifyInvariant(*this)) || failed(verifyWork(*this)));
}

void AttentionOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addCacheEffects(*this, MemoryEffects::Read::get(), effects);
  // The lists are no value of the program: what they hold depends on the target.
  if (!getWork().empty())
    effects.emplace_back(MemoryEffects::Write::get());
}

static LogicalResult verifyHeads(TopKeysOp op) {
  auto ranked = [](Value array, Value offsets) {
    return cast<ShapedType>(array.getType()).getRank() == (offsets ? 3 : 4);
  };
  Value q = op.getQ(), k = op.getK();
  if (!ranked(q, op.getQOffsets()) || !ranked(k, op.getKvOffsets()) || !holdsHeads(q) ||
      sizesOf(q)[kHead] < 1)
    return op.emitOpError(
               "(C1) q and k must have 4 axes, or 3 with their offsets, and q floats, in "
               "at least one head and channel, got ")
           << q.getType() << " and " << k.getType();
  if (getElementTypeOrSelf(k) != getElementTypeOrSelf(q))
    return op.emitOpError("(C1) k holds ")
           << getElementTypeOrSelf(k) << ", but q holds " << getElementTypeOrSelf(q);
  if (sizesOf(k)[kHead] != 1 || sizesOf(k)[kChannel] != sizesOf(q)[kChannel])
    return op.emitOpError("(C1) k must have one head of ")
           << sizesOf(q)[kChannel] << " channels, as wide as those of q, got " << k.getType();
  RankedTensorType weights = op.getWeights().getType();
  if (!llvm::equal(weights.getShape(), op.getQ().getType().getShape().drop_back(),
                   std::not_fn(differ)) ||
      !(weights.getElementType().isF32() || weights.getElementType() == getElementTypeOrSelf(q)))
    return op.emitOpError("(C2) weights must hold an f32, or a float like q's, for each head and "
                          "row of ")
           << q.getType() << ", got " << weights;
  return success();
}

static bool isValidPlan(TopKeysOp op, RankingAttr plan) {
  auto isExtent = [](int64_t n) { return n >= 8 && n <= 256 && n % 8 == 0; };
  return isExtent(plan.getKeys()) && isExtent(plan.getHeads()) && isExtent(plan.getDepth()) &&
         plan.getStages() >= 1 && plan.getStages() <= 8 && plan.getFill() >= 1 &&
         plan.getFill() <= 1 << 20 && plan.getResident() >= 1 && plan.getResident() <= 4 &&
         (!plan.getFp8() || (!plan.getWide() && suitsFp8(op)));
}

LogicalResult TopKeysOp::verify() {
  constexpr int64_t kMostKept = 8192;
  if (failed(verifyHeads(*this)) || failed(Sequences(*this).verify()))
    return failure();
  if (!getPageTable() && !getKvOffsets() &&
      differ(batchOf(getQ(), getQOffsets()), sizesOf(getK())[kBatch]))
    return emitOpError("(C5) q and k must have one batch size, got ")
           << getQ().getType() << " and " << getK().getType();
  SmallVector<int64_t> shape(getQ().getType().getShape());
  shape[kHead] = 1;
  shape.back() = getType().getRank() == 0 ? 0 : getType().getShape().back();
  if (shape.back() < 1 || shape.back() > kMostKept)
    return emitOpError("(C3) n must be static, and from 1 to 8192, got ") << getType();
  if (auto lists = RankedTensorType::get(shape, IntegerType::get(getContext(), 32));
      getType() != lists)
    return emitOpError("(C3) the result must be ") << lists << ", got " << getType();
  if (Formula mask = Formula::ofMask(*this); mask.uses(mask.result, Formula::kH))
    return emitOpError("(C4) all heads share a list, so the mask cannot depend on the head");
  if (getMaxScratchBytes().value_or(1) < 1)
    return emitOpError("(C6) max_scratch_bytes must be at least 1, got ") << *getMaxScratchBytes();
  if (RankingAttr plan = getPlanAttr(); plan && !isValidPlan(*this, plan))
    return emitOpError("(C7) a plan needs keys, heads and a depth that are multiples of 8 up to "
                       "256, 1 to 8 stages, 1 to 4 resident blocks, a fill up to 2^20, and for fp8 "
                       "a q and k of E4M3, got ")
           << plan;
  return success();
}

void TopKeysOp::getEffects(SmallVectorImpl<MemoryEffects::EffectInstance> &effects) {
  addCacheEffects(*this, MemoryEffects::Read::get(), effects);
}

LogicalResult MergeOp::verify() {
  if (getOuts().empty() || getOuts().size() > 256 || getOuts().size() != getLses().size())
    return emitOpError("(C1) needs 1 to 256 outs and as many lses, got ")
           << getOuts().size() << " and " << getLses().size();
  RankedTensorType out = getOut().getType();
  if (!holdsHeads(getOut()))
    return emitOpError(
               "(C2) outs must have 3 or 4 axes of f16, bf16, f32 or f64, with a static head "
               "count and head dim, got ")
           << out;
  for (auto [index, type] : llvm::enumerate(getOuts().getTypes()))
    if (type != out)
      return emitOpError("(C2) outs[") << index << "] must be " << out << ", got " << type;
  RankedTensorType lse = out.clone(out.getShape().drop_back(), sumTypeOf(out.getElementType()));
  SmallVector<Type> lses(getLses().getTypes());
  lses.push_back(getLse().getType());
  for (Type type : lses)
    if (type != lse)
      return emitOpError("(C3) lses and lse must be ") << lse << ", got " << type;
  return success();
}

// The attention kernel: an online softmax over streamed blocks of keys.
#include "Conversion/RaddleToTile/Attention.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Routing/Router.h"

#include <limits>
#include <numbers>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using enum AttentionOp::Axis;
using Elements = TileBuilder::Elements;

/// From this magnitude on, rounding a row's shift could move an exponent by more than 1.
constexpr double kLargeShift = 0x1p24;

/// The kernel's arguments, on the host or inside it. `lse` and `start` may be null.
///
/// A key's weight is `exp2(prescale * q.k * rate - shift)`. The rate is positive, so that it
/// commutes with a row's maximum and keeps -inf; a scale that is not goes in `prescale`, which
/// only edge blocks apply. `exactRate` is the rate rounded up to a power of two. Rows with a large
/// shift use it, so that their largest exponent is exactly 0; f32 has by then lost the
/// differences between scores that the rate would weigh.
struct Arguments {
  Value q, k, v, out, lse, start, prescale, rate, exactRate;
  /// A work item is one of `blocks` blocks of rows of a head. Under a mask, `group` heads at a time
  /// have their items sorted.
  Value blocks, group;

  SmallVector<std::pair<StringRef, Value *>> list() {
    SmallVector<std::pair<StringRef, Value *>> all = {{"q", &q},
                                                      {"k", &k},
                                                      {"v", &v},
                                                      {"out", &out},
                                                      {"lse", &lse},
                                                      {"q_start", &start},
                                                      {"prescale", &prescale},
                                                      {"rate", &rate},
                                                      {"exact_rate", &exactRate},
                                                      {"blocks", &blocks},
                                                      {"group", &group}};
    llvm::erase_if(all, [](auto entry) { return !*entry.second; });
    return all;
  }
};

int64_t headsPerKVHead(AttentionOp op) {
  int64_t kvHeads = op.getK().getType().getDimSize(kHead);
  return std::max<int64_t>(op.getQ().getType().getDimSize(kHead) / std::max<int64_t>(kvHeads, 1),
                           1);
}

class AttentionKernel : Arguments {
public:
  AttentionKernel(AttentionOp op, const Arguments &arguments, TileBuilder &builder)
      : Arguments(arguments), b(builder), mask(op.getMask()), rows(op.getPlanAttr().getRows()),
        keys(op.getPlanAttr().getKeys()), qType(op.getQ().getType()),
        depth(paddedChannels(qType.getDimSize(kChannel))),
        width(paddedChannels(op.getV().getType().getDimSize(kChannel))),
        sharing(headsPerKVHead(op)) {}

  void build();

private:
  void locate(Value item);
  void findBand();
  Value maskEdges(Value scores, Value key);
  Value rateFor(Value shift);
  Values attend(Value queries, Value key, Value acc, Value shift, Value total);
  void finish(Value acc, Value shift, Value partialTotal);

  TileBuilder &b;
  Value mask;
  int64_t rows, keys;
  RankedTensorType qType;
  int64_t depth, width, sharing;

  Value lq, lk;
  /// The work item: a block of rows of one head.
  Value batch, head, kvHead, row;
  /// Row `i` sees key `j` when `lower <= j - i <= upper`. Null is no limit.
  Value lower, upper;
};

void AttentionKernel::locate(Value item) {
  int64_t heads = std::max<int64_t>(qType.getDimSize(kHead), 1);

  Value flatHead;
  if (!mask) {
    flatHead = b.div(item, blocks);
    row = b.mul(b.rem(item, blocks), rows);
  } else {
    // Later rows see more keys, so they go first. Counting from the last item puts the short
    // group of heads first, and blocks that end at the last row leave the short block lightest.
    Value allHeads = b.mul(b.dim(q, kBatch), heads);
    Value remaining = b.sub(b.sub(b.mul(allHeads, blocks), 1), item);
    Value groupItems = b.mul(group, blocks);
    Value firstHead = b.mul(b.div(remaining, groupItems), group);
    Value inGroup = b.rem(remaining, groupItems);
    Value groupHeads = b.min(group, b.sub(allHeads, firstHead));
    flatHead = b.add(firstHead, b.rem(inGroup, groupHeads));
    row = b.sub(lq, b.mul(b.sub(blocks, b.div(inGroup, groupHeads)), rows));
  }
  b.named("row", row);
  batch = b.named("batch", b.div(flatHead, heads));
  head = b.named("head", b.rem(flatHead, heads));
  kvHead = b.named("kv_head", b.div(head, sharing));
}

void AttentionKernel::findBand() {
  if (!mask)
    return;
  Value origin = !start                           ? b.sub(lk, lq)
                 : isa<ViewType>(start.getType()) ? b.make<ReadOp>(start, batch).getValue()
                                                  : start;
  // Differences `j - i` lie between -lq and lk, so any start comes down to 32 bits.
  Value least = b.wide(b.sub(0, lq));
  origin = b.max(b.wide(origin), least);
  auto narrow = [&](Value x) { return b.cast(b.clamp(x, least, b.wide(lk)), b.getI32Type()); };
  upper = b.named("upper", narrow(origin));
  auto window = mask.getDefiningOp<WindowMaskOp>();
  if (window && window.getSize() < WindowMaskOp::kUnlimited)
    lower = b.named("lower", narrow(b.sub(origin, window.getSize() - 1)));
}

/// Sets unseen keys' scores to -inf, in the blocks that have any.
Value AttentionKernel::maskEdges(Value scores, Value key) {
  auto lastSeenBy = [&](Value i) {
    return upper ? b.min(b.add(i, upper), b.sub(lk, 1)) : b.sub(lk, 1);
  };
  Value edge = b.bitOr(b.gt(b.add(key, keys - 1), lastSeenBy(row)), b.ne(prescale, 1.0));
  if (lower)
    edge = b.bitOr(edge, b.lt(key, b.add(b.add(row, rows - 1), lower)));
  auto masked = [&]() -> Values {
    Values inputs = {scores, b.named("j", b.iota(1, keys, key))};
    if (upper)
      inputs.push_back(b.named("i", b.iota(rows, 1, row)));
    return {b.map(inputs, [&](Elements x) {
      Value seen = b.le(x[1], lastSeenBy(x.back()));
      if (lower)
        seen = b.bitAnd(seen, b.le(b.add(x[2], lower), x[1]));
      return b.select(seen, b.mul(x[0], prescale), -std::numeric_limits<double>::infinity());
    })};
  };
  return b.named("masked",
                 b.choose(b.named("edge", edge), masked, [&] { return Values{scores}; })[0]);
}

Value AttentionKernel::rateFor(Value shift) {
  return b.select(b.lt(b.make<math::AbsFOp>(shift), kLargeShift), rate, exactRate);
}

/// One step of the online softmax. Returns the next `acc`, `shift` and `total`.
Values AttentionKernel::attend(Value queries, Value key, Value acc, Value shift, Value total) {
  auto times = [&](Elements x) { return b.mul(x[0], x[1]); };
  Values at = {batch, kvHead, key, b.i32(0)};
  Value scores =
      b.named("scores", b.dotTransposed(queries, b.named("keys", b.loadTile(k, at, keys, depth))));
  scores = maskEdges(scores, key);

  Value top = b.named("top", b.reduce(Combiner::Max, scores, 1));
  Value newShift = b.named("new_shift", b.map({shift, top}, [&](Elements x) {
    return b.max(x[0], b.mul(x[1], rateFor(b.mul(x[1], rate))));
  }));
  Value weights = b.named("weights", b.map({scores, newShift}, [&](Elements x) -> Value {
    return b.make<math::Exp2Op>(b.fma(x[0], rateFor(x[1]), b.make<arith::NegFOp>(x[1])));
  }));
  Value decay = b.named("decay", b.map({shift, newShift}, [&](Elements x) -> Value {
    return b.make<math::Exp2Op>(b.sub(x[0], x[1]));
  }));
  total = b.named("decayed_total", b.map({total, decay}, times));
  total = b.named("new_total", b.reduce(Combiner::Sum, weights, kPartialColumns, total));

  acc = b.named("decayed_acc", b.map({acc, decay}, times));
  weights = b.named("rounded", b.convert(weights, qType.getElementType()));
  acc = b.named("new_acc", b.dot(weights, b.named("values", b.loadTile(v, at, keys, width)), acc));
  return {acc, newShift, total};
}

void AttentionKernel::finish(Value acc, Value shift, Value partialTotal) {
  Value total = b.named("sum", b.reduce(Combiner::Sum, partialTotal, 1));
  Value inverse = b.named("inverse", b.map(total, [&](Elements x) {
    return b.select(b.eq(x[0], 0.0), 0.0, b.div(1.0, x[0]));
  }));
  Value mean =
      b.named("mean", b.map({acc, inverse}, [&](Elements x) { return b.mul(x[0], x[1]); }));
  b.make<StoreOp>(b.convert(mean, qType.getElementType()), out, Values{batch, head, row, b.i32(0)});
  if (!lse)
    return;
  Value logarithm = b.named("log_sum", b.map({shift, total}, [&](Elements x) {
    Value trueShift = b.mul(x[0], b.div(rate, rateFor(x[0])));
    return b.mul(b.add(trueShift, b.make<math::Log2Op>(x[1]).getResult()), std::numbers::ln2);
  }));
  b.make<StoreOp>(logarithm, lse, Values{batch, head, row}, /*column=*/true);
}

void AttentionKernel::build() {
  lq = b.named("lq", b.dim(q, kRow));
  lk = b.named("lk", b.dim(k, kRow));
  b.forWork([&](Value item) {
    locate(item);
    findBand();
    // Blocks start at the first key that a row sees, since earlier ones may hold anything.
    Value begin = lower ? b.named("begin", b.clamp(b.add(b.max(row, 0), lower), 0, lk)) : b.i32(0);
    Value end = upper ? b.named("end", b.clamp(b.add(b.add(row, rows), upper), begin, lk)) : lk;
    Value steps = b.named("steps", b.ceilDiv(b.sub(end, begin), keys));

    Value queries = b.named("queries", b.loadTile(q, {batch, head, row, b.i32(0)}, rows, depth));
    // A finite first shift gives rows that see nothing a weight of 0, where -inf would give NaN.
    Values state = {b.splat(rows, width, 0), b.splat(rows, 1, std::numeric_limits<float>::lowest()),
                    b.splat(rows, kPartialColumns, 0)};
    state = b.stream(steps, state, [&](Value step, ValueRange carried) {
      return attend(queries, b.named("key", b.add(begin, b.mul(step, keys))),
                    b.named("acc", carried[0]), b.named("shift", carried[1]),
                    b.named("total", carried[2]));
    });
    finish(b.named("final", state[0]), state[1], state[2]);
  });
}

void checkSizes(const Arguments &call, TileBuilder &b) {
  auto requireEqual = [&](Value view, Value other, int64_t axis, StringRef message) {
    Values sizes = {b.wide(b.dim(view, axis)), b.wide(b.dim(other, axis))};
    b.make<RequireOp>(b.eq(sizes[0], sizes[1]), message, sizes);
  };
  requireEqual(call.k, call.q, kBatch, "(C6) k has batch size {}, but q has {}");
  requireEqual(call.v, call.q, kBatch, "(C6) v has batch size {}, but q has {}");
  requireEqual(call.v, call.k, kRow, "(C9) v has length {}, but k has {}");
  if (call.start && isa<ViewType>(call.start.getType()))
    requireEqual(call.start, call.q, kBatch,
                 "(C13) q_start has {} entries, but q has batch size {}");
}

/// Sets `blocks` and `group`, and returns the number of work items.
Value divideWork(AttentionOp op, Arguments &call, TileBuilder &b) {
  Value heads = b.mul(b.wide(b.dim(call.q, kBatch)), b.wide(b.dim(call.q, kHead)));
  call.blocks = b.named("blocks", b.ceilDiv(b.dim(call.q, kRow), op.getPlanAttr().getRows()));
  if (op.getMask()) {
    RankedTensorType k = op.getK().getType(), v = op.getV().getType();
    int64_t keyBytes =
        (k.getDimSize(kChannel) + v.getDimSize(kChannel)) * k.getElementTypeBitWidth() / 8;
    Value fitting = b.max(b.div(kHeadGroupBytes / keyBytes, b.max(b.dim(call.k, kRow), 1)), 1);
    Value group = b.min(b.mul(b.wide(fitting), headsPerKVHead(op)), heads);
    call.group = b.named("group", b.cast(group, b.getI32Type()));
  }
  return b.named("items", b.mul(heads, b.wide(call.blocks)));
}

void splitScale(Value scale, Arguments &call, TileBuilder &b) {
  b.make<RequireOp>(b.le(b.make<math::AbsFOp>(scale), 1e30),
                    "scale must be finite, and at most 1e30 in magnitude", ValueRange());
  Value positive = b.gt(scale, 1e-30);
  call.prescale = b.named("prescale", b.select(positive, 1.0, scale));
  call.rate = b.named("rate", b.mul(b.select(positive, scale, 1.0), std::numbers::log2e));
  constexpr int32_t kMantissa = (1 << 23) - 1;
  Value bits = b.make<arith::BitcastOp>(b.getI32Type(), call.rate);
  call.exactRate =
      b.named("exact_rate", b.make<arith::BitcastOp>(b.getF32Type(),
                                                     b.bitAnd(b.add(bits, kMantissa), ~kMantissa)));
}

} // namespace

void lowerAttention(AttentionOp op, const IRMapping &views, TileBuilder &host,
                    SymbolTable &symbols) {
  Arguments call;
  call.q = views.lookup(Value(op.getQ()));
  call.k = views.lookup(Value(op.getK()));
  call.v = views.lookup(Value(op.getV()));
  call.out = views.lookup(Value(op.getOut()));
  call.lse = op.getLse() ? views.lookupOrNull(Value(op.getLse())) : nullptr;
  call.start = op.getQStart() ? views.lookup(op.getQStart()) : nullptr;
  checkSizes(call, host);
  auto headDim = static_cast<double>(op.getQ().getType().getDimSize(kChannel));
  splitScale(op.getScale() ? views.lookup(Value(op.getScale())) : host.f32(1 / std::sqrt(headDim)),
             call, host);

  Value items = divideWork(op, call, host);

  PlanAttr plan = op.getPlanAttr();
  TileBuilder builder(host.getLoc(), op.getContext());
  auto kernel = builder.make<KernelOp>(
      "attention_kernel",
      ScheduleAttr::get(op.getContext(), plan.getStages(), plan.getPrefetch(), plan.getOverlap(),
                        plan.getHold(), plan.getTurns(), plan.getClaim()));
  symbols.insert(kernel, Block::iterator(host.getBlock()->getParentOp()));
  Block *body = builder.createBlock(&kernel.getRegion());
  Arguments inside = call;
  Values operands;
  for (auto [name, value] : inside.list()) {
    operands.push_back(*value);
    *value = builder.named(name, body->addArgument(value->getType(), builder.getLoc()));
  }
  AttentionKernel(op, inside, builder).build();

  host.make<LaunchOp>(kernel.getSymName(), items, operands);
}

} // namespace raddle

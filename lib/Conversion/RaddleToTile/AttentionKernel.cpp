// The attention kernel: an online softmax over streamed blocks of keys.
#include "Conversion/RaddleToTile/Kernels.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Routing/Router.h"

#include <limits>
#include <numbers>
#include <numeric>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using enum AttentionOp::Axis;
using Elements = TileBuilder::Elements;

/// From this magnitude on, rounding a row's shift could move an exponent by more than 1.
constexpr double kLargeShift = 0x1p24;

class AttentionKernel : AttentionArguments {
public:
  AttentionKernel(TileBuilder &builder, AttentionOp op, PlanAttr plan,
                  const AttentionArguments &arguments)
      : AttentionArguments(arguments), b(builder), masked(op.getMask() != nullptr),
        window(op.getWindowSize()), rows(plan.getRows()), keys(plan.getKeys()),
        qType(op.getQ().getType()), depth(paddedChannels(qType.getDimSize(kChannel))),
        width(paddedChannels(op.getV().getType().getDimSize(kChannel))),
        sharing(headsPerKVHead(op)), fold(parts ? sharing : 1),
        pageSize(table ? op.getK().getType().getDimSize(kRow) : 1) {}

  void build();

private:
  void locate(Value item);
  void locatePart(Value item);
  void findSlots();
  void findBand();
  std::pair<Value, Value> findKeys();
  /// The view and the indices at which this item's rows lie in `view`.
  std::pair<Value, Values> rowsIn(Value view, Values outer);
  Value queryOf(Value tileRow) { return b.div(tileRow, fold); }
  Value maskEdges(Value scores, Value key);
  Value rateFor(Value shift);
  Values attend(Value queries, Value key, Value acc, Value shift, Value total);
  void finish(Value acc, Value shift, Value partialTotal);

  TileBuilder &b;
  bool masked;
  std::optional<int64_t> window;
  int64_t rows, keys;
  RankedTensorType qType;
  int64_t depth, width, sharing;
  /// The query heads that take turns in a tile's rows.
  int64_t fold;
  int64_t pageSize;

  Value lq;
  /// The work item. Its first row may be negative.
  Value batch, head, kvHead, row, part;
  /// The sequence has the slots from `firstSlot` up to `length`.
  Value firstSlot, length;
  /// Query `i` sees slot `j` when `lower <= j - i <= upper`. Null is no limit.
  Value lower, upper;
  /// The indices in `k` and `v` before a key's.
  Values keyMatrix;
};

void AttentionKernel::locate(Value item) {
  int64_t heads = std::max<int64_t>(qType.getDimSize(kHead), 1);
  Value flatHead;
  if (!masked) {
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

void AttentionKernel::locatePart(Value item) {
  int64_t kvHeads = std::max<int64_t>(qType.getDimSize(kHead) / sharing, 1);
  // Items that run together read the same slots of each head, which are often adjacent.
  kvHead = b.named("kv_head", b.rem(item, kvHeads));
  head = b.named("head", b.mul(kvHead, sharing));
  item = b.div(item, kvHeads);
  row = b.named("row", b.mul(b.rem(item, blocks), rows));
  item = b.div(item, blocks);
  part = b.named("part", b.rem(item, parts));
  batch = b.named("batch", b.div(item, parts));
}

void AttentionKernel::findSlots() {
  auto read = [&](Value view) { return b.wide(b.make<ReadOp>(view, batch)); };
  length = capacity;
  firstSlot = b.i32(0);
  if (lengths) {
    Value given = read(lengths), valid = b.clamp(given, 0, b.wide(capacity));
    b.make<FaultOp>(Fault::Length, batch, b.ne(given, valid));
    length = b.named("length", b.cast(valid, b.getI32Type()));
  }
  if (starts) {
    Value given = read(starts);
    b.make<FaultOp>(Fault::Start, batch, b.lt(given, 0));
    firstSlot = b.named("first_slot", b.cast(b.clamp(given, 0, b.wide(length)), b.getI32Type()));
  }
}

void AttentionKernel::findBand() {
  if (!masked)
    return;
  Value lk = b.sub(length, firstSlot);
  Value origin = !start                           ? b.sub(lk, lq)
                 : isa<ViewType>(start.getType()) ? b.make<ReadOp>(start, batch).getValue()
                                                  : start;
  // Differences `j - i` lie between -lq and lk, so any start comes down to 32 bits.
  Value least = b.wide(b.sub(0, lq));
  origin = b.max(b.wide(origin), least);
  auto asSlots = [&](Value x) {
    return b.add(b.cast(b.clamp(x, least, b.wide(lk)), b.getI32Type()), firstSlot);
  };
  upper = b.named("upper", asSlots(origin));
  if (window && *window < WindowMaskOp::kUnlimited)
    lower = b.named("lower", asSlots(b.sub(origin, *window - 1)));
}

/// Narrows `k` and `v` to what may be read, and returns the item's first key and its steps.
std::pair<Value, Value> AttentionKernel::findKeys() {
  // Slots before the first that a row sees may hold anything.
  Value begin = firstSlot, end = length;
  if (lower)
    begin = b.named("begin", b.clamp(b.add(queryOf(b.max(row, 0)), lower), firstSlot, length));
  if (upper) {
    Value queries = b.min(b.ceilDiv(b.add(row, rows), fold), lq);
    end = b.named("end", b.clamp(b.add(queries, upper), begin, length));
  }
  keyMatrix = {batch, kvHead};
  if (lengths || starts) {
    k = b.named("live_k", b.rows(k, keyMatrix, begin, length, table));
    v = b.named("live_v", b.rows(v, keyMatrix, begin, length, table));
    keyMatrix.clear();
  }
  Value first = begin;
  // Blocks that start with a page are copied fastest.
  if (pageSize > 1)
    first = b.select(b.lt(begin, end), b.sub(begin, b.rem(begin, std::gcd(pageSize, keys))), end);
  Value steps = b.ceilDiv(b.sub(end, first), keys);
  if (parts) {
    Value each = b.ceilDiv(steps, parts), before = b.min(b.mul(part, each), steps);
    first = b.add(first, b.mul(before, keys));
    steps = b.min(each, b.sub(steps, before));
  }
  return {b.named("first_key", first), b.named("steps", steps)};
}

std::pair<Value, Values> AttentionKernel::rowsIn(Value view, Values outer) {
  outer.append({batch, head});
  if (fold > 1) {
    view = b.rows(view, outer, b.i32(0), b.mul(lq, fold), nullptr, fold);
    outer.clear();
  }
  outer.append({row, b.i32(0)});
  return {view, outer};
}

/// Sets unseen keys' scores to -inf, in the blocks that have any.
Value AttentionKernel::maskEdges(Value scores, Value key) {
  auto lastSeenBy = [&](Value r) {
    return upper ? b.min(b.add(queryOf(r), upper), b.sub(length, 1)) : b.sub(length, 1);
  };
  auto firstSeenBy = [&](Value r) {
    return !lower   ? firstSlot
           : starts ? b.max(b.add(queryOf(r), lower), firstSlot)
                    : b.add(queryOf(r), lower);
  };
  bool boundedBelow = lower || (starts && pageSize > 1);
  Value edge = b.bitOr(b.gt(b.add(key, keys - 1), lastSeenBy(row)), b.ne(prescale, 1.0));
  if (boundedBelow)
    edge = b.bitOr(edge, b.lt(key, firstSeenBy(b.add(row, rows - 1))));
  auto hideUnseen = [&]() -> Values {
    Values inputs = {scores, b.named("j", b.iota(1, keys, key))};
    if (upper)
      inputs.push_back(b.named("i", b.iota(rows, 1, row)));
    return {b.map(inputs, [&](Elements x) {
      Value seen = b.le(x[1], lastSeenBy(x.back()));
      if (boundedBelow)
        seen = b.bitAnd(seen, b.le(firstSeenBy(x.back()), x[1]));
      return b.select(seen, b.mul(x[0], prescale), -std::numeric_limits<double>::infinity());
    })};
  };
  return b.named("masked",
                 b.choose(b.named("edge", edge), hideUnseen, [&] { return Values{scores}; })[0]);
}

Value AttentionKernel::rateFor(Value shift) {
  return b.select(b.lt(b.make<math::AbsFOp>(shift), kLargeShift), rate, exactRate);
}

/// One step of the online softmax. Returns the next `acc`, `shift` and `total`.
Values AttentionKernel::attend(Value queries, Value key, Value acc, Value shift, Value total) {
  auto times = [&](Elements x) { return b.mul(x[0], x[1]); };
  Values at = keyMatrix;
  at.append({key, b.i32(0)});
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
  Value logarithm = b.named("log_sum", b.map({shift, total}, [&](Elements x) {
    Value trueShift = b.mul(x[0], b.div(rate, rateFor(x[0])));
    return b.mul(b.add(trueShift, b.make<math::Log2Op>(x[1]).getResult()), std::numbers::ln2);
  }));
  auto store = [&](Value tile, Value view, const Values &outer) {
    auto [matrix, at] = rowsIn(view, outer);
    b.make<StoreOp>(b.convert(tile, cast<ViewType>(view.getType()).getElementType()), matrix, at);
  };
  auto storeResults = [&] {
    store(mean, out, {});
    if (lse)
      store(logarithm, lse, {});
  };
  if (!parts)
    return storeResults();
  b.when(b.eq(parts, 1), storeResults, [&] {
    store(mean, partOut, {part});
    store(logarithm, partLse, {part});
  });
}

void AttentionKernel::build() {
  lq = b.named("lq", b.dim(q, kRow));
  b.forWork([&](Value item) {
    parts ? locatePart(item) : locate(item);
    auto [queryMatrix, at] = rowsIn(q, {});
    Value queries = b.named("queries", b.loadTile(queryMatrix, at, rows, depth));
    findSlots();
    findBand();
    auto [firstKey, steps] = findKeys();
    // A finite first shift gives rows that see nothing a weight of 0, where -inf would give NaN.
    Values state = {b.splat(rows, width, 0), b.splat(rows, 1, std::numeric_limits<float>::lowest()),
                    b.splat(rows, kPartialColumns, 0)};
    state = b.stream(steps, state, [&](Value step, ValueRange carried) {
      return attend(queries, b.named("key", b.add(firstKey, b.mul(step, keys))),
                    b.named("acc", carried[0]), b.named("shift", carried[1]),
                    b.named("total", carried[2]));
    });
    finish(b.named("final", state[0]), state[1], state[2]);
  });
}

} // namespace

ArgumentList AttentionArguments::list() {
  return {{"q", &q},
          {"k", &k},
          {"v", &v},
          {"out", &out},
          {"lse", &lse},
          {"q_start", &start},
          {"kv_lengths", &lengths},
          {"kv_starts", &starts},
          {"page_table", &table},
          {"prescale", &prescale},
          {"rate", &rate},
          {"exact_rate", &exactRate},
          {"capacity", &capacity},
          {"blocks", &blocks},
          {"group", &group},
          {"parts", &parts},
          {"part_out", &partOut},
          {"part_lse", &partLse}};
}

int64_t headsPerKVHead(AttentionOp op) {
  return headsPerKVHead(op.getQ().getType().getDimSize(kHead),
                        op.getK().getType().getDimSize(kHead));
}

void buildAttention(TileBuilder &b, AttentionOp op, PlanAttr plan,
                    const AttentionArguments &arguments) {
  AttentionKernel(b, op, plan, arguments).build();
}

} // namespace raddle

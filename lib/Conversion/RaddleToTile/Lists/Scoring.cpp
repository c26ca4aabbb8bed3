// The scores of top_keys. A tile's rows are keys and its columns are one query's heads, so that the
// sum over the heads stays within a row.
#include "Conversion/RaddleToTile/Attention/Slots.h"
#include "Conversion/RaddleToTile/Lists/TopKeys.h"
#include "Conversion/RaddleToTile/Order.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

class KeyScorer {
public:
  KeyScorer(TileBuilder &b, TopKeysOp op, const ScoringArguments &in, Value item)
      : b(b), in(in), plan(op.getPlanAttr()), heads(sizesOf(op.getQ())[kHead]),
        headDim(sizesOf(op.getQ())[kChannel]), queryStorage(storageOf(op.getQ())),
        keyStorage(storageOf(op.getK())), operand(plan.getWide() ? b.getF64Type() : in.q.element),
        real(sumTypeOf(operand)), row(b.named("row", b.div(item, in.parts))),
        part(b.named("part", b.rem(item, in.parts))), token(in.tokenOf(b, row)),
        sequence(b, op, in, token.rows),
        span(sequence.spanOf(b, token.query, {.rows = 1, .keys = plan.getKeys()}, 1)),
        k(b, in.k, slotsOf(op), "live_k") {}

  void score();

private:
  /// What a step needs of some heads. `scales` is null unless q's codes reach the dot without them,
  /// and `queries` unless one tile has all their channels.
  struct Heads {
    Value first, weights, scales, queries;
    /// Under `fp8`, the signs of the scales. The weights then include their magnitudes.
    Value signs = nullptr;
  };

  Storage storageOf(Value array) const {
    return plan.getWide() && !isPlain(array) ? Storage::Elements : storageOfHeads(array);
  }
  Slots slotsOf(TopKeysOp op) const;
  /// Makes a tile of a part as it is stored fit the dot.
  Value widened(const Part &part, Value tile) const;
  Value loadQueries(Value head, Value channel) const;
  Value loadKeys(Value key, Value channel) const;
  /// A tile with the scales of the keys from `key` on, if their codes reach the dot without them.
  Values readScales(Value key) const;
  Heads loadHeads(Value first) const;
  /// Adds these heads' terms to each key's score. `sums` may be null.
  Value addHeads(const Heads &some, Value key, Value keyScales, Value sums) const;
  /// The same for products of E4M3 codes, which are never infinite.
  Value addFinite(const Heads &some, Value products, Value keyScales, Value sums) const;
  void store(Value scores, Value key) const;

  TileBuilder &b;
  const ScoringArguments &in;
  RankingAttr plan;
  int64_t heads, headDim;
  Storage queryStorage, keyStorage;
  /// The type of the dots' operands, unless those are codes, and that of their sums.
  Type operand, real;
  Value row, part;
  Token token;
  Sequence sequence;
  Span span;
  SlotReader k;
};

Slots KeyScorer::slotsOf(TopKeysOp op) const {
  Slots slots = {in.kvOffsets ? b.i32(0) : token.rows.batch, b.i32(0), in.pageTable,
                 sizesOf(op.getK())[kRow]};
  // Elsewhere, a key that is not seen can spoil only its own score, which is never read.
  if (in.pageTable) {
    slots.begin = span.begin;
    slots.end = sequence.length;
  }
  return slots;
}

Value KeyScorer::widened(const Part &part, Value tile) const {
  if (!part.format)
    return b.convert(tile, operand);
  return plan.getFp8() ? tile : b.unpack(*part.format, tile, operand);
}

Value KeyScorer::loadQueries(Value head, Value channel) const {
  auto [batch, query] = in.placeOf(b, token);
  Values at = {batch, query, head, channel};
  if (queryStorage == Storage::Elements)
    return b.convert(in.q.loadValues(b, at, plan.getHeads(), plan.getDepth()), operand,
                     /*loose=*/true);
  return widened(in.q.parts[0], b.loadTile(in.q.first(), at, plan.getHeads(), plan.getDepth()));
}

Value KeyScorer::loadKeys(Value key, Value channel) const {
  if (keyStorage == Storage::Elements)
    return b.convert(k.loadElements(real, key, channel, plan.getKeys(), plan.getDepth()), operand,
                     /*loose=*/true);
  return widened(in.k.parts[0], k.loadPart(0, key, channel, plan.getKeys(), plan.getDepth()));
}

Values KeyScorer::readScales(Value key) const {
  if (keyStorage != Storage::Codes)
    return {};
  return {b.named("key_scales", b.map(b.iota(plan.getKeys(), 1, key), [&](Elements x) {
    return k.anyScaleAt(real, x[0], b.i32(0));
  }))};
}

KeyScorer::Heads KeyScorer::loadHeads(Value first) const {
  auto [batch, query] = in.placeOf(b, token);
  Value numbers = b.iota(1, plan.getHeads(), first);
  Heads some = {first, nullptr, nullptr, nullptr};
  if (plan.getDepth() >= headDim)
    some.queries = b.named("queries", loadQueries(first, b.i32(0)));
  some.weights = b.named("weights", b.map(numbers, [&](Elements x) {
    return b.cast(b.make<ReadOp>(in.weights, Values{batch, x[0], query, b.i32(0)}), real);
  }));
  if (queryStorage == Storage::Codes)
    some.scales = b.named("query_scales", b.map(numbers, [&](Elements x) {
      return b.cast(in.q.parts[0].scaleTimesFactorAt(b, {batch, query, x[0], b.i32(0)}), real);
    }));
  if (plan.getFp8()) {
    some.signs = b.named("signs", b.map(some.scales, [&](Elements x) {
      return b.select(b.lt(x[0], 0.0), b.f32(-1), 1.0);
    }));
    // Past the last head, a scale that all share must not meet a weight of 0.
    some.weights = b.named("weights", b.map({some.weights, some.scales, numbers}, [&](Elements x) {
      return b.select(b.lt(x[2], heads), b.mul(x[0], b.make<math::AbsFOp>(x[1]).getResult()), 0.0);
    }));
  }
  return some;
}

/// `max(x, 0)` is half of `x + |x|`, and a GPU takes a magnitude for free. So a term costs three
/// multiply-adds, if the magnitude of q's scale goes with its weight and only its sign stays.
Value KeyScorer::addFinite(const Heads &some, Value products, Value keyScales, Value sums) const {
  auto magnitude = [&](Value x) -> Value { return b.make<math::AbsFOp>(x); };
  Value halves = b.map(keyScales, [&](Elements x) { return b.mul(x[0], 0.5); });
  return b.reduce(Combiner::Sum,
                  b.named("terms", b.map({products, halves, some.signs, some.weights},
                                         [&](Elements x) -> Value {
                                           Value half = b.mul(x[0], x[1]);
                                           return b.make<arith::MulFOp>(
                                               b.fma(half, x[2], magnitude(half)), x[3],
                                               arith::FastMathFlags::contract);
                                         })),
                  1, sums);
}

Value KeyScorer::addHeads(const Heads &some, Value key, Value keyScales, Value sums) const {
  auto addChannels = [&](Value step, ValueRange carried) -> Values {
    Value channel = b.mul(step, plan.getDepth()), keys = loadKeys(key, channel);
    return {b.dotTransposed(keys, loadQueries(some.first, channel), carried[0])};
  };
  Value products =
      some.queries ? b.dotTransposed(b.named("keys", loadKeys(key, b.i32(0))), some.queries)
                   : b.stream(b.i32(llvm::divideCeil(headDim, plan.getDepth())),
                              b.splat(plan.getKeys(), plan.getHeads(), 0, real), addChannels)[0];
  if (plan.getFp8())
    return addFinite(some, b.named("products", products), keyScales, sums);
  Values inputs = {b.named("products", products), some.weights,
                   b.iota(1, plan.getHeads(), some.first)};
  llvm::copy_if(Values{some.scales, keyScales}, std::back_inserter(inputs), std::identity());
  Value terms = b.named("terms", b.map(inputs, [&](Elements x) {
    Value product = x[0];
    for (Value scale : x.drop_front(3))
      product = b.mul(product, scale);
    // Unlike the usual maximum, this one keeps NaN.
    Value term = b.mul(b.make<arith::MaximumFOp>(product, b.constant(real, 0)), x[1]);
    // The zeros that pad q would make NaN of an infinite key.
    return heads % plan.getHeads() == 0 ? term : b.select(b.lt(x[2], heads), term, 0.0);
  }));
  return b.reduce(Combiner::Sum, terms, 1, sums);
}

void KeyScorer::store(Value scores, Value key) const {
  const Formula &mask = sequence.mask;
  Value orders = b.map({scores, b.iota(plan.getKeys(), 1, key)}, [&](Elements x) {
    Value order = orderOf(b, b.cast(x[0], b.getF32Type()), kHiddenOrder + 1);
    if (!mask.rest)
      return order;
    Value seen = FormulaEmitter(b, mask, in.maskTables)
                     .at(mask.rest, sequence.variables(b, b.i32(0), token.query, x[1]));
    return b.select(seen, order, kHiddenOrder);
  });
  b.storeTile(b.named("orders", orders), in.orders, {row, b.sub(key, sequence.firstSlot)},
              /*column=*/true);
}

void KeyScorer::score() {
  Value each = b.ceilDiv(span.steps, in.parts), before = b.min(b.mul(part, each), span.steps);
  Value steps = b.named("steps", b.min(each, b.sub(span.steps, before)));
  Value firstKey = b.add(span.firstKey, b.mul(before, plan.getKeys()));
  std::optional<Heads> all;
  if (heads <= plan.getHeads())
    all = loadHeads(b.i32(0));
  // Each step reads the next one's scales, which take about a step to come.
  b.stream(steps, readScales(firstKey), [&](Value step, ValueRange carried) {
    Value key = b.named("key", b.add(firstKey, b.mul(step, plan.getKeys())));
    Value scales = carried.empty() ? nullptr : carried[0];
    Values next = readScales(b.add(key, plan.getKeys()));
    auto addNext = [&](Value turn, ValueRange sums) -> Values {
      return {addHeads(loadHeads(b.mul(turn, plan.getHeads())), key, scales, sums[0])};
    };
    store(all ? addHeads(*all, key, scales, nullptr)
              : b.stream(b.i32(llvm::divideCeil(heads, plan.getHeads())),
                         b.splat(plan.getKeys(), 1, 0, real), addNext)[0],
          key);
    return next;
  });
}

} // namespace

void buildScoring(TileBuilder &b, TopKeysOp op, const ScoringArguments &arguments) {
  b.forWork([&](Value item) { KeyScorer(b, op, arguments, item).score(); });
}

} // namespace raddle

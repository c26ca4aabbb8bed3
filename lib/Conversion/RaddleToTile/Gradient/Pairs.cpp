#include "Conversion/RaddleToTile/Gradient/Pairs.h"

#include "Conversion/RaddleToTile/Attention/BlockMap.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {

using Elements = TileBuilder::Elements;

Kernel::Kernel(TileBuilder &builder, AttentionGradOp op, const Arguments &in, Side side,
               SweepAttr sweep, const Rows &rows)
    : b(builder), op(op), in(in), sweep(sweep), cut(side, sweep), sequence(b, op, in, rows),
      changes(Formula::ofScore(op)), real(sumType(in.q)), element(getElementTypeOrSelf(op.getQ())),
      seed(in.dropout.seed ? in.dropout.readSeed(b) : nullptr) {}

/// The rows of a ragged array from `row` on, of which those from `begin` up to `end` exist.
static Strip raggedStrip(TileBuilder &b, Value array, Value head, Value row, Value begin, Value end,
                         int64_t height) {
  return {b.rows(array, {b.i32(0), head}, begin, end, nullptr), {row}, height};
}

static Strip queryStrip(TileBuilder &b, const Arguments &in, const Rows &rows, Value array,
                        Value head, Value query, int64_t height) {
  if (!in.qOffsets)
    return {array, {rows.batch, head, query}, height};
  return raggedStrip(b, array, head, b.add(rows.first, query), rows.first,
                     b.add(rows.first, rows.count), height);
}

Strip Strip::ofQueries(const Kernel &kernel, Value array, Value head, Value query) {
  return queryStrip(kernel.b, kernel.in, kernel.sequence.rows, array, head, query,
                    kernel.cut.queries());
}

Strip Strip::ofKeys(const Kernel &kernel, Value array, Value head, Value slot) {
  TileBuilder &b = kernel.b;
  const Arguments &in = kernel.in;
  const Sequence &sequence = kernel.sequence;
  Value batch = in.kvOffsets ? b.i32(0) : sequence.rows.batch;
  if (!in.kvOffsets && !in.lengths && !in.starts && !sequence.hidesBehind())
    return {array, {batch, head, slot}, kernel.cut.keys()};
  Value begin = sequence.keysOf(b, b.i32(0), sequence.rows.count).first;
  return {b.rows(array, {batch, head}, begin, sequence.length, nullptr), {slot}, kernel.cut.keys()};
}

Strip Strip::ofBlock(TileBuilder &b, const Arguments &in, const Cut &cut, Value array, Value head,
                     const Block &block) {
  if (!cut.byKeys())
    return queryStrip(b, in, block.rows, array, head, block.own, cut.own);
  if (!in.kvOffsets)
    return {array, {block.rows.batch, head, block.own}, cut.own};
  return raggedStrip(b, array, head, block.own, block.own, block.end, cut.own);
}

Values Strip::at(Value channel) const {
  Values indices = row;
  indices.push_back(channel);
  return indices;
}

int64_t Strip::channels() const { return cast<ViewType>(view.getType()).getShape().back(); }

Value Strip::load(TileBuilder &b, Value channel, int64_t columns) const {
  return b.loadTile(view, at(channel), height, columns);
}

Value multiplyInParts(const Kernel &kernel, const Strip &own, const Strip &met, Value start) {
  TileBuilder &b = kernel.b;
  int64_t depth = tileChannels(own.channels(), kernel.sweep.getDepth());
  auto addPart = [&](Value channel, Value sums) {
    Value first = own.load(b, channel, depth);
    return b.dotTransposed(first, met.load(b, channel, depth), sums);
  };
  if (depth >= own.channels())
    return addPart(b.i32(0), start);
  return b.stream(b.i32(llvm::divideCeilSigned(own.channels(), depth)),
                  start ? start : b.splat(own.height, met.height, 0, kernel.real),
                  [&](Value part, ValueRange sums) -> Values {
                    return {addPart(b.mul(part, depth), sums[0])};
                  })[0];
}

void Pairs::loadTerms() {
  // A ring's tile has at least this many rows.
  constexpr int64_t kRingRows = 8;
  const Arguments &in = kernel.in;
  int64_t height = termRowsOf(kernel.op);
  Value row = b.add(b.mul(firstQueryBlockOf(b, in, kernel.sequence.rows, height), height), query);
  if (kernel.cut.byKeys()) {
    terms = {b.named("terms", b.loadTile(in.terms, {head, b.i32(0), row}, kRingRows, kernel.cut.met,
                                         /*ahead=*/true))};
    return;
  }
  for (int64_t term = 0; term < cast<ViewType>(in.terms.getType()).getShape()[1]; ++term)
    terms.push_back(b.make<LoadOp>(b.tileType(kernel.cut.own, 1, kernel.real), in.terms,
                                   Values{head, b.i32(term), row}, /*column=*/true));
}

Value Pairs::termOf(RowTerm term) const {
  if (!kernel.cut.byKeys())
    return terms[term];
  return b.make<RowOp>(b.tileType(1, kernel.cut.met, kernel.real), terms[0], term);
}

Value Pairs::mapPairs(Values inputs, Body body) const {
  const Cut &cut = kernel.cut;
  auto numbers = [&](bool own, Value first) {
    return own ? b.iota(cut.own, 1, first) : b.iota(1, cut.met, first);
  };
  inputs.append(
      {b.named("i", numbers(!cut.byKeys(), query)), b.named("j", numbers(cut.byKeys(), slot))});
  return b.map(inputs, [&](Elements x) {
    return body(x, kernel.sequence.variables(b, head, x.take_back(2)[0], x.back()), x.back());
  });
}

Value Pairs::capped(Value products) const {
  if (!kernel.in.softcap)
    return products;
  return b.named("capped", b.map(products, [&](Elements x) -> Value {
    return b.make<math::TanhOp>(b.mul(x[0], kernel.in.factor));
  }));
}

/// What turns an element of `Pairs::capped` into a score.
static Value unitOf(const Arguments &in) { return in.softcap ? in.softcap : in.factor; }

Value Pairs::changed(Value target, Value element, Variables variables) const {
  variables[Formula::kScore] = b.mul(element, unitOf(kernel.in));
  return FormulaEmitter(b, kernel.changes, kernel.in.scoreTables).at(target, variables);
}

Value Pairs::scoresOf(Value products) const {
  Value scores = mapPairs({capped(products)}, [&](Elements x, const Variables &variables, Value) {
    return changed(kernel.changes.result, x[0], variables);
  });
  return hide({scores}, -std::numeric_limits<double>::infinity())[0];
}

Value Pairs::weightsOf(Value capped) const {
  if (!kernel.changes.result) {
    Value rate = b.mul(unitOf(kernel.in), std::numbers::log2e);
    if (kernel.cut.byKeys() && startsWithShift(kernel.op))
      return b.map(capped,
                   [&](Elements x) -> Value { return b.make<math::Exp2Op>(b.mul(x[0], rate)); });
    return b.map({capped, termOf(kShift)}, [&](Elements x) -> Value {
      return b.make<math::Exp2Op>(b.fma(x[0], rate, x[1]));
    });
  }
  return mapPairs({capped, termOf(kShift), termOf(kRest)},
                  [&](Elements x, const Variables &variables, Value) -> Value {
                    Value above = b.add(changed(kernel.changes.result, x[0], variables), x[1]);
                    // The rounding of a huge score may differ from that of its row's greatest.
                    above = b.make<arith::MinimumFOp>(above, b.constant(kernel.real, 0));
                    return b.make<math::Exp2Op>(
                        b.fma(above, b.constant(kernel.real, std::numbers::log2e), x[2]));
                  });
}

Values Pairs::hide(Values tiles, double fill) const {
  const Sequence &sequence = kernel.sequence;
  const Cut &cut = kernel.cut;
  auto cutIf = [&](Value condition, function_ref<Value(const Variables &, Value)> sees) {
    auto masked = [&] {
      Values own = tiles;
      own[0] = mapPairs({own[0]}, [&](Elements x, const Variables &variables, Value ownSlot) {
        return b.select(sees(variables, ownSlot), x[0], fill);
      });
      for (Value &tile : llvm::drop_begin(own))
        tile =
            b.map({tile, own[0]}, [&](Elements x) { return b.select(b.eq(x[1], 0.0), 0.0, x[0]); });
      return own;
    };
    tiles = b.choose(condition, masked, [&] { return tiles; });
  };
  // Past the last query, the shift makes every weight 0, unless a score there is NaN.
  bool boundedBelow = sequence.hidesBehind() || kernel.in.starts,
       endsQueries = static_cast<bool>(kernel.changes.result);
  Value lastQuery = b.add(query, cut.queries() - 1);
  Value edge = b.gt(b.add(slot, cut.keys() - 1), sequence.lastSeenBy(b, query));
  if (boundedBelow)
    edge = b.bitOr(edge, b.lt(slot, sequence.firstSeenBy(b, lastQuery)));
  if (endsQueries)
    edge = b.bitOr(edge, b.le(sequence.rows.count, lastQuery));
  cutIf(b.named("edge", edge), [&](const Variables &variables, Value ownSlot) {
    Value own = variables[Formula::kQuery], seen = b.le(ownSlot, sequence.lastSeenBy(b, own));
    if (boundedBelow)
      seen = b.bitAnd(seen, b.le(sequence.firstSeenBy(b, own), ownSlot));
    return endsQueries ? b.bitAnd(seen, b.lt(own, sequence.rows.count)) : seen;
  });
  const Formula &mask = sequence.mask;
  for (std::pair half :
       {std::pair(mask.pairwise, kCutPairwise), std::pair(mask.blockwise, kCutBlockwise)})
    if (half.first)
      cutIf(b.named("cut", b.ne(b.bitAnd(entry ? entry : b.i32(-1), half.second), 0)),
            [&](const Variables &variables, Value) {
              return FormulaEmitter(b, mask, kernel.in.maskTables).at(half.first, variables);
            });
  return tiles;
}

Weights Pairs::weigh(Value products, bool wantsKept, bool bySlope) const {
  const Arguments &in = kernel.in;
  Value own = capped(products), weights = b.named("weights", weightsOf(own));
  auto rounded = [&](Value tile) { return b.convert(tile, kernel.element, /*loose=*/true); };
  wantsKept |= static_cast<bool>(kernel.seed);
  Weights all;
  if (bySlope && (in.softcap || kernel.changes.slope)) {
    Value sloped = mapPairs({weights, own}, [&](Elements x, const Variables &variables, Value) {
      Value product = x[0];
      if (in.softcap)
        product =
            b.mul(product, b.fma(b.make<arith::NegFOp>(x[1]), x[1], b.constant(kernel.real, 1)));
      if (!kernel.changes.slope)
        return product;
      return b.select(b.eq(x[0], 0.0), 0.0,
                      b.mul(product, changed(kernel.changes.slope, x[1], variables)));
    });
    // The weights are rounded first, since registers cannot hold both tiles whole.
    Values seen = hide(wantsKept ? Values{rounded(weights), sloped} : Values{sloped}, 0);
    all = {wantsKept ? seen.front() : nullptr, seen.back()};
  } else {
    all.sloped = hide({weights}, 0)[0];
    all.kept = wantsKept ? rounded(all.sloped) : nullptr;
  }
  if (kernel.seed)
    all.kept = mapPairs({all.kept}, [&](Elements x, const Variables &variables, Value) {
      return b.select(in.dropout.keeps(b, kernel.seed, variables), x[0], 0.0);
    });
  return all;
}

Value Pairs::startAt(RowTerm term) const {
  return b.map({b.iota(kernel.cut.own, 1, slot), termOf(term)}, [](Elements x) { return x[1]; });
}

Value Pairs::differentiate(const Weights &weights, Value products) const {
  Values inputs = {weights.sloped, products};
  if (!hasDelta())
    inputs.push_back(termOf(kDelta));
  // A weight that is kept is 0 only if it is too small to matter.
  if (kernel.seed)
    inputs.push_back(weights.kept);
  return b.named("d_scores", b.map(inputs, [&](Elements x) {
    Value own = x[1];
    if (kernel.seed)
      own = b.select(b.eq(x.back(), 0.0), 0.0, b.mul(own, kernel.in.dropout.boost));
    return b.mul(x[0], hasDelta() ? own : b.add(own, x[2]));
  }));
}

} // namespace raddle::gradient

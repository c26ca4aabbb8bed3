#include "Conversion/RaddleToTile/Attention/BlockScans.h"

#include <limits>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// A bias above `kLeastOrdinary` outweighs one of `kMostFaint`, unless the scores differ by as
/// much.
constexpr float kMostFaint = -1e38F, kLeastOrdinary = -1e30F;

Value scanPairs(TileBuilder &b, const PairBlock &block, const Formula &formula, Value target,
                function_ref<Value(Variables)> bitsOf) {
  // A scan waits for memory, so a short formula is repeated to have many reads in flight.
  constexpr size_t kShortOps = 12;
  bool isShort = formula.opsFor(target).size() <= kShortOps, byQuery = formula.followsQuery(target);
  int64_t across = isShort ? 4 : 1, down = isShort && byQuery ? 8 : 1;
  const Span &span = block.span;
  Value queries = b.sub(span.endQuery, span.firstQuery);
  Value rounds = byQuery ? b.ceilDiv(b.max(queries, 0), down) : b.min(queries, 1);
  Value lanes = b.ceilDiv(b.max(b.sub(block.end, block.begin), 0), across);
  Values flags = b.scan(lanes, [&](Value lane) -> Values {
    Value all = b.stream(rounds, b.i32(0), [&](Value round, ValueRange soFar) -> Values {
      Value bits = soFar[0], first = b.add(span.firstQuery, b.mul(round, down));
      for (int64_t i = 0; i < down * across; ++i) {
        // Past the block's edge, its last query or key is tried again.
        Value query = b.min(b.add(first, i / across), b.sub(span.endQuery, 1));
        Value slot =
            b.min(b.add(b.add(block.begin, lane), b.mul(lanes, i % across)), b.sub(block.end, 1));
        bits = b.bitOr(bits, bitsOf(block.sequence.variables(b, block.head, query, slot)));
      }
      return {bits};
    })[0];
    return {b.soFar(Combiner::Max, b.bitAnd(all, 1)), b.soFar(Combiner::Max, b.bitAnd(all, 2))};
  });
  return b.bitOr(flags[0], flags[1]);
}

BiasScan::BiasScan(TileBuilder &builder, AttentionOp op, ValueRange tables)
    : b(builder), formula(Formula::ofBias(op)), tables(tables) {}

Value BiasScan::biasAt(Variables variables) const {
  return FormulaEmitter(b, formula, tables).at(formula.result, variables);
}

Value BiasScan::classify(const PairBlock &block) const {
  auto bitsOf = [&](Variables variables) {
    Value bias = biasAt(variables);
    Value faint = b.select(b.gt(bias, -std::numeric_limits<double>::infinity()), b.i32(kFaint), 0);
    // NaN counts as ordinary, so that it reaches the result.
    return b.select(b.le(bias, kMostFaint), faint, kOrdinary);
  };
  // One element settles it for a bias that is no mask, which is then not read twice.
  Value corner =
      bitsOf(block.sequence.variables(b, block.head, b.sub(block.span.endQuery, 1), block.begin));
  Value bits = b.choose(
      b.eq(corner, kOrdinary), [&] { return Values{corner}; },
      [&] { return Values{scanPairs(b, block, formula, formula.result, bitsOf)}; })[0];
  return b.select(b.ne(b.bitAnd(bits, kOrdinary), 0), kOrdinary, bits);
}

Value BiasScan::outweighsFaintKeys(const Sequence &sequence, const Span &span, Value head) const {
  Value doubts = b.scan(b.sub(span.endQuery, span.firstQuery), [&](Value i) -> Values {
    Value query = b.add(span.firstQuery, i);
    Value first = sequence.firstSeenBy(b, query), last = sequence.lastSeenBy(b, query);
    Value sure = b.gt(first, last);
    // The row's two ends, and its diagonal when that is counted from either corner.
    for (Value slot : {first, last, b.add(query, sequence.firstSlot),
                       b.add(query, b.sub(sequence.length, sequence.rows.count))}) {
      Value bias = biasAt(sequence.variables(b, head, query, b.clamp(slot, first, last)));
      sure = b.bitOr(sure, b.gt(bias, kLeastOrdinary));
    }
    return {b.soFar(Combiner::Max, b.select(sure, b.i32(0), 1))};
  })[0];
  return b.eq(doubts, 0);
}

} // namespace raddle

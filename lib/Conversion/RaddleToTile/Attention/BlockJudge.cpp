#include "Conversion/RaddleToTile/Attention/BlockJudge.h"

#include "Conversion/RaddleToTile/Attention/BlockScans.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

Bounds BlockJudge::measure(Value value, Value queryHead, Value begin, Value end) {
  const Formula &mask = sequence.mask;
  bool byQuery = mask.followsQuery(value);
  if (!value.getType().isInteger() || byQuery == mask.followsKey(value))
    return {};
  // A prefix starts from 0, so both ends are measured from a limit, past which nothing is known.
  constexpr int64_t kLimit = int64_t{1} << 61;
  Values reaches = b.scan(
      byQuery ? b.sub(span.endQuery, span.firstQuery) : b.sub(end, begin), [&](Value i) -> Values {
        Variables variables =
            sequence.variables(b, queryHead, b.add(span.firstQuery, i), b.add(begin, i));
        Value x = b.clamp(b.wide(emitter.at(value, variables)), -kLimit, kLimit);
        return llvm::map_to_vector(Values{b.sub(kLimit, x), b.add(x, kLimit)},
                                   [&](Value reach) { return b.soFar(Combiner::Max, reach); });
      });
  auto [least, most] = mask.rangeOf(value);
  Value low = b.select(b.eq(reaches[0], 2 * kLimit), least, b.sub(kLimit, reaches[0]));
  Value high = b.select(b.eq(reaches[1], 2 * kLimit), most, b.sub(reaches[1], kLimit));
  return {b.cast(low, value.getType()), b.cast(high, value.getType())};
}

Value BlockJudge::codeByPairs(Value queryHead, Value begin, Value end) {
  Value predicate = sequence.mask.pairwise;
  return scanPairs(b, {sequence, span, queryHead, begin, end}, sequence.mask, predicate,
                   [&](Variables variables) {
                     return b.select(emitter.at(predicate, variables), b.i32(kSees), kHides);
                   });
}

Bounds BlockJudge::boundsOf(Value predicate, Value queryHead, Value begin, Value end,
                            function_ref<Bounds(Value)> measure) {
  if (!predicate)
    return {b.constant(b.getI1Type(), 1), b.constant(b.getI1Type(), 1)};
  return emitter.over(predicate, sequence.variables(b, queryHead, span.firstQuery, begin),
                      sequence.variables(b, queryHead, b.sub(span.endQuery, 1), b.sub(end, 1)),
                      measure);
}

Value BlockJudge::codeFrom(Bounds seen) {
  return b.named(
      "code", b.bitOr(b.select(seen.high, b.i32(kSees), 0), b.select(seen.low, b.i32(0), kHides)));
}

Value BlockJudge::codeByValues(Value queryHead, Value begin, Value end) {
  bool needsPairs = false;
  Value code = codeFrom(boundsOf(sequence.mask.pairwise, queryHead, begin, end, [&](Value value) {
    Bounds measured = measure(value, queryHead, begin, end);
    needsPairs |= !measured.low;
    return measured;
  }));
  if (!needsPairs)
    return code;
  return b.choose(
      b.eq(code, kSees | kHides), [&] { return Values{codeByPairs(queryHead, begin, end)}; },
      [&] { return Values{code}; })[0];
}

Value BlockJudge::codeOf(Value firstHead, int64_t heads, Value begin, Value end, bool slowly) {
  return b.stream(b.i32(heads), b.i32(0), [&](Value each, ValueRange soFar) -> Values {
    Value queryHead = b.add(firstHead, each);
    Bounds listed = boundsOf(sequence.mask.blockwise, queryHead, begin, end);
    Value code = b.select(
        listed.high, codeFrom(boundsOf(sequence.mask.pairwise, queryHead, begin, end)), kHides);
    if (slowly)
      code = b.choose(
          b.eq(code, kSees | kHides), [&] { return Values{codeByValues(queryHead, begin, end)}; },
          [&] { return Values{code}; })[0];
    return {b.bitOr(soFar[0], b.bitOr(code, b.select(listed.low, b.i32(0), kHidesBlocks)))};
  })[0];
}

} // namespace raddle

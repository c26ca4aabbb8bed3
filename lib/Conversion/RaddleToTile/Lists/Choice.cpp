// The choice of top_keys. Three passes over a row's scores each count one digit of them, from the
// highest down, and so find the worst score that is kept. A fourth then writes the keys in their
// order. Only counts pass between steps, so no bin can overflow and timing changes nothing.
//
// A long row is sifted first. A sample of it gives a score that about one and a half times the
// wanted keys should reach, and one pass lists those that do. The four passes then read only these
// candidates. If the sample misled, and they are too few or too many, the passes read the whole
// row.
#include "Conversion/RaddleToTile/Lists/TopKeys.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

/// A step takes this many keys, so that their reads are in flight together.
constexpr int64_t kKeysInStep = 8;
constexpr int64_t kDigitBits = 11, kCountBits = 14, kBins = 1 << kDigitBits;
/// A step takes this many bins, so that a GPU goes through all in one round.
constexpr int64_t kBinsInStep = 4;
constexpr int64_t kSample = 4096, kCandidates = 8192;

/// Some of a row's keys: those that are `stride` apart, or if that is 0 the candidates.
struct Keys {
  Value count, stride;
};

/// The keys to keep: those above `order`, and the first `ties` that equal it.
struct Cut {
  Value order, ties;
};

class Chooser {
public:
  Chooser(TileBuilder &b, TopKeysOp op, const RankingArguments &in, Value row)
      : b(b), in(in), row(row), wanted(op.getType().getShape().back()), token(in.tokenOf(b, row)),
        counts(b.local("counts", kBins)), candidates(b.local("candidates", kCandidates)) {
    Sequence sequence(b, op, in, token.rows);
    auto [begin, end] = sequence.keysOf(b, token.query, b.add(token.query, 1));
    first = b.named("first", b.sub(begin, sequence.firstSlot));
    length = b.named("length", b.sub(end, begin));
  }

  /// Keys among which the best are sure to be.
  Keys sift() const;
  Cut findCut(const Keys &keys, Value best) const;
  void write(const Keys &keys, const Cut &cut, Value lists) const;

private:
  /// The position of one of `keys`, counted from `first`.
  Value keyAt(const Keys &keys, Value index) const {
    return b.select(b.eq(keys.stride, 0), b.make<ReadOp>(candidates, index).getValue(),
                    b.mul(index, keys.stride));
  }
  Value orderAt(const Keys &keys, Value index) const {
    Value exists = b.lt(index, keys.count);
    Value order = b.make<ReadOp>(
        in.orders, Values{row, b.select(exists, b.add(first, keyAt(keys, index)), -1)});
    return b.select(exists, order, kHiddenOrder);
  }
  /// Lists as candidates the keys whose order is `least` or more, and counts them.
  Value listFrom(Value least) const;

  TileBuilder &b;
  const RankingArguments &in;
  Value row;
  int64_t wanted;
  Token token;
  Value counts, candidates;
  /// The keys within the row's band.
  Value first, length;
};

Cut Chooser::findCut(const Keys &keys, Value best) const {
  Value steps = b.ceilDiv(keys.count, kKeysInStep), digits = b.i32(0), missing = best;
  for (int64_t left = 32; left != 0;) {
    int64_t bits = std::min(left, kDigitBits), bins = 1 << bits;
    bool isFirst = left == 32;
    left -= bits;
    b.forSteps(b.i32(bins), [&](Value bin) { b.make<WriteOp>(b.i32(0), counts, bin); });
    b.forSteps(steps, [&](Value step) {
      Values orders = llvm::map_to_vector(llvm::seq(kKeysInStep), [&](int64_t i) {
        return orderAt(keys, b.add(step, b.mul(steps, i)));
      });
      for (Value order : orders) {
        Value high = b.shiftRight(b.bitXor(order, INT32_MIN), left),
              counted = b.ne(order, kHiddenOrder);
        if (!isFirst)
          counted = b.bitAnd(counted, b.eq(b.shiftRight(high, bits), digits));
        b.make<UpdateOp>(Update::Add, b.i32(1), counts,
                         b.select(counted, b.bitAnd(high, bins - 1), -1));
      }
    });
    // The lowest bin from which a key is still kept, and how many keys lie above it.
    Value found = b.scan(b.i32(bins / kBinsInStep), [&](Value step) -> Values {
      Value top = b.mul(step, kBinsInStep), lowest = b.i32(0);
      Values soFar = {b.i32(0)};
      for (int64_t i = 0; i < kBinsInStep; ++i)
        soFar.push_back(
            b.add(soFar.back(), b.make<ReadOp>(counts, b.sub(bins - 1 - i, top)).getValue()));
      Value before = b.prefix(Combiner::Sum, soFar.back());
      for (int64_t i = 0; i < kBinsInStep; ++i) {
        Value above = b.add(before, soFar[i]);
        lowest = b.select(b.bitAnd(b.gt(soFar[i + 1], soFar[i]), b.lt(above, missing)),
                          b.bitOr(b.shiftLeft(b.add(top, i), kCountBits), above), lowest);
      }
      return {b.soFar(Combiner::Max, lowest)};
    })[0];
    digits = b.named("digits", b.bitOr(b.shiftLeft(digits, bits),
                                       b.sub(bins - 1, b.shiftRight(found, kCountBits))));
    missing = b.named("missing", b.sub(missing, b.bitAnd(found, (1 << kCountBits) - 1)));
  }
  return {b.bitXor(digits, INT32_MIN), missing};
}

/// Adjacent steps read adjacent keys, and mark those that pass with a bit. The bits then give the
/// keys in their order.
Value Chooser::listFrom(Value least) const {
  constexpr int64_t kBits = 32, kSpan = kBins * kBits, kReads = 2 * kKeysInStep;
  return b.stream(b.ceilDiv(length, kSpan), b.i32(0), [&](Value turn, ValueRange done) -> Values {
    Value begin = b.mul(turn, kSpan), count = b.min(b.sub(length, begin), kSpan);
    Value steps = b.ceilDiv(count, kReads), start = b.add(first, begin);
    b.forSteps(b.i32(kBins), [&](Value word) { b.make<WriteOp>(b.i32(0), counts, word); });
    b.forSteps(steps, [&](Value step) {
      Values keys, orders;
      for (int64_t i = 0; i < kReads; ++i) {
        keys.push_back(b.min(b.add(step, b.mul(steps, i)), b.sub(count, 1)));
        orders.push_back(b.make<ReadOp>(in.orders, Values{row, b.add(start, keys.back())}));
      }
      for (auto [key, order] : llvm::zip(keys, orders))
        b.make<UpdateOp>(Update::Or, b.shiftLeft(b.i32(1), b.rem(key, kBits)), counts,
                         b.select(b.le(least, order), b.div(key, kBits), -1));
    });
    Value found = b.scan(b.ceilDiv(count, kBits), [&](Value word) -> Values {
      Value bits = b.make<ReadOp>(counts, word), own = b.make<math::CtPopOp>(bits);
      Value before = b.prefix(Combiner::Sum, own);
      b.stream(own, bits, [&](Value n, ValueRange left) -> Values {
        Value rest = b.bitAnd(left[0], b.sub(left[0], 1));
        Value bit = b.make<math::CtPopOp>(b.sub(b.bitXor(left[0], rest), 1));
        b.make<WriteOp>(b.add(b.add(begin, b.mul(word, kBits)), bit), candidates,
                        b.add(b.add(done[0], before), n));
        return {rest};
      });
      return {b.add(before, own)};
    })[0];
    return {b.add(done[0], found)};
  })[0];
}

Keys Chooser::sift() const {
  // Past a stride of 2, the sample saves more than it costs. Its margin makes a miss rare.
  constexpr int64_t kLeastStride = 3, kMargin = 16;
  if (2 * wanted > kCandidates)
    return {length, b.i32(1)};
  Value stride = b.ceilDiv(length, kSample);
  auto sample = [&]() -> Values {
    Value best = b.add(b.div(wanted + wanted / 2, stride), kMargin);
    return {listFrom(findCut({b.ceilDiv(length, stride), stride}, best).order)};
  };
  Value found = b.choose(b.lt(stride, kLeastStride), [&] { return Values{b.i32(0)}; }, sample)[0];
  Value fits = b.bitAnd(b.le(b.i32(wanted), found), b.le(found, kCandidates));
  return {b.named("count", b.select(fits, found, length)), b.select(fits, b.i32(0), 1)};
}

void Chooser::write(const Keys &keys, const Cut &cut, Value lists) const {
  auto [batch, query] = in.placeOf(b, token);
  auto writeAt = [&](Value place, Value key) {
    b.make<WriteOp>(key, lists, Values{batch, b.i32(0), query, place});
  };
  // One i64 counts the keys above the cut in its low half, and those on it in its high half.
  auto keptOf = [&](Value both) {
    return b.add(b.narrow(both), b.min(b.narrow(b.shiftRight(both, 32)), cut.ties));
  };
  Value total = b.scan(b.ceilDiv(keys.count, kKeysInStep), [&](Value step) -> Values {
    Value index = b.mul(step, kKeysInStep);
    Values soFar = {b.i64(0)};
    for (int64_t i = 0; i < kKeysInStep; ++i) {
      Value order = orderAt(keys, b.add(index, i));
      Value tie = b.select(b.eq(order, cut.order), b.i64(int64_t{1} << 32), 0);
      soFar.push_back(b.add(soFar.back(), b.select(b.gt(order, cut.order), 1, tie)));
    }
    Value before = b.prefix(Combiner::Sum, soFar.back());
    for (int64_t i = 0; i < kKeysInStep; ++i) {
      Value place = keptOf(b.add(before, soFar[i]));
      writeAt(b.select(b.lt(place, keptOf(b.add(before, soFar[i + 1]))), place, -1),
              b.add(first, keyAt(keys, b.add(index, i))));
    }
    return {b.add(before, soFar.back())};
  })[0];
  Value kept = b.named("kept", keptOf(total));
  b.forSteps(b.sub(wanted, kept), [&](Value step) { writeAt(b.add(kept, step), b.i32(-1)); });
}

} // namespace

void buildChoice(TileBuilder &b, TopKeysOp op, const RankingArguments &arguments, Value lists) {
  b.forWork([&](Value row) {
    Chooser chooser(b, op, arguments, row);
    Keys keys = chooser.sift();
    chooser.write(keys, chooser.findCut(keys, b.i32(op.getType().getShape().back())), lists);
  });
}

} // namespace raddle

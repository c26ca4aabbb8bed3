// The choice of top_keys. Three passes over a row's scores each count one digit of them, from the
// highest down, and so find the worst score that is kept. A fourth then writes the keys in their
// order. Only counts pass between steps, so no bin can overflow and timing changes nothing.
#include "Conversion/RaddleToTile/Lists/TopKeys.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

/// A step takes this many keys, so that their reads are in flight together.
constexpr int64_t kKeysInStep = 8;
constexpr int64_t kDigitBits = 11, kCountBits = 14;

/// The keys to keep: those above `order`, and the first `ties` that equal it.
struct Cut {
  Value order, ties;
};

class Chooser {
public:
  Chooser(TileBuilder &b, TopKeysOp op, const RankingArguments &in, Value row)
      : b(b), in(in), row(row), wanted(op.getType().getShape().back()), token(in.tokenOf(b, row)) {
    Sequence sequence(b, op, in, token.rows);
    auto [begin, end] = sequence.keysOf(b, token.query, b.add(token.query, 1));
    first = b.named("first", b.sub(begin, sequence.firstSlot));
    count = b.named("count", b.sub(end, begin));
    steps = b.named("steps", b.ceilDiv(count, kKeysInStep));
  }

  Cut findCut() const;
  void write(const Cut &cut, Value lists) const;

private:
  /// Of the row's key number `index`, which counts from `first`.
  Value orderAt(Value index) const {
    Value order = b.make<ReadOp>(
        in.orders, Values{row, b.select(b.lt(index, count), b.add(first, index), -1)});
    return b.select(b.lt(index, count), order, kHiddenOrder);
  }

  TileBuilder &b;
  const RankingArguments &in;
  Value row;
  int64_t wanted;
  Token token;
  /// The keys within the row's band.
  Value first, count, steps;
};

Cut Chooser::findCut() const {
  Value counts = b.local("counts", 1 << kDigitBits), digits = b.i32(0), missing = b.i32(wanted);
  for (int64_t left = 32; left != 0;) {
    int64_t bits = std::min(left, kDigitBits), bins = 1 << bits;
    bool isFirst = left == 32;
    left -= bits;
    b.forSteps(b.i32(bins), [&](Value bin) { b.make<WriteOp>(b.i32(0), counts, bin); });
    b.forSteps(steps, [&](Value step) {
      Values orders = llvm::map_to_vector(
          llvm::seq(kKeysInStep), [&](int64_t i) { return orderAt(b.add(step, b.mul(steps, i))); });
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
    Value found = b.scan(b.i32(bins), [&](Value step) -> Values {
      Value own = b.make<ReadOp>(counts, b.sub(bins - 1, step)),
            above = b.prefix(Combiner::Sum, own);
      Value gives = b.bitAnd(b.gt(own, 0), b.lt(above, missing));
      return {b.soFar(Combiner::Max,
                      b.select(gives, b.bitOr(b.shiftLeft(step, kCountBits), above), 0))};
    })[0];
    digits = b.named("digits", b.bitOr(b.shiftLeft(digits, bits),
                                       b.sub(bins - 1, b.shiftRight(found, kCountBits))));
    missing = b.named("missing", b.sub(missing, b.bitAnd(found, (1 << kCountBits) - 1)));
  }
  return {b.bitXor(digits, INT32_MIN), missing};
}

void Chooser::write(const Cut &cut, Value lists) const {
  auto [batch, query] = in.placeOf(b, token);
  auto writeAt = [&](Value place, Value key) {
    b.make<WriteOp>(key, lists, Values{batch, b.i32(0), query, place});
  };
  // One i64 counts the keys above the cut in its low half, and those on it in its high half.
  auto keptOf = [&](Value both) {
    return b.add(b.narrow(both), b.min(b.narrow(b.shiftRight(both, 32)), cut.ties));
  };
  Value total = b.scan(steps, [&](Value step) -> Values {
    Value index = b.mul(step, kKeysInStep);
    Values soFar = {b.i64(0)};
    for (int64_t i = 0; i < kKeysInStep; ++i) {
      Value order = orderAt(b.add(index, i));
      Value tie = b.select(b.eq(order, cut.order), b.i64(int64_t{1} << 32), 0);
      soFar.push_back(b.add(soFar.back(), b.select(b.gt(order, cut.order), 1, tie)));
    }
    Value before = b.prefix(Combiner::Sum, soFar.back());
    for (int64_t i = 0; i < kKeysInStep; ++i) {
      Value place = keptOf(b.add(before, soFar[i]));
      writeAt(b.select(b.lt(place, keptOf(b.add(before, soFar[i + 1]))), place, -1),
              b.add(b.add(first, index), i));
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
    chooser.write(chooser.findCut(), lists);
  });
}

} // namespace raddle

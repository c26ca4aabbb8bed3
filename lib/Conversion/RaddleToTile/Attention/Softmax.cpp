#include "Conversion/RaddleToTile/Attention/Softmax.h"

#include "Conversion/RaddleToTile/Attention/CodePairs.h"
#include "Conversion/Support/Codes.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <cmath>
#include <numbers>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

static Value rateFor(const Kernel &kernel, Value shift) {
  TileBuilder &b = kernel.b;
  // From this magnitude on, rounding a row's shift could move an exponent by more than 1.
  double large = kernel.real.isF64() ? 0x1p53 : 0x1p24;
  return b.select(b.lt(b.make<math::AbsFOp>(shift), large), kernel.scaling.rate,
                  kernel.scaling.exactRate);
}

/// A shift as it would be with the true rate.
static Value trueShiftOf(const Kernel &kernel, Value shift) {
  return kernel.b.mul(shift, kernel.b.div(kernel.scaling.rate, rateFor(kernel, shift)));
}

/// Beside codes, weights are rounded to f16 or FP8. The largest is then 2 to this power and not 1,
/// so that fewer of the small ones vanish.
constexpr double kHeadroom = 8;

/// A wrong guess is costly, so it trades some headroom for slack. A million vanished weights are
/// still less than bf16 rounds off.
static double headroomOf(const Kernel &kernel, const Cache &cache) {
  bool lifts = kernel.problem.valueStorage == Storage::Codes && !cache.scalesWeights();
  return !lifts ? 0 : kernel.guess ? 4 : kHeadroom;
}

/// A lazy shift stays until a score passes it by this much, which leaves a weight within f16 even
/// with the headroom. Wider types let a guess go on longer, and leave the values a range of 2^70.
static double slackOf(const Kernel &kernel, const Cache &cache) {
  return !kernel.guess ? 6 : cache.valueType().isF16() ? 15 - headroomOf(kernel, cache) : 32;
}

/// How far a shift, or a peak's logarithm, may fall below its record. The sums grow by as much.
constexpr double kFall = 40;

static Value unitOf(TileBuilder &b, Value peak) {
  return roundUpToPowerOfTwo(b, b.max(b.mul(peak, std::exp2(-kHeadroom)), 1e-30));
}

Softmax Softmax::start(const Kernel &kernel, const Cache &cache) {
  TileBuilder &b = kernel.b;
  // A finite first shift gives rows that see nothing a weight of 0, where -inf would give NaN.
  Softmax empty = {b.splat(kernel.rows, kernel.width, 0, kernel.real),
                   b.splat(kernel.rows, 1, lowestOf(kernel.real), kernel.real),
                   b.splat(kernel.rows, kPartialColumns, 0, kernel.real),
                   cache.scalesWeights() ? b.splat(kernel.rows, 1, 0, kernel.real) : nullptr,
                   nullptr};
  if (kernel.pairsCodes())
    empty.record = empty.peak ? empty.peak : empty.shift;
  return empty;
}

Values Softmax::tiles() const {
  Values all = {sums, shift, total, peak, record};
  llvm::erase(all, Value());
  return all;
}

static Value magnitudeOf(TileBuilder &b, Value x) { return b.make<math::AbsFOp>(x); }

/// The rounding of a larger shift could lift a weight past the largest code.
static Value isModest(TileBuilder &b, Value shift) { return b.lt(magnitudeOf(b, shift), 0x1p20); }

Value Softmax::nextShift(const Kernel &kernel, const Cache &cache, Value top) {
  TileBuilder &b = kernel.b;
  auto lowered = [&](Value own, double by) {
    return b.select(isModest(b, own), b.sub(own, by), own);
  };
  auto shiftOf = [&](Value score) {
    Value own = b.mul(score, rateFor(kernel, b.mul(score, kernel.scaling.rate)));
    double headroom = headroomOf(kernel, cache);
    return headroom != 0 ? lowered(own, headroom) : own;
  };
  Value least = b.named("shift", shift);
  if (record && !peak) {
    record = b.map({record, top}, [&](Elements x) { return b.max(x[0], shiftOf(x[1])); });
    least = b.map(record, [&](Elements x) { return lowered(x[0], kFall); });
  }
  return b.named("new_shift", b.map({least, top}, [&](Elements x) {
    Value own = shiftOf(x[1]);
    // Invariant bits must also be those of a plan that is not lazy.
    if (!kernel.lazy || kernel.problem.invariant)
      return b.max(x[0], own);
    Value slack = b.select(isModest(b, own), b.constant(kernel.real, slackOf(kernel, cache)), 0.0);
    return b.select(b.gt(own, b.add(x[0], slack)), own, x[0]);
  }));
}

Weights Softmax::followPeak(TileBuilder &b, const Weights &scaled) {
  Value magnitudes = b.map(scaled.ofKeys, [&](Elements x) { return magnitudeOf(b, x[0]); });
  Value earlier = b.times(record ? record : peak, scaled.decay);
  Value newPeak = b.reduce(Combiner::Max, magnitudes, 1, record ? nullptr : earlier);
  if (record) {
    record = b.map({earlier, newPeak}, [&](Elements x) { return b.max(x[0], x[1]); });
    newPeak = b.map({record, newPeak},
                    [&](Elements x) { return b.max(b.mul(x[0], std::exp2(-kFall)), x[1]); });
  }
  Value before = std::exchange(peak, b.named("new_peak", newPeak));
  Value inverse = b.map(peak, [&](Elements x) { return b.div(1.0, unitOf(b, x[0])); });
  return {b.times(scaled.ofKeys, inverse), b.map({scaled.decay, before, inverse}, [&](Elements x) {
            return b.mul(b.mul(x[0], unitOf(b, x[1])), x[2]);
          })};
}

static Value exponentials(const Kernel &kernel, Value scores, Value shift, Value units) {
  TileBuilder &b = kernel.b;
  Values inputs = {scores, shift};
  if (units)
    inputs.push_back(units);
  return b.map(inputs, [&](Elements x) -> Value {
    Value rate = rateFor(kernel, x[1]);
    // A rate of 0 would make NaN of a hidden score, and an infinite one of a score of 0.
    if (units)
      rate = b.clamp(b.mul(rate, x[2]), 0x1p-149, -lowestOf(kernel.real));
    return b.make<math::Exp2Op>(b.fma(x[0], rate, b.make<arith::NegFOp>(x[1])));
  });
}

static Value rounded(const Kernel &kernel, const Cache &cache, Value weights) {
  return kernel.b.named("rounded", kernel.b.convert(weights, cache.valueType(), /*loose=*/true));
}

Weights Softmax::followMaximum(const Kernel &kernel, const Cache &cache, Value scores,
                               Value units) {
  TileBuilder &b = kernel.b;
  Value top = b.named("top", b.reduce(Combiner::Max, scores, 1));
  Value before = std::exchange(shift, nextShift(kernel, cache, units ? b.times(top, units) : top));
  Value weights = b.named("weights", exponentials(kernel, scores, shift, units));
  Value decay = b.named("decay", b.map({before, shift}, [&](Elements x) -> Value {
    return b.make<math::Exp2Op>(b.sub(x[0], x[1]));
  }));
  Value decayed = b.named("decayed_total", b.times(b.named("total", total), decay));
  // A guess adds in the first of these orders, and a row must have the same bits either way.
  total = b.named("new_total",
                  kernel.guess ? b.plus(decayed, b.reduce(Combiner::Sum, weights, kPartialColumns))
                               : b.reduce(Combiner::Sum, weights, kPartialColumns, decayed));
  return {weights, decay};
}

Weights Softmax::guess(const Kernel &kernel, const Cache &cache, Value scores, Value units) {
  TileBuilder &b = kernel.b;
  auto finished = [&](Value weights) { return peak ? weights : rounded(kernel, cache, weights); };
  Value guessed = b.named("guessed", exponentials(kernel, scores, shift, units));
  Value added = b.named("added", b.reduce(Combiner::Sum, guessed, kPartialColumns));
  // The sums shrink in the same branch, unless more is to be done with their decay.
  bool shrinks = !peak && !kernel.halves;
  Values guesses = {shift, b.plus(total, added),
                    shrinks ? b.named("acc", sums) : b.splat(kernel.rows, 1, 1, kernel.real),
                    finished(guessed)};
  // One weight that would move the shift takes its sum past this, however it was rounded.
  double limit = 0.75 * std::exp2(headroomOf(kernel, cache) + slackOf(kernel, cache));
  Values sure = b.revise(guesses, added, limit, [&] {
    Weights own = followMaximum(kernel, cache, scores, units);
    return Values{shift, total, shrinks ? b.times(sums, own.decay) : own.decay,
                  finished(own.ofKeys)};
  });
  shift = sure[0];
  total = sure[1];
  sums = shrinks ? sure[2] : sums;
  return {sure[3], shrinks ? nullptr : sure[2]};
}

Weights Softmax::weigh(const Kernel &kernel, const Cache &cache, Value scores, Value units,
                       Value key) {
  Weights own = kernel.guess ? guess(kernel, cache, scores, units)
                             : followMaximum(kernel, cache, scores, units);
  return peak ? followPeak(kernel.b, {cache.scaleWeights(own.ofKeys, key), own.decay}) : own;
}

Weights Softmax::weighOnce(const Kernel &kernel, const Cache &cache, function_ref<Weights()> body) {
  if (!kernel.halves)
    return body();
  Values all = kernel.b.lead([&] {
    Weights own = body();
    Values results = {own.decay, rounded(kernel, cache, own.ofKeys)};
    llvm::append_range(results, llvm::drop_begin(tiles()));
    return results;
  });
  *this = {sums, all[2], all[3], peak ? all[4] : nullptr, nullptr};
  return {all[1], all[0]};
}

void Softmax::add(const Kernel &kernel, const Cache &cache, const Weights &weights,
                  function_ref<Value()> loadValues) {
  TileBuilder &b = kernel.b;
  b.named("acc", sums);
  if (kernel.fp8) {
    Value codes = kernel.pairsCodes()
                      ? pairCodes(b, weights.ofKeys)
                      : b.named("rounded", b.pack(CodeFormat::E4M3, weights.ofKeys));
    TileType type = b.tileType(heldTile(codes.getType()).getRows(), kernel.width, kernel.real);
    Value terms = b.named("terms", b.make<DotOp>(type, codes, loadValues(), Value()));
    if (kernel.pairsCodes())
      terms = joinPairs(b, terms);
    sums = b.map({sums, weights.decay, terms}, [&](Elements x) { return b.fma(x[0], x[1], x[2]); });
  } else {
    Value decayed = b.named("decayed_acc", weights.decay ? b.times(sums, weights.decay) : sums);
    if (kernel.lazy && weights.decay)
      decayed.getDefiningOp()->setAttr(kMostlyOnesAttr, b.getUnitAttr());
    Value left = kernel.halves ? weights.ofKeys : rounded(kernel, cache, weights.ofKeys);
    sums = b.dot(left, loadValues(), decayed);
  }
  b.named("new_acc", sums);
}

static void storeResults(const Kernel &kernel, const Item &item, Value mean, Value logarithm) {
  TileBuilder &b = kernel.b;
  if (kernel.in.sinks) {
    Value heads =
        b.map(b.iota(kernel.rows, 1, item.row), [&](Elements x) { return item.headOf(b, x[0]); });
    addSinks(b, kernel.in.sinks, heads, mean, logarithm);
  }
  for (auto [tile, view] : {std::pair(mean, kernel.in.out), std::pair(logarithm, kernel.in.lse)}) {
    if (!view)
      continue;
    Place place = item.placeIn(kernel, view, /*bounded=*/true);
    // `lse` has no place for any but the first channels.
    b.storeTile(tile, place.view, place.at(item.channel));
  }
}

static void storePartials(const Kernel &kernel, const Item &item, const Partition &partition,
                          Value mean, Value logarithm, Value rest) {
  TileBuilder &b = kernel.b;
  const Partials &to = kernel.in.partials;
  Value first = partition.firstPartial;
  Value end = b.add(first, b.mul(b.mul(item.sequence.count, item.fold), partition.count));
  for (auto [tile, view] :
       {std::pair(mean, to.out), std::pair(logarithm, to.lse), std::pair(rest, to.rest)})
    if (view)
      b.storeTile(tile, b.slice(view, 1, b.add(first, partition.index), end, partition.count),
                  {item.kvHead, item.row, item.channel});
}

void Softmax::finish(const Kernel &kernel, const Item &item, Value valueScale) const {
  TileBuilder &b = kernel.b;
  Value sum = b.named("sum", b.reduce(Combiner::Sum, total, 1));
  Value inverse = b.named("inverse", b.map(sum, [&](Elements x) {
    return b.select(b.eq(x[0], 0.0), 0.0, b.div(valueScale ? Term(valueScale) : 1.0, x[0]));
  }));
  if (peak)
    inverse = b.map({inverse, peak}, [&](Elements x) { return b.mul(x[0], unitOf(b, x[1])); });
  Value mean = b.named("mean", b.times(b.named("final", sums), inverse));
  Value logarithm = b.named("log_sum", b.map({shift, sum}, [&](Elements x) {
    Value trueShift = trueShiftOf(kernel, x[0]);
    return b.mul(b.add(trueShift, b.make<math::Log2Op>(x[1]).getResult()), std::numbers::ln2);
  }));
  auto findRest = [&] {
    return b.named("rest", b.map({shift, sum}, [&](Elements x) {
      Value trueShift = trueShiftOf(kernel, x[0]), ofSum = b.make<math::Log2Op>(x[1]);
      Value lost = b.sub(ofSum, b.sub(b.add(trueShift, ofSum), trueShift));
      return b.select(b.gt(x[1], 0.0), b.mul(lost, std::numbers::ln2), 0.0);
    }));
  };
  auto whole = [&] { storeResults(kernel, item, mean, logarithm); };
  if (!item.partition)
    return whole();
  const Partition &partition = *item.partition;
  b.when(b.eq(partition.count, 1), whole, [&] {
    storePartials(kernel, item, partition, mean, logarithm,
                  kernel.in.partials.rest ? findRest() : nullptr);
  });
}

Joined Softmax::close(const Kernel &kernel, Value valueScale) const {
  TileBuilder &b = kernel.b;
  Value own = sums;
  if (peak)
    own = b.times(own, b.map(peak, [&](Elements x) { return unitOf(b, x[0]); }));
  if (valueScale)
    own = b.map(own, [&](Elements x) { return b.mul(x[0], valueScale); });
  return {own, b.map(shift, [&](Elements x) { return trueShiftOf(kernel, x[0]); }),
          b.named("sum", b.reduce(Combiner::Sum, total, 1))};
}

void storeJoined(const Kernel &kernel, const Item &item, const Joined &joined) {
  auto whole = [&] {
    auto [mean, logarithm] = joined.finish(kernel.b);
    storeResults(kernel, item, mean, logarithm);
  };
  if (!item.partition)
    return whole();
  kernel.b.when(kernel.b.eq(item.partition->count, 1), whole, [&] {
    storePartials(kernel, item, *item.partition, joined.sums, joined.shift, joined.total);
  });
}

void addSinks(TileBuilder &b, Value sinks, Value heads, Value &mean, Value &logarithm) {
  auto exp = [&](Value x) -> Value { return b.make<math::ExpOp>(x); };
  Type real = heldTile(mean.getType()).getElementType();
  Value sink = b.map(heads, [&](Elements x) { return b.cast(b.make<ReadOp>(sinks, x[0]), real); });
  Value top = b.map({logarithm, sink},
                    [&](Elements x) { return b.max(b.max(x[0], x[1]), lowestOf(real)); });
  Value total = b.map({logarithm, sink, top}, [&](Elements x) {
    return b.add(exp(b.sub(x[0], x[2])), exp(b.sub(x[1], x[2])));
  });
  Value share = b.named("share", b.map({logarithm, top, total}, [&](Elements x) {
    return b.select(b.eq(x[2], 0.0), 0.0, b.div(exp(b.sub(x[0], x[1])), x[2]));
  }));
  mean = b.times(mean, share);
  logarithm = b.map({top, total},
                    [&](Elements x) { return b.add(x[0], b.make<math::LogOp>(x[1]).getResult()); });
}

} // namespace raddle

#include "Conversion/RaddleToTile/Gradient/Broadcasts.h"

#include "Conversion/RaddleToTile/Gradient/Pairs.h"
#include "Conversion/RaddleToTile/Gradient/Sweeps.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {
namespace {

using Elements = TileBuilder::Elements;

constexpr int64_t kAny = ShapedType::kDynamic;

/// Both views have four axes. Each element of `to` becomes the sum of those of `from` whose row and
/// column are its own, modulo the sizes of `to`.
void launchFold(Host &host, Value from, Value to) {
  constexpr int64_t kColumns = 32;
  auto work = [&](TileBuilder &b, Value item) {
    Values at = placeOfTile(b, to, kWarpRows, kColumns, item);
    auto repeats = [&](int64_t axis) { return b.ceilDiv(b.dim(from, axis), b.dim(to, axis)); };
    auto addRepeat = [&](Value step, ValueRange sums) -> Values {
      Values own = at;
      for (int64_t axis : {kChannel, kRow})
        own[axis] = b.add(at[axis], b.mul(b.takeCoordinate(step, repeats(axis)), b.dim(to, axis)));
      return {b.plus(sums[0], b.loadTile(from, own, kWarpRows, kColumns))};
    };
    b.storeTile(b.stream(b.mul(repeats(kRow), repeats(kChannel)),
                         b.splat(kWarpRows, kColumns, 0, sumType(from)), addRepeat)[0],
                to, at);
  };
  host.launch("fold_kernel", host.claiming(), countTiles(host, to, kWarpRows, kColumns),
              {{"from", &from}, {"to", &to}},
              [&](TileBuilder &b) { b.forWork([&](Value item) { work(b, item); }); });
}

/// Adds to `sums` the gradients of one head's scores in the tile at `at`, and in all tiles along an
/// axis on which the bias broadcasts.
Value addHead(const Kernel &kernel, Value bias, Value head, const Values &at, Value sums) {
  TileBuilder &b = kernel.b;
  const Arguments &in = kernel.in;
  const Cut &cut = kernel.cut;
  const Sequence &sequence = kernel.sequence;
  Value base = firstCutOf(b, in, sequence), kvHead = b.div(head, foldOf(kernel.op));
  auto repeats = [&](int64_t axis, Value size, int64_t each) {
    return b.select(b.eq(b.dim(bias, axis), 1), b.ceilDiv(size, each),
                    b.narrow(b.lt(at[axis], size)));
  };
  Value down = repeats(kRow, sequence.rows.count, cut.own),
        across = repeats(kChannel, b.sub(sequence.length, base), cut.met);
  return b.stream(b.mul(down, across), sums, [&](Value step, ValueRange soFar) -> Values {
    Value slot = b.add(b.add(base, at[kChannel]), b.mul(b.takeCoordinate(step, across), cut.met)),
          query = b.add(at[kRow], b.mul(step, cut.own));
    Pairs pairs(kernel, head, query, slot);
    pairs.loadTerms();
    auto multiply = [&](Value ofQueries, Value ofKeys) {
      Strip own = Strip::ofQueries(kernel, ofQueries, head, query);
      return multiplyInParts(kernel, own, Strip::ofKeys(kernel, ofKeys, kvHead, slot));
    };
    Weights weights = pairs.weigh(multiply(in.q, in.k), /*wantsKept=*/false, /*bySlope=*/false);
    Value dScores = pairs.differentiate(weights, multiply(in.dOut, in.v));
    // The rows past the last have another sequence's terms.
    return {b.map({soFar[0], dScores, weights.sloped},
                  [&](Elements x) { return b.add(x[0], b.select(b.eq(x[2], 0.0), 0.0, x[1])); })};
  })[0];
}

/// An item is a tile of `partial`, and sums over the sequences and heads that share it.
void sumTile(TileBuilder &b, AttentionGradOp op, const Arguments &in, Value bias, Value partial,
             Value sequences, Value item) {
  SweepAttr sweep = op.getPlanAttr().getByPairs();
  Values at = placeOfTile(b, partial, sweep.getOwn(), sweep.getMet(), item);
  auto repeats = [&](int64_t axis, Term all) {
    return b.select(b.eq(b.dim(bias, axis), 1), all, b.i32(1));
  };
  Value heads = repeats(kHead, queryHeadsOf(op));
  auto addRepeat = [&](Value step, ValueRange sums) -> Values {
    Value head = b.add(at[kHead], b.takeCoordinate(step, heads)), batch = b.add(at[kBatch], step);
    Rows rows = {batch, b.i32(0), b.dim(in.q, kRow)};
    if (in.qOffsets)
      rows = findSequence(b, in.qOffsets, rows.count,
                          [&](const Rows &each) { return b.eq(each.batch, batch); });
    return {addHead({b, op, in, Side::Queries, sweep, rows}, bias, head, at, sums[0])};
  };
  b.storeTile(b.stream(b.mul(repeats(kBatch, sequences), heads),
                       b.splat(sweep.getOwn(), sweep.getMet(), 0, sumType(in.q)), addRepeat)[0],
              partial, at);
}

Value withFourAxes(Host &host, Value view) {
  int64_t rank = cast<ViewType>(view.getType()).getRank();
  SmallVector<int64_t> axes(4 - rank, -1);
  llvm::append_range(axes, llvm::seq(rank));
  return host.permute(view, axes);
}

} // namespace

void sumBias(Call &call) {
  AttentionGradOp op = call.op;
  Host &host = call.host;
  SweepAttr sweep = op.getPlanAttr().getByPairs();
  Value bias = withFourAxes(host, host.viewOf(op.getBias()));
  // Where the bias has one row or one column, the sums keep a whole tile's.
  auto orTile = [&](int64_t axis, int64_t extent) {
    return host.select(host.eq(host.size(bias, axis), 1), extent, host.size(bias, axis));
  };
  Value partial = call.scratch("partial", {kAny, kAny, kAny, kAny}, sumType(call.in.q),
                               {host.size(bias, kBatch), host.size(bias, kHead),
                                orTile(kRow, sweep.getOwn()), orTile(kChannel, sweep.getMet())});
  Arguments in = call.in;
  Value own = partial, sequences = host.narrow(call.batch.sizes.sequences);
  ArgumentList arguments = in.list();
  arguments.append({{"bias", &bias}, {"partial", &own}, {"sequences", &sequences}});
  host.launch("bias_kernel", scheduleOf(sweep),
              countTiles(host, partial, sweep.getOwn(), sweep.getMet()), arguments,
              [&](TileBuilder &b) {
                b.forWork([&](Value item) { sumTile(b, op, in, bias, own, sequences, item); });
              });
  launchFold(host, partial, withFourAxes(host, host.viewOf(op.gradientOf("bias"))));
}

void sumSinks(Call &call, Value shares) {
  Host &host = call.host;
  Value from = withFourAxes(host, shares);
  for (int64_t columns : {1024, 32}) {
    Value to = call.scratch("partial", {1, 1, queryHeadsOf(call.op), columns}, sumType(shares), {});
    launchFold(host, std::exchange(from, to), to);
  }
  launchFold(host, from, host.permute(host.viewOf(call.op.gradientOf("sinks")), {-1, -1, 0, -1}));
}

} // namespace raddle::gradient

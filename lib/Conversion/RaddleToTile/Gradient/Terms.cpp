#include "Conversion/RaddleToTile/Gradient/Terms.h"

#include "Conversion/RaddleToTile/Gradient/Pairs.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {
namespace {

using Elements = TileBuilder::Elements;

constexpr double kInfinity = std::numeric_limits<double>::infinity();

struct TermArguments {
  ArgumentList list() {
    ArgumentList all = {{"out", &out},     {"d_out", &dOut},    {"lse", &lse},
                        {"d_lse", &dLse},  {"sinks", &sinks},   {"blocks", &blocks},
                        {"terms", &terms}, {"shares", &shares}, {"factor", &factor}};
    all.append(shared.list());
    return all;
  }

  Value out, dOut, lse, dLse, sinks, blocks, terms, shares, factor;
  SharedSums shared;
};

/// The sum of `out * d_out` for each of a warp's rows.
Value sumProducts(TileBuilder &b, const TermArguments &in, const Values &row) {
  constexpr int64_t kMostChannels = 128;
  Strip out = {in.out, row, kWarpRows}, dOut = {in.dOut, row, kWarpRows};
  Type real = sumType(in.out);
  int64_t columns = std::min(paddedChannels(out.channels()), kMostChannels);
  Value sums = b.stream(
      b.i32(llvm::divideCeilSigned(out.channels(), columns)),
      b.splat(kWarpRows, kPartialColumns, 0, real), [&](Value part, ValueRange soFar) -> Values {
        Value channel = b.mul(part, columns);
        Value products =
            b.map({out.load(b, channel, columns), dOut.load(b, channel, columns)},
                  [&](Elements x) { return b.mul(b.cast(x[0], real), b.cast(x[1], real)); });
        return {b.reduce(Combiner::Sum, products, kPartialColumns, soFar[0])};
      })[0];
  return b.reduce(Combiner::Sum, sums, 1);
}

/// Each warp's rows have a part of their block's sum to clear, or else the count of its turns.
void emptySum(TileBuilder &b, const SharedSums &shared, Value index, Value part, int64_t parts) {
  if (shared.counts)
    return b.when(b.eq(part, 0), [&] { b.make<WriteOp>(b.i32(0), shared.counts, index); });
  int64_t columns = cast<ViewType>(shared.sums.getType()).getShape().back();
  b.storeTile(b.splat(kWarpRows, columns, 0), shared.sums,
              {b.mul(b.add(b.mul(index, parts), part), kWarpRows), b.i32(0)});
}

void computeTerms(TileBuilder &b, AttentionGradOp op, const TermArguments &in, Value item) {
  int64_t height = termRowsOf(op), parts = height / kWarpRows;
  // Items that run together read adjacent memory, whichever axis is the outer one.
  Value part = b.takeCoordinate(item, parts),
        head = b.takeCoordinate(item, std::max<int64_t>(queryHeadsOf(op), 1));
  Block block = Block::read(b, in.blocks, item);
  Value query = b.add(block.own, b.mul(part, kWarpRows));
  Values row = {op.getQOffsets() ? b.i32(0) : block.rows.batch, head,
                b.add(block.rows.first, query)};
  auto column = [&](Value logs) { return Strip{logs, row, kWarpRows}.load(b, b.i32(0), 1); };
  Value lq = b.select(b.lt(block.rows.batch, 0), 0, block.rows.count);
  // A row without keys, or outside the sequence, gets weights of 0.
  Value shift = b.map({column(in.lse), b.iota(kWarpRows, 1, query)}, [&](Elements x) {
    return b.select(b.bitAnd(b.lt(x[1], lq), b.ne(x[0], -kInfinity)), b.sub(0.0, x[0]), -kInfinity);
  });
  Value delta = sumProducts(b, in, row);
  if (in.dLse)
    delta = b.map({delta, column(in.dLse)}, [&](Elements x) { return b.sub(x[0], x[1]); });
  delta = b.map({delta, shift}, [&](Elements x) {
    return b.select(b.eq(x[1], -kInfinity), 0.0, b.sub(0.0, x[0]));
  });

  Value place = b.add(b.mul(item, height), b.mul(part, kWarpRows));
  auto store = [&](RowTerm term, Value tile) {
    b.storeTile(tile, in.terms, {head, b.i32(static_cast<int64_t>(term)), place}, /*column=*/true);
  };
  store(kDelta, delta);
  if (changesScores(op)) {
    store(kShift, shift);
    store(kRest, b.splat(kWarpRows, 1, 0, sumType(in.out)));
  } else {
    store(kShift, b.map(shift, [&](Elements x) { return b.mul(x[0], std::numbers::log2e); }));
  }
  if (in.factor)
    store(kStart, b.map(shift, [&](Elements x) { return b.div(x[0], in.factor); }));
  if (in.shares) {
    Value sink = b.cast(b.make<ReadOp>(in.sinks, head), sumType(in.out));
    Value shares = b.map({shift, delta}, [&](Elements x) {
      return b.mul(b.make<math::ExpOp>(b.add(sink, x[0])), x[1]);
    });
    // The `lse` of a row outside every sequence is its sink.
    if (in.dLse && op.getQOffsets()) {
      Value outside = b.select(b.bitAnd(b.lt(block.rows.batch, 0), b.ne(sink, -kInfinity)),
                               block.rows.count, b.i32(0));
      shares = b.map({shares, column(in.dLse), b.iota(kWarpRows, 1, query)},
                     [&](Elements x) { return b.select(b.lt(x[2], outside), x[1], x[0]); });
    }
    b.storeTile(shares, in.shares, {head, place}, /*column=*/true);
  }
  if (in.shared.sums || in.shared.counts)
    emptySum(b, in.shared, sumIndexOf(b, op, item, head), part, parts);
}

/// From here on, the rounding of `lse` would move a weight by 1% in f32.
Value isHuge(TileBuilder &b, Value lse) {
  Value size = b.make<math::AbsFOp>(lse);
  return b.bitAnd(b.gt(size, lse.getType().isF64() ? 0x1p20 : 0x1p16), b.lt(size, kInfinity));
}

/// The greatest score of each row, and the sum of its weights relative to that.
Values sumAfresh(const Kernel &kernel, const Block &block, Value head, Value steps, Value sinks) {
  TileBuilder &b = kernel.b;
  const Arguments &in = kernel.in;
  auto all = [&](double x) { return b.splat(kernel.cut.own, 1, x, kernel.real); };
  auto exp = [&](Value x, Value top) -> Value { return b.make<math::ExpOp>(b.sub(x, top)); };
  Values start = {all(lowestOf(kernel.real)), all(0)};
  if (sinks) {
    Value sink = b.cast(b.make<ReadOp>(sinks, head), kernel.real);
    start[0] = b.map(start[0], [&](Elements x) { return b.max(x[0], sink); });
    start[1] = b.map(start[0], [&](Elements x) { return exp(sink, x[0]); });
  }
  return b.stream(steps, start, [&](Value step, ValueRange soFar) -> Values {
    Value slot = b.add(firstCutOf(b, in, kernel.sequence),
                       b.mul(b.add(block.firstMet, step), kernel.cut.met));
    Strip queries = Strip::ofQueries(kernel, in.q, head, block.own),
          keys = Strip::ofKeys(kernel, in.k, b.div(head, foldOf(kernel.op)), slot);
    Value scores =
        Pairs(kernel, head, block.own, slot).scoresOf(multiplyInParts(kernel, queries, keys));
    Value top = b.reduce(Combiner::Max, scores, 1, soFar[0]);
    Value earlier =
        b.map({soFar[1], soFar[0], top}, [&](Elements x) { return b.mul(x[0], exp(x[1], x[2])); });
    Value weights = b.map({scores, top}, [&](Elements x) { return exp(x[0], x[1]); });
    return {top, b.reduce(Combiner::Sum, weights, 1, earlier)};
  });
}

void repairBlock(const Kernel &kernel, const Block &block, Value head, Value lse, Value sinks) {
  TileBuilder &b = kernel.b;
  const Arguments &in = kernel.in;
  auto needsRepair = [&](Value query) {
    Value own = b.make<ReadOp>(lse, Values{in.qOffsets ? b.i32(0) : block.rows.batch, head,
                                           b.add(block.rows.first, query), b.i32(0)});
    return b.bitAnd(b.bitAnd(b.lt(query, block.rows.count), b.gt(block.mets, 0)), isHuge(b, own));
  };
  Value steps = b.scan(b.i32(kernel.cut.own), [&](Value i) -> Values {
    return {b.soFar(Combiner::Max, b.select(needsRepair(b.add(block.own, i)), block.mets, 0))};
  })[0];
  Values sums = sumAfresh(kernel, block, head, steps, sinks);
  int64_t height = termRowsOf(kernel.op);
  Value first = b.mul(firstQueryBlockOf(b, in, block.rows, height), height);
  b.map({sums[0], sums[1], b.iota(kernel.cut.own, 1, block.own)}, [&](Elements x) {
    Value place = b.select(b.bitAnd(needsRepair(x[2]), b.gt(x[1], 0.0)), b.add(first, x[2]), -1);
    b.make<WriteOp>(b.sub(0.0, x[0]), in.terms, Values{head, b.i32(int64_t{kShift}), place});
    b.make<WriteOp>(b.sub(0.0, b.make<math::Log2Op>(x[1]).getResult()), in.terms,
                    Values{head, b.i32(int64_t{kRest}), place});
    return x[0];
  });
}

} // namespace

Value launchTerms(Call &call, Value blocks, SharedSums shared) {
  AttentionGradOp op = call.op;
  Host &host = call.host;
  constexpr int64_t kAny = ShapedType::kDynamic;
  int64_t heads = queryHeadsOf(op), height = termRowsOf(op);
  Value rows = host.mul(host.size(blocks, 0), height);
  Type real = sumType(call.in.q);
  call.in.terms = call.scratch(
      "terms", {heads, (changesScores(op) || startsWithShift(op) ? kRest : kDelta) + 1, kAny}, real,
      {rows});
  Value shares =
      op.gradientOf("sinks") ? call.scratch("shares", {heads, kAny}, real, {rows}) : nullptr;
  if (shared.counts) {
    shared.sums = nullptr;
  } else if (shared.sums) {
    int64_t columns = cast<ViewType>(shared.sums.getType()).getShape().back() / height;
    Type f32 = host.getF32Type();
    Value cut = host.make<ReshapeOp>(ViewType::get(host.getContext(), {kAny, height, columns}, f32),
                                     shared.sums, 1, ValueRange());
    shared.sums = host.make<ReshapeOp>(ViewType::get(host.getContext(), {kAny, columns}, f32), cut,
                                       0, host.mul(host.dim(shared.sums, 0), height));
  }
  TermArguments in = {.out = host.rowsOf(op.getOut()),
                      .dOut = call.in.dOut,
                      .lse = host.logsOf(op.getLse()),
                      .dLse = host.logsOf(op.getDLse()),
                      .sinks = shares ? host.viewOf(op.getSinks()) : nullptr,
                      .blocks = blocks,
                      .terms = call.in.terms,
                      .shares = shares,
                      .factor = startsWithShift(op) ? call.in.factor : nullptr,
                      .shared = shared};
  host.launch(
      "terms_kernel", host.claiming(), host.mul(host.div(rows, kWarpRows), heads), in.list(),
      [&](TileBuilder &b) { b.forWork([&](Value item) { computeTerms(b, op, in, item); }); });
  return shares;
}

void repairTerms(Call &call) {
  AttentionGradOp op = call.op;
  Host &host = call.host;
  SweepAttr sweep = op.getPlanAttr().getByPairs();
  Arguments in = call.in;
  in.v = in.dOut = nullptr;
  in.dropout = {};
  Value blocks = listBlocks(call, {Side::Queries, sweep}).blocks, lse = host.logsOf(op.getLse()),
        sinks = host.viewOf(op.getSinks());
  ArgumentList arguments = in.list();
  arguments.append({{"blocks", &blocks}, {"lse", &lse}, {"sinks", &sinks}});
  host.launch("repair_kernel", scheduleOf(sweep), host.mul(host.size(blocks, 0), queryHeadsOf(op)),
              arguments, [&](TileBuilder &b) {
                b.forWork([&](Value item) {
                  Value head = b.takeCoordinate(item, std::max<int64_t>(queryHeadsOf(op), 1));
                  Block block = Block::read(b, blocks, item);
                  repairBlock({b, op, in, Side::Queries, sweep, block.rows}, block, head, lse,
                              sinks);
                });
              });
}

} // namespace raddle::gradient

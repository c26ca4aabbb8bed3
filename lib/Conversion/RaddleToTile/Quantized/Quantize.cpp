#include "Conversion/RaddleToTile/Quantized/Quantize.h"

#include "Conversion/RaddleToTile/Experts/EarlyCodes.h"
#include "Conversion/RaddleToTile/Quantized/Writer.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

constexpr int64_t kColumns = 64;

/// Launches a kernel with an item for each of `chunks` of each `kWarpRows` rows of `*like`, which
/// is among `arguments` and has two axes or more.
static void launchOverRows(Host &host, StringRef name, const Value *like, Value chunks,
                           ArgumentList arguments,
                           function_ref<void(TileBuilder &, const Values &, Value)> body) {
  int64_t down = cast<ViewType>(like->getType()).getRank() - 2;
  auto countOf = [&](TileBuilder &b, int64_t axis) {
    return b.ceilDiv(b.dim(*like, axis), axis == down ? kWarpRows : 1);
  };
  Value items = host.wide(chunks);
  for (int64_t axis = 0; axis <= down; ++axis)
    items = host.mul(items, host.wide(countOf(host, axis)));
  arguments.emplace_back("chunks", &chunks);
  host.launch(name, host.claiming(), items, arguments, [&](TileBuilder &b) {
    b.forWork([&](Value item) {
      Value rest = b.div(item, chunks);
      Values row(down + 1);
      for (int64_t axis = down; axis > 0; --axis) {
        row[axis] = b.rem(rest, countOf(b, axis));
        rest = b.div(rest, countOf(b, axis));
      }
      row[0] = rest;
      row[down] = b.named("row", b.mul(row[down], kWarpRows));
      body(b, row, b.named("chunk", b.rem(item, chunks)));
    });
  });
}

/// The same, with a chunk for each tile of `out`. `compute` gives the tile at a place.
static void fillTiles(Host &host, StringRef name, Value out, ArgumentList arguments,
                      function_ref<Value(TileBuilder &, const Values &at)> compute) {
  Value across = host.ceilDiv(host.dim(out, cast<ViewType>(out.getType()).getRank() - 1), kColumns);
  arguments.emplace_back("out", &out);
  launchOverRows(host, name, &out, across, arguments, [&](TileBuilder &b, Values at, Value chunk) {
    at.push_back(b.mul(chunk, kColumns));
    b.storeTile(compute(b, at), out, at);
  });
}

/// An f64 as one of the two nearest f32: the odd one, unless it is exact. That then rounds to 16
/// bits as the f64 itself would.
static Value roundToOdd(TileBuilder &b, Value x) {
  Value nearest = b.cast(x, b.getF32Type()),
        bits = b.make<arith::BitcastOp>(b.getI32Type(), nearest);
  Value own = b.make<math::AbsFOp>(b.cast(nearest, x.getType())), wanted = b.make<math::AbsFOp>(x);
  Value truncated = b.sub(bits, b.narrow(b.gt(own, wanted)));
  return b.make<arith::BitcastOp>(b.getF32Type(),
                                  b.select(b.eq(own, wanted), bits, b.bitOr(truncated, 1)));
}

void launchDequantize(Host &host, Stored from, Value to) {
  if (from.parts[0].rank() == 1) {
    from = from.permuted(host, {-1, 0});
    to = host.permute(to, {-1, 0});
  }
  fillTiles(
      host, "dequantize_kernel", to, from.list("codes"), [&](TileBuilder &b, const Values &at) {
        Value values = from.loadValues(b, at, kWarpRows, kColumns);
        bool roundsTwice =
            from.element.isF64() && cast<ViewType>(to.getType()).getElementBytes() == 2;
        return roundsTwice
                   ? b.map(values, [&](TileBuilder::Elements x) { return roundToOdd(b, x[0]); })
                   : values;
      });
}

void lower(DequantizeOp op, Host &host) {
  launchDequantize(host, Stored(host, op.getView()), host.viewOf(op));
}

static void launchWrite(Host &host, StringRef name, Stored x, Part to) {
  ArgumentList arguments = x.list("x");
  arguments.append({{"codes", &to.array}, {"scales", &to.scales}});
  Writer writer(to);
  launchOverRows(host, name, &x.parts[0].array, host.i32(writer.chunks()), arguments,
                 [&](TileBuilder &b, const Values &row, Value chunk) {
                   writer.write(b, row, nullptr, chunk, [&](Value first, int64_t columns) {
                     Values at = row;
                     at.push_back(first);
                     return x.loadValues(b, at, kWarpRows, columns);
                   });
                 });
}

/// For each block of the tile at `at`, the largest of `soFar` and of the scales of the block's
/// rows. `offsets` is a place within the block along the first axes, and the other axes are gone
/// through.
static Value largestScales(TileBuilder &b, Value ofRows, ArrayRef<int64_t> block, const Values &at,
                           const Values &offsets, Value soFar) {
  if (offsets.size() + 1 < block.size())
    return b.stream(b.min(b.dim(ofRows, std::ssize(offsets)), block[offsets.size()]), soFar,
                    [&](Value step, ValueRange carried) -> Values {
                      Values more = offsets;
                      more.push_back(step);
                      return {largestScales(b, ofRows, block, at, more, carried[0])};
                    })[0];
  Value own = b.mapPlaces(at, kWarpRows, kColumns, [&](Values place) -> Value {
    for (auto [index, extent, offset] : llvm::zip(place, block, offsets))
      index = b.add(b.mul(index, extent), offset);
    return b.make<ReadOp>(ofRows, place);
  });
  return b.map({soFar, own}, [&](TileBuilder::Elements x) { return b.max(x[0], x[1]); });
}

/// Both rules grow with the largest magnitude. So a block of several rows has the largest of the
/// scales that its rows would have alone.
static void chooseBlockScales(Host &host, const Stored &x, const Part &to) {
  SmallVector<int64_t> shape(to.rank(), ShapedType::kDynamic);
  shape.back() = cast<ViewType>(to.scales.getType()).getShape().back();
  Values sizes = llvm::map_to_vector(llvm::seq(to.rank() - 1),
                                     [&](int64_t axis) { return host.size(x.first(), axis); });
  Part rows = to;
  rows.array = nullptr;
  Value ofRows = rows.scales = host.scratch("row_scales", shape, host.getF32Type(), sizes);
  launchWrite(host, "measure_kernel", x, rows);
  fillTiles(host, "scales_kernel", to.scales, {{"row_scales", &ofRows}},
            [&](TileBuilder &b, const Values &at) {
              return largestScales(b, ofRows, to.block, at, {}, b.splat(kWarpRows, kColumns, 0));
            });
}

Part resultsOf(Host &host, QuantizeOp op) {
  Part part = quantizedPart(host, op.getFormat(), host.viewOf(op.getCodes()),
                            op.getScales() ? op.getScales() : op.getChosen(), op.getBlock());
  part.size = op.getX().getType().getShape().back();
  part.scaling = op.getScaling();
  return part;
}

static void launchQuantize(QuantizeOp op, Host &host) {
  Stored x(host, op.getX()), to = x;
  to.parts = {resultsOf(host, op)};
  if (x.parts[0].rank() == 1) {
    x = x.permuted(host, {-1, 0});
    to = to.permuted(host, {-1, 0});
  }
  Part &part = to.parts[0];
  if (part.scaling &&
      llvm::any_of(ArrayRef(part.block).drop_back(), [](int64_t n) { return n > 1; })) {
    chooseBlockScales(host, x, part);
    part.scaling.reset();
  }
  launchWrite(host, "quantize_kernel", x, part);
}

void lower(QuantizeOp op, Host &host) {
  auto matmul = op.getX().getDefiningOp<GroupedMatmulOp>();
  if (!earlyCodesOf(matmul))
    return launchQuantize(op, host);
  SmallVector<BlocksAttr> plans = matmul.getPlans();
  int64_t few = -1;
  for (BlocksAttr plan : llvm::drop_end(plans))
    few = std::max(few, plan.getUpTo());
  if (plans.size() > 1)
    host.when(host.le(host.size(host.viewOf(matmul), 0), few), [&] { launchQuantize(op, host); });
}

} // namespace raddle

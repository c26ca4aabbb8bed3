#include "Conversion/RaddleToTile/Quantized/Writer.h"

#include "Conversion/Support/Codes.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

constexpr int64_t kMostColumns = 128;
/// It keeps a block of zeros from getting the scale 0.
constexpr double kLeastMagnitude = 1e-4;

static Value divideExactly(TileBuilder &b, Value x, Value y) {
  auto op = b.make<arith::DivFOp>(x, y);
  op->setAttr(kExactAttr, b.getUnitAttr());
  return op;
}

/// `x / scale` with the same rounding, but no branch. The first correction leaves it within one
/// unit of the last place, and the second is then exact (Markstein, 1990). That needs a quotient
/// that cannot overflow and an inverse that is normal or 0, as a scale that a rule chose gives.
static Value divideByInverse(TileBuilder &b, Value x, Value scale, Value inverse) {
  auto negated = [&](Value y) -> Value { return b.make<arith::NegFOp>(y); };
  Value quotient = b.mul(x, inverse), finite = b.min(scale, -lowestOf(x.getType()));
  for (int round = 0; round < 2; ++round)
    quotient = b.fma(negated(b.fma(quotient, finite, negated(x))), inverse, quotient);
  return quotient;
}

Writer::Writer(const Part &part, int64_t height) : part(part), height(height) {
  int64_t last = part.rank() - 1;
  int64_t most = !part.scaling                           ? kMostColumns
                 : Part::changesAlong(part.scales, last) ? part.block[last]
                                                         : part.size;
  span = std::max<int64_t>(std::min(most, part.size), 1);
  width = span <= 32 ? 32 : span <= 64 ? 64 : kMostColumns;
}

Value Writer::chooseScales(TileBuilder &b, Value largest) const {
  return b.named("scales", b.map(largest, [&](Elements x) {
    Value scale = divideExactly(b, b.max(x[0], kLeastMagnitude), b.f32(largestCode(*part.format)));
    return part.scaling == ScaleRule::Pow2 ? roundUpToPowerOfTwo(b, scale) : scale;
  }));
}

void Writer::writeScales(TileBuilder &b, Value scales, const Values &row, Value endRow,
                         Value chunk) const {
  b.map({scales, b.iota(height, 1, row.back())}, [&](Elements x) {
    Values at = row;
    at.back() = endRow ? b.select(b.lt(x[1], endRow), x[1], -1) : x[1];
    at.push_back(chunk);
    b.make<WriteOp>(isByte(part.scaleType) ? encodeExponent(b, x[0]) : x[0], part.scales, at);
    return x[0];
  });
}

Value Writer::encodeTile(TileBuilder &b, Value values, Value scales, const Values &at) const {
  if (scales) {
    Value inverses = b.map(scales, [&](Elements x) { return divideExactly(b, b.f32(1), x[0]); });
    return b.pack(*part.format, b.map({values, scales, inverses}, [&](Elements x) {
      return divideByInverse(b, x[0], x[1], x[2]);
    }));
  }
  auto extent = [&](int64_t axis, int64_t all) {
    return Part::changesAlong(part.scales, axis) ? all : 1;
  };
  scales = b.mapPlaces(at, extent(part.rank() - 2, height), extent(part.rank() - 1, width),
                       [&](const Values &own) { return part.scaleAt(b, own); });
  return b.pack(*part.format,
                b.map({values, scales}, [&](Elements x) { return divideExactly(b, x[0], x[1]); }));
}

void Writer::write(TileBuilder &b, const Values &row, Value endRow, Value chunk,
                   Source source) const {
  Value begin = b.named("begin", b.mul(chunk, span));
  auto valuesAt = [&](Value offset) {
    Value tile = source(b.add(b.add(begin, offset), part.begin), width);
    return part.format ? b.convert(tile, b.getF32Type()) : tile;
  };
  // A block that fits one tile is loaded once.
  Value only = span <= width ? valuesAt(b.i32(0)) : nullptr;
  auto overTiles = [&](ValueRange inits,
                       function_ref<Values(Value tile, Value offset, ValueRange)> body) {
    if (only)
      return body(only, b.i32(0), inits);
    return b.stream(b.i32(llvm::divideCeilSigned(span, width)), inits,
                    [&](Value step, ValueRange carried) {
                      Value offset = b.mul(step, width);
                      return body(valuesAt(offset), offset, carried);
                    });
  };
  Value count = b.min(b.sub(part.size, begin), span), scales;
  if (part.scaling) {
    auto measure = [&](Value tile, Value offset, ValueRange soFar) -> Values {
      Value magnitudes = b.map({tile, b.iota(1, width, offset)}, [&](Elements x) {
        return b.select(b.lt(x[1], count), b.make<math::AbsFOp>(x[0]).getResult(), 0.0);
      });
      return {b.reduce(Combiner::Max, magnitudes, 1, soFar[0])};
    };
    scales = chooseScales(b, overTiles(b.splat(height, 1, 0), measure)[0]);
  }
  if (part.array) {
    Value to = b.slice(part.array, part.rank() - 1, begin, b.add(begin, count));
    if (endRow)
      to = b.slice(to, part.rank() - 2, b.i32(0), endRow);
    overTiles({}, [&](Value tile, Value offset, ValueRange) {
      Values at = row;
      at.push_back(b.add(begin, offset));
      tile = part.format ? encodeTile(b, tile, scales, at) : tile;
      at.back() = offset;
      b.storeTile(tile, to, at);
      return Values();
    });
  }
  // Last, since a cache that is copied onto itself reads its old scale until now.
  if (scales)
    writeScales(b, scales, row, endRow, chunk);
}

void Writer::writeAll(TileBuilder &b, const Values &row, Value endRow, Source source) const {
  b.stream(b.i32(chunks()), {}, [&](Value chunk, ValueRange) {
    write(b, row, endRow, chunk, source);
    return Values();
  });
}

} // namespace raddle

#include "Conversion/RaddleToTile/Experts/Weights.h"

#include "raddle/Dialect/Raddle/IR/Parts.h"

#include <numeric>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

constexpr int64_t kColumnAxis = 1, kDepthAxis = 2;

Weights::Weights(Host &host, GroupedMatmulOp op, BlocksAttr plan)
    : plan(plan), w(host, op.getW()), storage(storageOfWeights(op)),
      separates(plan.getSwapped() && op.getGate() == Gate::Interleaved),
      gateIsSecond(op.getGate() == Gate::Second),
      half(op.getGate() == Gate::First || gateIsSecond ? op.getColumns() / 2 : 0) {
  // A tile of bytes has a multiple of 8 columns.
  if (plan.getDepth() % 16 != 0 &&
      llvm::any_of(w.parts, [](const Part &part) { return part.packed >= 0; }))
    storage = Storage::Elements;
  if (storage == Storage::Plain && separates && (!op.getTransposed() || isStrided(op.getW())))
    storage = Storage::Elements;
  across = storage == Storage::Plain && !op.getTransposed();
  if (!op.getTransposed() && !across)
    w = w.permuted(host, {0, 2, 1});
  if (separates && storage != Storage::Elements)
    for (int64_t first : {0, 1})
      halves.push_back(
          host.slice(w.first(), kColumnAxis, host.i32(first), host.i32(op.getColumns()), 2));
}

ArgumentList Weights::list() {
  ArgumentList all = w.list("w");
  for (Value &view : halves)
    all.emplace_back("w", &view);
  return all;
}

const Part &Weights::partOf(const Strip &strip) const {
  return w.parts[w.parts.size() == 1 ? 0 : gateIsSecond ? 1 - strip.index : strip.index];
}

const Part *Weights::codesOf(const Strip &strip) const {
  return storage == Storage::Codes && partOf(strip).format ? &partOf(strip) : nullptr;
}

Values Weights::placeOf(TileBuilder &b, const Strip &strip, Value i, Value k) const {
  int64_t begin = storage == Storage::Elements ? 0 : partOf(strip).begin;
  return {strip.expert, b.add(b.sub(strip.firstColumn, begin), b.mul(i, spacing())), k};
}

Value Weights::load(TileBuilder &b, const Strip &strip, Value k) const {
  int64_t depth = plan.getDepth();
  if (across)
    return b.loadTile(w.first(), {strip.expert, k, strip.firstColumn}, depth, strip.count);
  if (storage == Storage::Elements) {
    Value values = b.mapPlaces({b.i32(0), k}, strip.count, depth, [&](const Values &at) {
      return w.valueAt(b, placeOf(b, strip, at[0], at[1]));
    });
    return b.convert(values, w.element);
  }
  const Part &part = partOf(strip);
  int64_t each = part.packed < 0 ? 1 : 2;
  Value row = b.div(b.sub(strip.firstColumn, part.begin), spacing());
  return b.loadTile(separates ? halves[strip.index] : part.array,
                    {strip.expert, row, b.div(k, each)}, strip.count, depth / each);
}

int64_t Weights::runOf(const Part &part) const {
  return std::gcd(part.block[kDepthAxis], plan.getDepth());
}

bool Weights::canStartAt(int64_t k) const {
  return hasCodes() && llvm::all_of(w.parts, [&](const Part &part) {
           return part.format && (!part.changesAlong(kDepthAxis) || k % runOf(part) == 0);
         });
}

bool Weights::sharesScale(const Strip &strip) const {
  const Part &part = partOf(strip);
  bool aligned = !separates && (w.parts.size() > 1 || half % strip.count == 0);
  return !Part::changesAlong(part.scales, kColumnAxis) ||
         (aligned && part.block[kColumnAxis] % strip.count == 0);
}

void Weights::prefetchNumbers(TileBuilder &b, const Strip &strip) const {
  const Part *part = codesOf(strip);
  if (!part || part->block[kColumnAxis] != 1 || !Part::changesAlong(part->scales, kColumnAxis) ||
      !Part::changesAlong(part->scales, kDepthAxis) || (separates && strip.index != 0))
    return;
  b.make<PrefetchOp>(part->scales, placeOf(b, strip, b.i32(0), b.i32(0)), strip.count * spacing());
}

Values Weights::readNumbers(TileBuilder &b, const Strip &strip, Value k) const {
  const Part *part = codesOf(strip);
  if (!part)
    return {};
  // If a step has whole blocks, a tile's columns count those, and no element needs a division.
  Part counted = *part;
  int64_t unit =
      runOf(*part) == part->block[kDepthAxis] ? std::exchange(counted.block[kDepthAxis], 1) : 1;
  auto read = [&](Value numbers, function_ref<Value(const Values &)> numberAt) {
    int64_t run = runOf(*part),
            runs = Part::changesAlong(numbers, kDepthAxis) ? plan.getDepth() / run : 1;
    int64_t rows = plan.getFp8() && sharesScale(strip) ? 1 : strip.count;
    int64_t columns = runs == 1 ? 1 : llvm::alignTo(runs, 8);
    bool turned = plan.getFp8() && !plan.getSwapped();
    Values first = {b.i32(0), b.i32(0)};
    first[turned ? 0 : 1] = b.div(k, unit);
    return b.mapPlaces(
        first, turned ? columns : rows, turned ? rows : columns, [&](const Values &at) {
          Value along = at[turned ? 0 : 1];
          return numberAt(placeOf(b, strip, at[turned ? 1 : 0],
                                  unit == run ? along : b.add(k, b.mul(b.sub(along, k), run))));
        });
  };
  Values tiles;
  if (Part::changesAlong(part->scales, kDepthAxis))
    tiles.push_back(b.named("scale_bits", read(part->scales, [&](const Values &at) {
                              return counted.scaleBitsAt(b, at);
                            })));
  if (part->zeros)
    tiles.push_back(b.named(
        "zeros", read(part->zeros, [&](const Values &at) { return counted.zeroAt(b, at); })));
  return tiles;
}

/// Whether every scale of this type is a number of `element`.
static bool holdsExactly(Type element, Type scale) {
  return scale == element || isa<Float8E4M3FNType>(scale) || (isByte(scale) && element.isBF16());
}

Values Weights::convertNumbers(TileBuilder &b, const Strip &strip, ValueRange read) const {
  Values tiles = read;
  const Part *part = codesOf(strip);
  if (part && Part::changesAlong(part->scales, kDepthAxis)) {
    bool narrow = !plan.getFp8() && !w.element.isF64() && holdsExactly(w.element, part->scaleType);
    tiles[0] = b.named("scales", b.map(tiles[0], [&](Elements x) {
      return b.cast(part->scaleOf(b, x[0]), narrow ? w.element : b.getF32Type());
    }));
  }
  if (part && part->zeros)
    tiles.back() = b.map(tiles.back(), [&](Elements x) {
      return b.cast(b.make<arith::SIToFPOp>(b.getF32Type(), x[0]), w.element);
    });
  return tiles;
}

Value Weights::widen(TileBuilder &b, const Strip &strip, Value tile, ValueRange numbers,
                     int64_t first, int64_t count) const {
  const Part *part = codesOf(strip);
  if (!part)
    return tile;
  Value scales = Part::changesAlong(part->scales, kDepthAxis) ? numbers.front() : nullptr;
  return b.named("values", b.unpack(*part->format, tile, w.element, scales,
                                    part->zeros ? numbers.back() : nullptr,
                                    part->changesAlong(kDepthAxis) ? runOf(*part) : 0, first,
                                    plan.getSlice() != 0 ? count : 0, plan.getDealt()));
}

Value Weights::finish(TileBuilder &b, const Strip &strip, Value sums) const {
  const Part *part = codesOf(strip);
  bool scaled = part && Part::changesAlong(part->scales, kDepthAxis);
  if (!part || (scaled && !part->factor))
    return sums;
  Value columns =
      plan.getSwapped() ? b.iota(strip.count, 1, b.i32(0)) : b.iota(1, strip.count, b.i32(0));
  return b.map({sums, columns}, [&](Elements x) {
    Values at = placeOf(b, strip, x[1], b.i32(0));
    Value late = scaled ? part->factorAt(b, at) : part->scaleTimesFactorAt(b, at);
    // Rows outside every group stay 0, whatever the scales are.
    return b.mul(x[0], b.cast(b.select(b.lt(strip.expert, 0), 0.0, late), x[0].getType()));
  });
}

} // namespace raddle

#include "Conversion/RaddleToTile/Attention/Sources.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

/// Loads a tile of an array or of its codes, for a dot that takes `type`.
static Value loadAs(const Kernel &kernel, const Part &part, Type type, Value view, const Values &at,
                    int64_t rows, int64_t columns) {
  Value tile = kernel.b.loadTile(view, at, rows, columns);
  return part.format && !kernel.fp8 ? kernel.b.unpack(*part.format, tile, type) : tile;
}

/// The indices in q of a channel of a tile's row.
static Values queryPlace(const Kernel &kernel, const Item &item, Value row, Value channel) {
  TileBuilder &b = kernel.b;
  return {kernel.problem.ragged ? b.i32(0) : item.sequence.batch, item.headOf(b, row),
          b.add(item.sequence.first, item.queryOf(b, row)), channel};
}

/// The item's queries from `channel` on. `place` is where they lie in q's first part.
static Value loadChannels(const Kernel &kernel, const Item &item, const Place &place,
                          Value channel) {
  TileBuilder &b = kernel.b;
  const Stored &q = kernel.in.q;
  if (kernel.problem.queryStorage != Storage::Elements)
    return b.named("queries", loadAs(kernel, q.parts[0], q.element, place.view, place.at(channel),
                                     kernel.rows, kernel.depth));
  Value values = b.mapPlaces({item.row, channel}, kernel.rows, kernel.depth, [&](const Values &at) {
    return q.valueAt(b, queryPlace(kernel, item, at[0], at[1]));
  });
  return b.named("queries", b.convert(values, q.element));
}

Value loadQueries(const Kernel &kernel, const Item &item) {
  if (kernel.depth < kernel.problem.headDim)
    return nullptr;
  Place place = item.placeIn(kernel, kernel.in.q.first(), /*bounded=*/false);
  return loadChannels(kernel, item, place, kernel.b.i32(0));
}

static bool scalesEachQuery(const Kernel &kernel, const Item &item) {
  const Part &q = kernel.in.q.parts[0];
  return kernel.problem.queryStorage == Storage::Codes &&
         (q.changesAlong(kRow) || (item.fold > 1 && q.changesAlong(kHead)));
}

static bool scalesEachKey(const Kernel &kernel, const Stored &keys, Storage storage) {
  return storage == Storage::Codes && (keys.parts[0].changesAlong(kRow) ||
                                       (kernel.in.pageTable && keys.parts[0].changesAlong(kBatch)));
}

static Value sequenceIndex(const Kernel &kernel, const Item &item) {
  return kernel.in.kvOffsets ? kernel.b.i32(0) : item.sequence.batch;
}

/// The scale that all of the item's keys or values share, or null.
static Value sharedScale(const Kernel &kernel, const Item &item, const Stored &keys,
                         Storage storage) {
  if (storage != Storage::Codes || scalesEachKey(kernel, keys, storage))
    return nullptr;
  TileBuilder &b = kernel.b;
  Values at = {sequenceIndex(kernel, item), item.kvHead, b.i32(0), b.i32(0)};
  return b.cast(keys.parts[0].scaleTimesFactorAt(b, at), kernel.real);
}

static Value queryScale(const Kernel &kernel, const Item &item, Value row) {
  TileBuilder &b = kernel.b;
  return b.cast(kernel.in.q.parts[0].scaleTimesFactorAt(b, queryPlace(kernel, item, row, b.i32(0))),
                kernel.real);
}

Scaling scalingOf(const Kernel &kernel, const Item &item) {
  TileBuilder &b = kernel.b;
  Value more = sharedScale(kernel, item, kernel.in.k, kernel.problem.keyStorage);
  if (kernel.problem.queryStorage == Storage::Codes && !scalesEachQuery(kernel, item)) {
    Value own = queryScale(kernel, item, b.i32(0));
    more = more ? b.mul(more, own) : own;
  }
  Scaling scaling = kernel.scaling;
  if (more)
    scaling.multiply(b, more);
  return scaling;
}

Cache::Cache(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk)
    : kernel(kernel), item(item), k{kernel.in.k, kernel.problem.keyStorage},
      v{kernel.in.v, kernel.problem.valueStorage},
      matrix{sequenceIndex(kernel, item), item.kvHead} {
  // An invariant block may start before the first key that its rows see.
  bool startsEarly = kernel.problem.invariant && item.partition && sequence.hidesBehind();
  if (kernel.problem.cached || startsEarly) {
    firstSlot = walk.firstSeen;
    endSlot = sequence.length;
  }
  TileBuilder &b = kernel.b;
  for (auto [side, name] : {std::pair(&k, "live_k"), std::pair(&v, "live_v")})
    for (const Part &part : side->stored.parts)
      side->live.push_back(endSlot ? b.named(name, b.rows(part.array, matrix, firstSlot, endSlot,
                                                          kernel.in.pageTable))
                                   : part.array);
  if (endSlot)
    matrix.clear();
}

Values Cache::placeOf(Value slot, Value channel) const {
  TileBuilder &b = kernel.b;
  Value sequence = sequenceIndex(kernel, item);
  if (!kernel.in.pageTable)
    return {sequence, item.kvHead, slot, channel};
  int64_t size = *kernel.problem.pageSize;
  Value page = b.make<ReadOp>(kernel.in.pageTable, Values{sequence, b.div(slot, size)});
  return {b.narrow(page), item.kvHead, b.rem(slot, size), channel};
}

Value Cache::ifLive(Value slot, Value value) const {
  TileBuilder &b = kernel.b;
  return endSlot ? b.select(b.bitAnd(b.le(firstSlot, slot), b.lt(slot, endSlot)), value, 0.0)
                 : value;
}

Value Cache::load(const Side &side, Type type, Value key, Value channel, int64_t channels) const {
  TileBuilder &b = kernel.b;
  auto inLive = [&](Value slot, Value column) {
    Values at = matrix;
    at.append({slot, column});
    return at;
  };
  const auto &parts = side.stored.parts;
  if (side.storage != Storage::Elements)
    return loadAs(kernel, parts[0], type, side.live[0], inLive(key, channel), kernel.keys,
                  channels);
  Value values = b.mapPlaces({key, channel}, kernel.keys, channels, [&](const Values &own) {
    auto valueIn = [&](size_t part, const Values &at) {
      // It is the live view that reports a page which does not exist.
      Value element = b.make<ReadOp>(side.live[part], inLive(own[0], at.back()));
      return parts[part].valueAt(b, at, kernel.real, element);
    };
    return ifLive(own[0], side.stored.select(b, placeOf(own[0], own[1]), kernel.real, valueIn));
  });
  return b.convert(values, type);
}

Value Cache::multiply(Value queries, Value key) const {
  TileBuilder &b = kernel.b;
  auto loadKeys = [&](Value first) {
    return b.named("keys", load(k, k.stored.element, key, first, kernel.depth));
  };
  if (queries)
    return b.dotTransposed(queries, loadKeys(b.i32(0)));
  Place place = item.placeIn(kernel, kernel.in.q.first(), /*bounded=*/false);
  return b.stream(b.i32(llvm::divideCeil(kernel.problem.headDim, kernel.depth)),
                  b.splat(kernel.rows, kernel.keys, 0, kernel.real),
                  [&](Value step, ValueRange sums) -> Values {
                    Value first = b.mul(step, kernel.depth);
                    Value some = loadChannels(kernel, item, place, first);
                    return {b.dotTransposed(some, loadKeys(first), sums[0])};
                  })[0];
}

Value Cache::scaleAt(const Side &side, Value slot) const {
  TileBuilder &b = kernel.b;
  Value scale = side.stored.parts[0].scaleTimesFactorAt(b, placeOf(slot, b.i32(0)));
  return ifLive(slot, b.cast(scale, kernel.real));
}

Value Cache::scaleProducts(Value products, Value key) const {
  TileBuilder &b = kernel.b;
  bool byQuery = scalesEachQuery(kernel, item), byKey = scalesEachKey(kernel, k.stored, k.storage);
  if (!byQuery && !byKey)
    return products;
  Values inputs = {products, b.iota(kernel.rows, 1, item.row), b.iota(1, kernel.keys, key)};
  return b.named("scaled", b.map(inputs, [&](Elements x) {
    Value product = byQuery ? b.mul(x[0], queryScale(kernel, item, x[1])) : x[0];
    return byKey ? b.mul(product, scaleAt(k, x[2])) : product;
  }));
}

Type Cache::valueType() const {
  if (kernel.fp8)
    return kernel.b.getI8Type();
  // Codes widen to f16 in a quarter of the instructions that bf16 takes.
  return v.storage == Storage::Codes && v.stored.element.isBF16() ? kernel.b.getF16Type()
                                                                  : v.stored.element;
}

Value Cache::loadValues(Value key) const {
  return kernel.b.named("values", load(v, valueType(), key, item.channel, kernel.width));
}

bool Cache::scalesWeights() const { return scalesEachKey(kernel, v.stored, v.storage); }

Value Cache::scaleWeights(Value weights, Value key) const {
  TileBuilder &b = kernel.b;
  Values inputs = {weights, b.iota(kernel.rows, 1, item.row), b.iota(1, kernel.keys, key)};
  return b.named("scaled_weights",
                 b.map(inputs, [&](Elements x) { return b.mul(x[0], scaleAt(v, x[2])); }));
}

Value Cache::valueScale() const { return sharedScale(kernel, item, v.stored, v.storage); }

} // namespace raddle

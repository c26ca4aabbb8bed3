#include "Conversion/RaddleToTile/Attention/Sources.h"

#include "Conversion/RaddleToTile/Attention/CodePairs.h"
#include "Conversion/Support/Codes.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

/// Makes a tile of an array or of its codes fit a dot that takes `type`.
static Value widened(const Kernel &kernel, const Part &part, Type type, Value tile) {
  return part.format && !kernel.fp8 ? kernel.b.unpack(*part.format, tile, type) : tile;
}

static bool comesInParts(const Kernel &kernel, Storage storage) {
  return kernel.parts && storage == Storage::Elements;
}

/// The channel at which each tile of q or k starts, and then the end of the last one's padding.
static SmallVector<int64_t> edgesOf(const Kernel &kernel, const Stored &heads, Storage storage) {
  SmallVector<int64_t> edges = {0};
  if (comesInParts(kernel, storage))
    edges = llvm::map_to_vector(heads.parts, [](const Part &part) { return part.begin; });
  edges.push_back(kernel.depth);
  return edges;
}

/// The indices in q of a channel of a tile's row.
static Values queryPlace(const Kernel &kernel, const Item &item, Value row, Value channel) {
  TileBuilder &b = kernel.b;
  return {kernel.problem.ragged ? b.i32(0) : item.sequence.batch, item.headOf(b, row),
          b.add(item.sequence.first, item.queryOf(b, row)), channel};
}

/// Where the item's tile lies in q's first part. TMA cannot load folded rows, but those of a single
/// query are a matrix.
static Place placeOfQueries(const Kernel &kernel, const Item &item) {
  TileBuilder &b = kernel.b;
  if (!kernel.in.queryHeads)
    return item.placeIn(kernel, kernel.in.q.first(), /*bounded=*/false);
  return {kernel.in.queryHeads,
          {kernel.problem.ragged ? b.i32(0) : item.sequence.batch, item.sequence.first,
           b.add(item.head, item.row)}};
}

/// Whether bf16 queries become f16, to which codes widen in a fifth of the instructions.
static bool narrowsQueries(const Kernel &kernel) {
  return kernel.problem.narrowsQueries() && kernel.depth >= kernel.problem.headDim &&
         !kernel.shared && !kernel.halves && kernel.kind != KernelKind::Products;
}

/// The item's queries from `channel` on. `place` is where they lie in q's first part.
static Value loadChannels(const Kernel &kernel, const Item &item, const Place &place,
                          Value channel) {
  TileBuilder &b = kernel.b;
  const Stored &q = kernel.in.q;
  // No dot reads queries that are narrowed, so only this gives them a ring.
  bool ahead = kernel.prefetch && !kernel.fp8 && narrowsQueries(kernel);
  if (kernel.problem.queryStorage != Storage::Elements)
    return b.named("queries", widened(kernel, q.parts[0], q.element,
                                      b.loadTile(place.view, place.at(channel), kernel.rows,
                                                 kernel.depth, ahead)));
  Value values = b.mapPlaces({item.row, channel}, kernel.rows, kernel.depth, [&](const Values &at) {
    return q.valueAt(b, queryPlace(kernel, item, at[0], at[1]));
  });
  return b.named("queries", b.convert(values, q.element));
}

/// A power of two brings each row's largest element near the top of f16, or of a pair of codes.
/// Elements down to 2^-30 of it then keep all their bits, or in a pair those down to 2^-9.
static Queries narrowQueries(const Kernel &kernel, Value tile) {
  TileBuilder &b = kernel.b;
  Value singles = b.convert(tile, b.getF32Type());
  Value sizes = b.map(singles, [&](Elements x) -> Value { return b.make<math::AbsFOp>(x[0]); });
  double top = kernel.fp8 || kernel.paired ? 0x1p8 : 0x1p15;
  Value units = b.named("units", b.map(b.reduce(Combiner::Max, sizes, 1), [&](Elements x) {
    return roundUpToPowerOfTwo(b, b.max(b.mul(x[0], 1 / top), 0x1p-126));
  }));
  Value inverses = b.map(units, [&](Elements x) { return b.div(1.0, x[0]); });
  Value scaled = b.times(singles, inverses);
  if (kernel.fp8)
    return {{pairCodes(b, scaled)}, units};
  if (kernel.paired) {
    auto [leading, rest] = splitBits(b, scaled);
    // A sum of FP8 products keeps few bits, so the small ones come first.
    return {{b.pack(CodeFormat::E4M3, rest), b.pack(CodeFormat::E4M3, leading)}, units};
  }
  Value narrowed = b.named("narrowed", b.convert(scaled, b.getF16Type()));
  // Overlapped dots and wide heads leave no registers for it, and a GPU takes columns from shared
  // memory.
  if (kernel.overlap || kernel.depth > 128)
    narrowed = b.make<ColumnsOp>(narrowed.getType(), narrowed, 0, false);
  return {{narrowed}, units};
}

static Values loadQueryTiles(const Kernel &kernel, const Item &item) {
  TileBuilder &b = kernel.b;
  const Stored &q = kernel.in.q;
  if (kernel.depth < kernel.problem.headDim)
    return {};
  if (!comesInParts(kernel, kernel.problem.queryStorage))
    return {loadChannels(kernel, item, placeOfQueries(kernel, item), b.i32(0))};
  SmallVector<int64_t> edges = edgesOf(kernel, q, kernel.problem.queryStorage);
  Values tiles;
  for (auto [i, part] : llvm::enumerate(q.parts)) {
    Place place = item.placeIn(kernel, part.array, /*bounded=*/false);
    tiles.push_back(b.named("queries", b.loadTile(place.view, place.at(b.i32(0)), kernel.rows,
                                                  edges[i + 1] - edges[i])));
  }
  return tiles;
}

/// The consumers load such queries themselves, and would wait for memory at each item's start.
static void prefetchQueries(const Kernel &kernel, const Item &item) {
  constexpr int64_t kMostRows = 8;
  TileBuilder &b = kernel.b;
  for (int64_t row = 0; row < std::min(item.fold, kMostRows); ++row)
    b.make<PrefetchOp>(kernel.in.q.first(),
                       queryPlace(kernel, item, b.add(item.row, row), b.i32(0)), 1);
}

Queries loadQueries(const Kernel &kernel, const Item &item) {
  if (kernel.pairsCodes())
    prefetchQueries(kernel, item);
  Values tiles = loadQueryTiles(kernel, item);
  return narrowsQueries(kernel) || kernel.pairsCodes() ? narrowQueries(kernel, tiles[0])
                                                       : Queries{tiles, nullptr};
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

static Slots slotsOf(const Kernel &kernel, const Item &item, const Sequence &sequence,
                     const Walk &walk) {
  const AttentionArguments &in = kernel.in;
  Slots slots = {sequenceIndex(kernel, item), item.kvHead, in.pageTable,
                 kernel.problem.pageSize.value_or(0)};
  // An invariant or a listed block may start before the first key that its rows see.
  bool startsEarly =
      (kernel.problem.allQueries || (kernel.problem.invariant && item.partition) || item.listed) &&
      sequence.hidesBehind();
  if (kernel.gathers()) {
    slots.begin = kernel.b.i32(0);
    slots.end = item.listed->length;
    slots.lists = in.pageTable ? in.lists.places : in.lists.numbers;
    slots.list = item.listed->list;
  } else if (kernel.problem.cached || startsEarly) {
    slots.begin = walk.firstSeen;
    slots.end = sequence.length;
  }
  return slots;
}

Cache::Cache(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk)
    : kernel(kernel), item(item), slots(slotsOf(kernel, item, sequence, walk)),
      k(kernel.b, kernel.in.k, slots, "live_k"), v(kernel.b, kernel.in.v, slots, "live_v") {}

Value Cache::load(const SlotReader &side, Storage storage, Type type, Value key, Value channel,
                  int64_t channels) const {
  if (storage == Storage::Elements)
    return kernel.b.convert(side.loadElements(kernel.real, key, channel, kernel.keys, channels),
                            type);
  return widened(kernel, side.stored.parts[0], type,
                 side.loadPart(0, key, channel, kernel.keys, channels));
}

SmallVector<int64_t> Cache::keyChannels() const {
  if (kernel.depth < kernel.problem.headDim)
    return {};
  SmallVector<int64_t> edges = edgesOf(kernel, k.stored, kernel.problem.keyStorage), channels;
  for (size_t i = 0; i + 1 < edges.size(); ++i)
    channels.push_back(edges[i + 1] - edges[i]);
  if (kernel.shared)
    channels[0] = std::max(channels[0], kernel.width * (kernel.halves ? 2 : 1));
  return channels;
}

/// The channels that share a scale, or 0 if all do.
static int64_t runOf(const Part &part) {
  return part.changesAlong(kChannel) ? part.block[kChannel] : 0;
}

Value Cache::readScales(Value key) const {
  TileBuilder &b = kernel.b;
  SmallVector<int64_t> channels = keyChannels();
  if (channels.empty() || !comesInParts(kernel, kernel.problem.keyStorage) ||
      !k.stored.parts[0].format)
    return nullptr;
  int64_t run = runOf(k.stored.parts[0]);
  int64_t runs = run == 0 ? 1 : Numbers::ceilDiv(channels[0], 8 * run) * 8;
  return b.named("scales", b.mapPlaces({key, b.i32(0)}, kernel.keys, runs, [&](const Values &at) {
    return k.anyScaleAt(b.getF32Type(), at[0], b.mul(at[1], run));
  }));
}

Value Cache::loadPart(size_t part, Value key, int64_t channels, Value scales) const {
  TileBuilder &b = kernel.b;
  const Part &own = k.stored.parts[part];
  if (!own.format)
    return k.loadPart(part, key, b.i32(0), kernel.keys, channels);
  Value live = b.map({scales ? scales : readScales(key), b.iota(kernel.keys, 1, key)},
                     [&](Elements x) { return k.ifLive(x[1], x[0]); });
  return b.unpack(*own.format, k.loadPart(part, key, b.i32(0), kernel.keys, channels),
                  k.stored.element, b.named("live_scales", live), nullptr, runOf(own));
}

Values Cache::loadKeys(Value key, Value scales) const {
  TileBuilder &b = kernel.b;
  if (kernel.paired)
    return {b.named("keys", k.loadPart(0, key, b.i32(0), kernel.keys, kernel.depth))};
  Storage storage = kernel.problem.keyStorage;
  Type type = narrowsQueries(kernel) ? b.getF16Type() : k.stored.element;
  Values tiles;
  for (auto [i, channels] : llvm::enumerate(keyChannels()))
    tiles.push_back(b.named("keys", comesInParts(kernel, storage)
                                        ? loadPart(i, key, channels, scales)
                                        : load(k, storage, type, key, b.i32(0), channels)));
  return tiles;
}

/// A dot for each run of channels that lies in one tile of q and in one of k.
static Value multiplyParts(const Kernel &kernel, const Values &queries, const Values &keys) {
  TileBuilder &b = kernel.b;
  SmallVector<int64_t> ofQueries = edgesOf(kernel, kernel.in.q, kernel.problem.queryStorage),
                       ofKeys = edgesOf(kernel, kernel.in.k, kernel.problem.keyStorage);
  Value sums;
  for (size_t i = 0, j = 0; i < queries.size();) {
    int64_t begin = std::max(ofQueries[i], ofKeys[j]),
            end = std::min(ofQueries[i + 1], ofKeys[j + 1]);
    Value left = b.columns(queries[i], begin - ofQueries[i], end - begin);
    sums = b.dotTransposed(left, b.columns(keys[j], begin - ofKeys[j], end - begin), sums);
    i += end == ofQueries[i + 1] ? 1 : 0;
    j += end == ofKeys[j + 1] ? 1 : 0;
  }
  return sums;
}

Value Cache::multiply(const Queries &queries, const Values &keys, Value key) const {
  TileBuilder &b = kernel.b;
  const AttentionProblem &problem = kernel.problem;
  if (keys.empty()) {
    Place place = placeOfQueries(kernel, item);
    auto addChannels = [&](Value step, ValueRange sums) -> Values {
      Value first = b.mul(step, kernel.depth), some = loadChannels(kernel, item, place, first);
      Value tile = load(k, problem.keyStorage, k.stored.element, key, first, kernel.depth);
      return {b.dotTransposed(some, b.named("keys", tile), sums[0])};
    };
    return b.stream(b.i32(llvm::divideCeil(problem.headDim, kernel.depth)),
                    b.splat(kernel.rows, kernel.keys, 0, kernel.real), addChannels)[0];
  }
  Value sums = kernel.paired ? b.dotTransposed(queries.tiles[1], keys[0],
                                               b.dotTransposed(queries.tiles[0], keys[0], nullptr))
                             : multiplyParts(kernel, queries.tiles, keys);
  if (kernel.pairsCodes())
    sums = joinPairs(b, sums);
  if (!queries.units || queries.lateUnits(kernel))
    return sums;
  return b.times(sums, queries.units);
}

Value Cache::scaleProducts(Value products, Value key) const {
  TileBuilder &b = kernel.b;
  bool byQuery = scalesEachQuery(kernel, item),
       byKey = scalesEachKey(kernel, k.stored, kernel.problem.keyStorage);
  if (!byQuery && !byKey)
    return products;
  Values inputs = {products, b.iota(kernel.rows, 1, item.row), b.iota(1, kernel.keys, key)};
  return b.named("scaled", b.map(inputs, [&](Elements x) {
    Value product = byQuery ? b.mul(x[0], queryScale(kernel, item, x[1])) : x[0];
    return byKey ? b.mul(product, k.scaleAt(kernel.real, x[2], b.i32(0))) : product;
  }));
}

Type Cache::valueType() const {
  if (kernel.fp8)
    return kernel.b.getI8Type();
  // Codes widen to f16 in a quarter of the instructions that bf16 takes. Wide values keep the keys'
  // type, so that they give the same bits whether or not they share the keys' tile.
  bool asF16 = kernel.problem.valueStorage == Storage::Codes && v.stored.element.isBF16() &&
               !kernel.shared && kernel.problem.valueDim <= 256;
  return asF16 ? kernel.b.getF16Type() : v.stored.element;
}

Value Cache::loadValues(const Values &keys, Value key) const {
  TileBuilder &b = kernel.b;
  Value tile = kernel.shared ? keys[0]
                             : load(v, kernel.problem.valueStorage, valueType(), key,
                                    kernel.halves ? b.i32(0) : item.channel,
                                    kernel.width * (kernel.halves ? 2 : 1));
  Value own = b.columns(tile, 0, kernel.width, kernel.halves);
  return kernel.shared && own == tile ? own : b.named("values", own);
}

bool Cache::scalesWeights() const {
  return scalesEachKey(kernel, v.stored, kernel.problem.valueStorage);
}

Value Cache::scaleWeights(Value weights, Value key) const {
  TileBuilder &b = kernel.b;
  Values inputs = {weights, b.iota(kernel.rows, 1, item.row), b.iota(1, kernel.keys, key)};
  return b.named("scaled_weights", b.map(inputs, [&](Elements x) {
    return b.mul(x[0], v.scaleAt(kernel.real, x[2], b.i32(0)));
  }));
}

Value Cache::valueScale() const {
  return sharedScale(kernel, item, v.stored, kernel.problem.valueStorage);
}

} // namespace raddle

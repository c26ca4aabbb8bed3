// The attention kernel: an online softmax over streamed blocks of keys, put together from its five
// parts. They are Items, Walks, Sources, Scores and Softmax, each in the file of that name.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "Conversion/RaddleToTile/Attention/Scores.h"
#include "Conversion/RaddleToTile/Attention/Softmax.h"
#include "Conversion/RaddleToTile/Attention/Sources.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// Gives `q.k` from a key on, and takes what `Cache::loadKeys` gave for that.
using ProductsOf = function_ref<Value(const Values &, Value)>;

/// Runs the online softmax over a walk's keys. `units` is null, or the queries' `lateUnits`.
static Softmax takeSteps(const Kernel &kernel, const Walk &walk, const Cache &cache,
                         const Scorer &scorer, Value units, ProductsOf productsOf) {
  TileBuilder &b = kernel.b;
  Softmax empty = Softmax::start(kernel, cache);
  Values state = empty.tiles();
  // Each step reads for the next: its entry of the map, or else the scales of its keys.
  Value firstScales = walk.mapRow || kernel.kind == KernelKind::Composed
                          ? nullptr
                          : cache.readScales(walk.firstKey);
  if (walk.mapRow)
    state.push_back(walk.entryOf(kernel, b.i32(0)));
  else if (firstScales)
    state.push_back(firstScales);
  state = b.stream(walk.steps, state, [&](Value step, ValueRange carried) {
    KeyBlock loaded = walk.blockOf(kernel, step, walk.entryOf(kernel, step));
    Values keys = kernel.kind == KernelKind::Composed
                      ? Values()
                      : cache.loadKeys(loaded.key, firstScales ? carried.back() : nullptr);
    Softmax softmax = empty.with(carried);
    auto readNextEntry = [&]() -> Value {
      return walk.mapRow ? b.named("next_entry", walk.entryOf(kernel, b.add(step, 1))) : nullptr;
    };
    // Only tiles can leave a lead.
    Value nextEntry = kernel.halves ? readNextEntry() : nullptr;
    Weights weights = softmax.weighOnce(kernel, cache, [&] {
      Value products = b.named("scores", productsOf(keys, loaded.key));
      // Only the loads use the entry that this step read, and on a GPU they run ahead. The scores
      // use one from the step before, so that the first dot need not wait for memory.
      KeyBlock scored = walk.mapRow ? walk.blockOf(kernel, step, carried.back()) : loaded;
      if (kernel.kind != KernelKind::Composed)
        products = cache.scaleProducts(products, scored.key);
      Value scores = scorer.score(products, scored, loaded.key);
      nextEntry = nextEntry ? nextEntry : readNextEntry();
      Weights own = softmax.weigh(kernel, cache, scores, units, scored.key);
      return Weights{scorer.drop(own.ofKeys, scored.key), own.decay};
    });
    // They come during the second dot, and take no registers during the softmax.
    Value nextScales = firstScales ? cache.readScales(b.add(loaded.key, kernel.keys)) : nullptr;
    softmax.add(kernel, cache, weights, [&] { return cache.loadValues(keys, loaded.key); });
    Values next = softmax.tiles();
    if (nextEntry || nextScales)
      next.push_back(nextEntry ? nextEntry : nextScales);
    return next;
  });
  // The second half needs the rows' totals only now, so they are not handed over at each step.
  if (kernel.halves) {
    auto ofRows = ArrayRef(state).slice(1, empty.tiles().size() - 1);
    llvm::copy(b.lead([&] { return Values(ofRows); }), state.begin() + 1);
  }
  return empty.with(state);
}

static void attend(const Kernel &kernel, const Item &item, const Sequence &sequence,
                   const Walk &walk, const Cache &cache, Value units, ProductsOf productsOf) {
  TileBuilder &b = kernel.b;
  Scorer scorer(kernel, item, sequence, walk);
  Value valueScale = cache.valueScale();
  if (Value boost = kernel.in.dropout.boost)
    valueScale = valueScale ? b.mul(valueScale, boost) : boost;
  auto over = [&](const Walk &own) {
    return takeSteps(kernel, own, cache, scorer, units, productsOf);
  };
  if (!kernel.problem.allQueries)
    return over(walk).finish(kernel, item, valueScale);
  PartitionRun run = partitionsOf(kernel, item, sequence, walk);
  Values joined = Joined::start(b, kernel.rows, kernel.width, kernel.real).tiles();
  joined = b.stream(run.count, joined, [&](Value index, ValueRange earlier) {
    Softmax own = over(cutByPosition(kernel, sequence, walk, b.add(run.first, index)));
    return Joined::from(earlier).with(b, own.close(kernel, valueScale)).tiles();
  });
  storeJoined(kernel, item, Joined::from(joined));
}

/// The work of one item. On the composed route, `ownTile` is its place in the array of products.
static void compute(Kernel kernel, Value block, Value channel, Value ownTile = nullptr) {
  TileBuilder &b = kernel.b;
  Item item = locate(kernel, block, channel);
  Queries queries = kernel.kind == KernelKind::Composed ? Queries() : loadQueries(kernel, item);
  Sequence sequence(b, kernel.op, kernel.in, item.listed ? item.listed->token.rows : item.sequence);
  Walk walk = walkKeys(kernel, item, sequence);
  Cache cache(kernel, item, sequence, walk);
  kernel.scaling = scalingOf(kernel, item);

  Value stored = kernel.in.products.array;
  auto placeOf = [&](Value key) -> Values {
    return {ownTile, b.min(item.row, 0), b.sub(key, walk.firstKey)};
  };
  if (kernel.kind == KernelKind::Products) {
    b.stream(walk.steps, {}, [&](Value step, ValueRange) {
      Value key = walk.blockOf(kernel, step, walk.entryOf(kernel, step)).key;
      Value products = cache.multiply(queries, cache.loadKeys(key), key);
      b.storeTile(cache.scaleProducts(products, key), stored, placeOf(key));
      return Values();
    });
    return;
  }
  attend(kernel, item, sequence, walk, cache, queries.lateUnits(kernel),
         [&](const Values &keys, Value key) {
           return kernel.kind == KernelKind::Composed
                      ? b.loadTile(stored, placeOf(key), kernel.rows, kernel.keys)
                      : cache.multiply(queries, keys, key);
         });
}

void buildAttention(const Kernel &kernel) {
  TileBuilder &b = kernel.b;
  bool composes = kernel.kind == KernelKind::Products || kernel.kind == KernelKind::Composed;
  Value queue = kernel.in.work.queue;
  int64_t chunks = kernel.chunks;
  auto work = [&](Value number) {
    // The items that share a block of rows, each with some channels of the values, are adjacent.
    int64_t each = kernel.kind == KernelKind::Products ? 1 : chunks;
    Value chunk = kernel.halves ? b.make<HalfOp>() : b.rem(number, each);
    Value channel = b.mul(chunk, kernel.width), tile = b.div(number, each);
    if (!composes)
      return compute(kernel, tile, channel);
    // The composed route takes the queue's items in several launches, so it checks the end itself.
    Value block = b.add(tile, kernel.in.products.firstTile);
    auto run = [&] { compute(kernel, block, channel, tile); };
    if (!queue)
      return run();
    b.when(b.lt(block, b.div(b.make<ReadOp>(queue, b.i32(0)).getValue(), chunks)), run);
  };
  b.forWork(work, composes ? nullptr : queue);
}

} // namespace raddle

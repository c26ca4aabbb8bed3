#include "Conversion/RaddleToTile/Attention/Sources.h"

using namespace mlir;

namespace raddle {

Value loadQueries(const Kernel &kernel, const Item &item) {
  if (kernel.depth < kernel.problem.headDim)
    return nullptr;
  TileBuilder &b = kernel.b;
  Place place = item.placeIn(kernel, kernel.in.q, /*bounded=*/false);
  return b.named("queries", b.loadTile(place.view, place.at(b.i32(0)), kernel.rows, kernel.depth));
}

Cache::Cache(const Kernel &kernel, const Item &item, const Sequence &sequence, const Walk &walk)
    : kernel(kernel), item(item), k(kernel.in.k), v(kernel.in.v),
      matrix{kernel.in.kvOffsets ? kernel.b.i32(0) : item.sequence.batch, item.kvHead} {
  // An invariant block may start before the first key that its rows see.
  bool startsEarly = kernel.problem.invariant && item.partition && sequence.hidesBehind();
  if (!kernel.problem.cached && !startsEarly)
    return;
  TileBuilder &b = kernel.b;
  k = b.named("live_k", b.rows(k, matrix, walk.firstSeen, sequence.length, kernel.in.pageTable));
  v = b.named("live_v", b.rows(v, matrix, walk.firstSeen, sequence.length, kernel.in.pageTable));
  matrix.clear();
}

Value Cache::load(Value view, Value key, Value channel, int64_t channels) const {
  Values at = matrix;
  at.append({key, channel});
  return kernel.b.loadTile(view, at, kernel.keys, channels);
}

Value Cache::multiply(Value queries, Value key) const {
  TileBuilder &b = kernel.b;
  auto loadKeys = [&](Value first) { return b.named("keys", load(k, key, first, kernel.depth)); };
  if (queries)
    return b.dotTransposed(queries, loadKeys(b.i32(0)));
  Place place = item.placeIn(kernel, kernel.in.q, /*bounded=*/false);
  return b.stream(b.i32(llvm::divideCeil(kernel.problem.headDim, kernel.depth)),
                  b.splat(kernel.rows, kernel.keys, 0, kernel.real),
                  [&](Value step, ValueRange sums) -> Values {
                    Value first = b.mul(step, kernel.depth);
                    Value some = b.named("queries", b.loadTile(place.view, place.at(first),
                                                               kernel.rows, kernel.depth));
                    return {b.dotTransposed(some, loadKeys(first), sums[0])};
                  })[0];
}

Value Cache::loadValues(Value key) const {
  return kernel.b.named("values", load(v, key, item.channel, kernel.width));
}

} // namespace raddle

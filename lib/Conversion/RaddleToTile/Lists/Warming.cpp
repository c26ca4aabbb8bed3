#include "Conversion/RaddleToTile/Lists/Warming.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// The keys that one item takes, each in one KV head.
constexpr int64_t kWarmedKeys = 64;

/// What lies outside an array is not fetched, so a bad entry need only stay bad.
static Value bounded(TileBuilder &b, Value index) { return b.clamp(index, -1, RADDLE_MAX_AXIS); }

void Warmed::fetch(TileBuilder &b, const AttentionProblem &problem, Value batch, Value head,
                   Value slot) const {
  if (problem.pageSize) {
    batch = b.narrow(bounded(b, b.readIndex(pageTable, {batch, b.div(slot, *problem.pageSize)})));
    slot = b.rem(slot, *problem.pageSize);
  }
  for (Value array : arrays)
    b.make<PrefetchOp>(array, Values{batch, head, slot, b.i32(0)}, 1);
}

bool warmsKeys(AttentionOp op, const AttentionProblem &problem, const Listing &listing) {
  return problem.given.split && listing.tiling.prefetch && !listing.gathers() && !problem.ragged &&
         !problem.raggedKeys && !op.getKvStarts() && listing.groups == problem.kvHeads &&
         listing.list.heads != 0;
}

Value countWarming(Host &host, const AttentionProblem &problem, Value lists, Value entries) {
  int64_t all = problem.given.split->multiprocessors, most = all * kWarmedKeys;
  int64_t each =
      std::min(Numbers::mul(problem.list->block, problem.kvHeads / problem.list->heads), most);
  Value keys = host.mul(host.mul(host.min(lists, all), host.min(entries, most)), each);
  return host.min(host.ceilDiv(keys, kWarmedKeys), host.max(host.sub(all, lists), 0));
}

void buildWarming(TileBuilder &b, const AttentionProblem &problem, const Listing &listing,
                  const SortingArguments &in, Value item) {
  b.forSteps(b.i32(kWarmedKeys), [&](Value step) {
    // All lists' first entries come before any second one.
    Value entry = b.add(b.mul(item, kWarmedKeys), step);
    auto next = [&](Term count) { return b.takeCoordinate(entry, count); };
    Value within = next(listing.list.block), head = next(problem.kvHeads);
    Value query = next(b.max(b.dim(in.indices, kRow), 1)),
          batch = next(b.max(b.dim(in.indices, kBatch), 1));
    Value block = b.readIndex(
        in.indices, {batch, b.div(head, problem.kvHeads / listing.list.heads), query, entry});
    Value slot = b.add(b.mul(bounded(b, block), listing.list.block), b.wide(within));
    Warmed{in.warmed, in.pageTable}.fetch(b, problem, batch, head, b.narrow(bounded(b, slot)));
  });
}

} // namespace raddle

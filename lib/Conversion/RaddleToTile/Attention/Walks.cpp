#include "Conversion/RaddleToTile/Attention/Walks.h"

#include "raddle/Routing/Work.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// A word of a row of the block map, or `otherwise` in a call that builds none.
static Value readMap(const Kernel &kernel, Value row, Value column, Term otherwise) {
  TileBuilder &b = kernel.b;
  const BlockMap &map = kernel.in.map;
  Value word = b.make<ReadOp>(map.entries, Values{row, column});
  return map.mayBeEmpty ? b.select(b.gt(b.dim(map.entries, 0), 0), word, otherwise) : word;
}

/// The first position of an invariant partition.
static Value startOf(const Kernel &kernel, Value partition) {
  TileBuilder &b = kernel.b;
  Value doublings = b.max(b.sub(b.div(partition, kInvariantsPerWidth), 1), 0);
  return b.mul(b.shiftLeft(b.sub(partition, b.mul(doublings, kInvariantsPerWidth)), doublings),
               invariantWidthOf(kernel.problem));
}

/// Invariant partitions and their blocks start at fixed positions, whatever the rows see.
Walk cutByPosition(const Kernel &kernel, const Sequence &sequence, Walk walk, Value partition) {
  TileBuilder &b = kernel.b;
  Value firstSlot = sequence.firstSlot;
  auto slotOf = [&](Value number) { return b.add(firstSlot, startOf(kernel, number)); };
  Value begin = b.max(walk.firstSeen, slotOf(partition)),
        end = b.min(walk.end, slotOf(b.add(partition, 1)));
  walk.firstKey =
      b.select(b.lt(begin, end), b.sub(begin, b.rem(b.sub(begin, firstSlot), kernel.keys)), end);
  walk.steps = b.ceilDiv(b.sub(end, walk.firstKey), kernel.keys);
  return walk;
}

PartitionRun partitionsOf(const Kernel &kernel, const Item &item, const Sequence &sequence,
                          const Walk &walk) {
  TileBuilder &b = kernel.b;
  auto partOf = [&](Value slot) {
    return b.narrow(invariantPartOf(b, b.wide(b.sub(slot, sequence.firstSlot)),
                                    invariantWidthOf(kernel.problem)));
  };
  Value first = partOf(walk.firstSeen), last = partOf(b.max(b.sub(walk.end, 1), walk.firstSeen));
  Value count = b.add(b.sub(last, first), 1);
  if (item.partition) {
    Value whole = b.eq(item.partition->count, 1);
    first = b.select(whole, first, b.add(item.partition->cuts.first, item.partition->index));
    count = b.select(whole, count, 1);
  }
  return {b.named("first_partition", first), b.named("partitions", count)};
}

/// Other partitions share the steps evenly, unless the device has planned their cuts.
static void cutBySteps(const Kernel &kernel, const Partition &partition, Walk &walk) {
  TileBuilder &b = kernel.b;
  Value each = b.ceilDiv(walk.steps, partition.count);
  // The host knows a list's length only with its repeats, which must not change the cuts.
  if (kernel.listing && !kernel.problem.partitions)
    each = b.select(b.lt(walk.steps, kLeastStepsToSplit), walk.steps, each);
  Value before = b.mul(partition.index, each);
  // The plan does not know how many steps a block map leaves.
  if (!kernel.listing && !walk.mapRow && kernel.problem.balances()) {
    const Cuts &cuts = partition.cuts;
    Value even = b.eq(cuts.each, 0), isFirst = b.eq(partition.index, 0);
    Value end = b.add(cuts.first, b.mul(partition.index, cuts.each));
    before = b.select(b.bitOr(even, isFirst), before, b.sub(end, cuts.each));
    each = b.select(b.eq(b.add(partition.index, 1), partition.count), walk.steps,
                    b.select(even, each, b.sub(end, before)));
  }
  before = b.min(before, walk.steps);
  walk.steps = b.min(each, b.sub(walk.steps, before));
  if (walk.mapRow)
    walk.firstStep = before;
  else
    walk.firstKey = b.add(walk.firstKey, b.mul(before, kernel.keys));
}

static Walk walkList(const Kernel &kernel, const Item &item, const ListedQuery &own,
                     const Sequence &sequence) {
  TileBuilder &b = kernel.b;
  Value firstSeen = sequence.keysOf(b, own.token.query, b.add(own.token.query, 1)).first;
  Walk walk = kernel.gathers()
                  ? Walk{b.ceilDiv(own.length, kernel.keys), firstSeen, b.i32(0), nullptr, b.i32(0)}
                  : Walk{own.length, firstSeen, sequence.firstSlot, own.list, b.i32(0)};
  if (item.partition)
    cutBySteps(kernel, *item.partition, walk);
  b.named("steps", walk.steps);
  return walk;
}

Walk walkKeys(const Kernel &kernel, const Item &item, const Sequence &sequence) {
  if (item.listed)
    return walkList(kernel, item, *item.listed, sequence);
  TileBuilder &b = kernel.b;
  Span span = sequence.spanOf(b, item.row, {.rows = kernel.rows, .keys = kernel.keys}, item.fold);
  Walk walk = {span.steps, span.begin, span.firstKey, nullptr, b.i32(0), span.end};
  if (kernel.problem.allQueries) {
    walk.firstKey = b.sub(span.begin, b.rem(b.sub(span.begin, sequence.firstSlot), kernel.keys));
    return walk;
  }
  if (kernel.in.map.entries) {
    bool split = item.partition.has_value();
    walk.mapRow = mapRowOf(b, kernel.problem, split, item.sequence, item.row,
                           split ? item.kvHead : item.head);
    walk.steps = readMap(kernel, walk.mapRow, b.i32(kMapCount), walk.steps);
  }
  if (item.partition && kernel.problem.invariant)
    walk = cutByPosition(kernel, sequence, walk,
                         b.add(item.partition->cuts.first, item.partition->index));
  else if (item.partition)
    cutBySteps(kernel, *item.partition, walk);
  b.named("steps", walk.steps);
  return walk;
}

Value Walk::entryOf(const Kernel &kernel, Value step) const {
  constexpr int64_t kCutByBoth = kCutPairwise | kCutBlockwise;
  TileBuilder &b = kernel.b;
  if (!mapRow)
    return b.i32(kCutByBoth);
  Value number = b.add(step, firstStep), run = kernel.in.map.run;
  if (kernel.listing)
    return b.add(b.mul(b.make<ReadOp>(kernel.in.lists.numbers, Values{mapRow, number}), kMapStep),
                 kCutByBoth);
  Value entry = run ? b.div(number, run) : number;
  // An empty map under a cap has one run, of all the steps.
  return readMap(kernel, mapRow, b.add(entry, kMapEntries),
                 run || !kernel.in.map.mayBeEmpty ? Term(kCutByBoth) : b.mul(entry, kMapStep));
}

KeyBlock Walk::blockOf(const Kernel &kernel, Value step, Value entry) const {
  TileBuilder &b = kernel.b;
  Value block = mapRow ? b.div(entry, kMapStep) : step;
  if (Value run = kernel.in.map.run)
    block = b.add(b.mul(block, run), b.rem(b.add(step, firstStep), run));
  return {b.named("key", b.add(firstKey, b.mul(block, kernel.keys))), entry};
}

} // namespace raddle

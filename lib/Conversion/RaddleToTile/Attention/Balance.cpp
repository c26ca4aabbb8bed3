#include "Conversion/RaddleToTile/Attention/Balance.h"

#include "raddle/Routing/Work.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// A cut is left out if it would make a piece shorter than one in this many of a chunk.
constexpr int64_t kSliver = 16;

Balance::Balance(TileBuilder &b, const AttentionProblem &problem, Value bins, Value filling,
                 Value abreast, Value mostParts, Scan scan)
    : b(b), bins(bins), abreast(b.max(abreast, 1)), mostParts(mostParts) {
  const Split &split = *problem.given.split;
  // A plan that prefetches hides most of an item's start, and halves hide the least. To guess too
  // low is the lesser harm: short pieces then end late together, where long ones would alone.
  int64_t startKeys = split.tiling.prefetch ? 0 : split.tiling.halves ? 2 * kItemKeys : kItemKeys;
  startSteps = Numbers::ceilDiv(startKeys, split.tiling.keys);
  b.forSteps(b.i32(kBins), [&](Value bin) { b.make<WriteOp>(b.i32(0), bins, bin); });
  Value total = scan([&](SplitSize size) { return b.soFar(Combiner::Sum, weightOf(size)); });
  Value chunks = b.max(b.div(filling, this->abreast), 1);
  chunkSteps =
      b.named("chunk_steps", b.max(b.ceilDiv(total, b.wide(b.mul(chunks, this->abreast))), 1));

  // A counting sort of the first partitions. The others start their chunks, and so lead the list.
  Value later = scan([&](SplitSize size) {
    Share share = shareOf(size);
    b.make<UpdateOp>(Update::Add, size.blocks, bins, share.bin);
    return b.soFar(Combiner::Sum, b.mul(size.blocks, b.sub(share.count, 1)));
  });
  allEntries = b.scan(b.i32(kBins), [&](Value bin) -> Values {
    Value own = b.make<ReadOp>(bins, bin), before = b.add(later, b.prefix(Combiner::Sum, own));
    b.make<WriteOp>(before, bins, bin);
    return {b.add(before, own)};
  })[0];
}

Value Balance::weightOf(SplitSize size) const {
  return b.mul(b.wide(size.blocks), b.wide(b.add(size.steps, startSteps)));
}

Share Balance::shareOf(SplitSize size) const {
  Value blocks = b.wide(b.max(size.blocks, 1)), steps = b.wide(size.steps);
  Value chunk = b.mul(chunkSteps, b.wide(abreast)), least = b.ceilDiv(chunkSteps, kSliver);
  // The run of the line within which the sequence may be cut.
  Value begin =
      b.add(b.prefix(Combiner::Sum, weightOf(size)), b.mul(blocks, b.add(least, startSteps)));
  Value offset = b.rem(begin, chunk), room = b.mul(blocks, b.sub(steps, b.mul(least, 2)));
  Value crossed = b.select(b.bitAnd(b.gt(room, 0), b.le(b.i32(kLeastStepsToSplit), size.steps)),
                           b.div(b.add(offset, b.sub(room, 1)), chunk), 0);
  // A sequence with more blocks than most gets no more entries for that, and is cut evenly.
  Value wanted = b.add(b.div(b.mul(b.narrow(crossed), abreast), b.narrow(blocks)), 1);
  Value count = b.min(wanted, mostParts);
  Value exact = b.bitAnd(b.bitAnd(b.eq(size.blocks, abreast), b.eq(count, wanted)), b.gt(count, 1));
  Value first = b.narrow(b.add(least, b.div(b.sub(chunk, offset), blocks)));
  Value bin = b.narrow(b.div(b.mul(offset, kBins), chunk));
  return {count,
          {first, b.select(exact, b.narrow(chunkSteps), 0)},
          b.select(b.bitOr(exact, b.eq(count, 1)), bin, 0)};
}

std::pair<Value, Value> Balance::place(Value blocks, const Share &share) const {
  return {b.make<UpdateOp>(Update::Add, blocks, bins, share.bin),
          b.prefix(Combiner::Sum, b.mul(blocks, b.sub(share.count, 1)))};
}

} // namespace raddle

// The ops of a GPU's schedule, which one thread runs in order and checks.
#include "Conversion/TileToCPU/WorkItem.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::cpu {

void WorkItem::lower(AccumulateOp op) {
  const Ring *ring = isa<RingType>(op.getSource().getType()) ? &ringOf(op.getSource()) : nullptr;
  Value stage = ring ? ring->acquire(b) : nullptr;
  Buffer tile = ring ? ring->bufferOf(b, stage) : bufferOf(op.getSource());
  Line sum = sumAt(op.getSums(), op.getIndex());
  auto inTurn = [&] {
    addInTurn(b, tile, sum, windowOf(op.getCounts(), op.getIndex()).line(b, 0, 0),
              scalar(op.getTurn()));
  };
  // An item that runs again has had its turns, and only spoils the sums.
  if (op.getTurn() && spoiled)
    b.when(spoiled, [&] { addAtomically(b, tile, sum); }, inTurn);
  else if (op.getTurn())
    inTurn();
  else
    addAtomically(b, tile, sum);
  if (ring)
    ring->release(b, stage);
}

void WorkItem::lowerItem(Block &body) {
  if (rings.empty())
    return lowerBlock(body);
  // A misuse may show only after the item has stored its results, as a missing release does. So
  // the item then runs once more, with NaN in every stage.
  Value yes = b.constant(b.getI1Type(), 1), no = b.constant(b.getI1Type(), 0);
  b.loopWhile(
      {yes, no}, [](ValueRange state) { return state[0]; },
      [&](ValueRange state) -> Values {
        spoiled = state[1];
        for (const Ring &ring : llvm::make_second_range(rings))
          ring.reset(b);
        lowerBlock(body);
        Value misused = no;
        for (const Ring &ring : llvm::make_second_range(rings))
          misused = b.bitOr(misused, ring.wasMisused(b));
        return {b.select(spoiled, no, misused), yes};
      });
}

void WorkItem::lower(SignalOp op) {
  Line count = windowOf(op.getView(), op.getIndex()).line(b, 0, 0);
  b.when(count.has(b, 0), [&] {
    b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add, count.start, scalar(op.getAmount()),
                              LLVM::AtomicOrdering::monotonic);
  });
}

/// The launch before has ended, so another count would leave a GPU waiting for ever.
void WorkItem::lower(AwaitOp op) {
  if (rings.empty())
    return;
  Line count = windowOf(op.getView(), op.getIndex()).line(b, 0, 0);
  b.when(count.has(b, 0), [&] {
    rings.front().second.misuseIf(
        b, b.ne(b.load(b.getI32Type(), count.start), scalar(op.getAmount())));
  });
}

void WorkItem::lower(RingOp op) {
  rings.try_emplace(op, b, op.getType(), reserve(Ring::bytesFor(op.getType())));
}

void WorkItem::lower(PushOp op) {
  const Ring &ring = ringOf(op.getRing());
  Window from = windowOf(op.getView(), op.getIndices());
  loadWindow(b, from, ring.bufferOf(b, ring.push(b)));
}

void WorkItem::lower(StashOp op) {
  const Ring &ring = ringOf(op.getRing());
  copy(b, bufferOf(op.getTile()), ring.bufferOf(b, ring.push(b)));
}

void WorkItem::lower(RelayOp op) {
  const Ring &from = ringOf(op.getFrom()), &to = ringOf(op.getRing());
  Value stage = from.acquire(b);
  Buffer codes = from.bufferOf(b, stage), filled = to.bufferOf(b, to.push(b));
  if (std::optional<CodeFormat> format = op.getFormat())
    unpack(b, *format, codes, filled);
  else
    copy(b, codes, filled);
  from.release(b, stage);
}

void WorkItem::lower(AcquireOp op) {
  const Ring &ring = ringOf(op.getRing());
  Value stage = stageNumbers[op] = ring.acquire(b);
  b.when(spoiled, [&] { ring.spoil(b, stage); });
  scalars.map(op.getStage(), ring.bufferOf(b, stage).data);
}

void WorkItem::lower(ReleaseOp op) {
  auto acquire = op.getStage().getDefiningOp<AcquireOp>();
  ringOf(acquire.getRing()).release(b, stageNumbers.lookup(acquire));
}

/// A dot runs as late as it may, so that it sees whatever happens to its stages in the meantime.
void WorkItem::lower(WaitOp op) {
  SmallVector<StartDotOp> &dots = inFlight[op->getBlock()];
  while (!scalars.contains(op.getPending())) {
    finish(dots.front());
    dots.erase(dots.begin());
  }
  scalars.map(op.getTile(), scalar(op.getPending()));
}

} // namespace raddle::cpu

#include "Conversion/RaddleToTile/Sequence.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// Neither it nor the one after it is an index of any array.
constexpr int32_t kNoSequence = -2;

ArgumentList SequenceArguments::list() {
  return {{"q_start", &start},
          {"kv_lengths", &lengths},
          {"kv_starts", &starts},
          {"kv_offsets", &kvOffsets},
          {"capacity", &capacity}};
}

Rows scanOffsets(TileBuilder &b, Value offsets, Value step, Value total) {
  Value batch = b.sub(step, 1), real = b.within(batch, b.sub(b.dim(offsets, 0), 1));
  Value givenBegin = b.readIndex(offsets, batch);
  Value givenEnd =
      b.select(b.lt(step, b.dim(offsets, 0)), b.readIndex(offsets, step), b.wide(total));
  // An offset that stands above the two after it, while they continue from the one before it, is
  // the bad one. Otherwise the later offset takes the blame for a step backwards.
  Value next = b.readIndex(offsets, b.add(step, 1)), second = b.readIndex(offsets, b.add(step, 2));
  Value standsOut = b.bitAnd(b.gt(givenEnd, b.max(next, second)),
                             b.bitAnd(b.le(givenBegin, next), b.lt(givenBegin, second)));
  standsOut = b.bitAnd(standsOut, b.lt(b.add(step, 2), b.dim(offsets, 0)));
  Value valid = b.narrow(b.select(
      b.bitAnd(b.within(givenEnd, b.add(b.wide(total), 1)), b.eq(standsOut, 0)), givenEnd, 0));
  Value begin = b.named("first_row", b.prefix(Combiner::Max, valid)), end = b.max(begin, valid);
  Value bad = b.bitOr(b.ne(givenBegin, b.wide(begin)), b.ne(givenEnd, b.wide(end)));
  b.make<FaultOp>(Fault::QueryOffsets, batch, b.bitAnd(real, bad));
  return {b.named("batch", b.select(b.bitAnd(real, b.eq(bad, 0)), batch, kNoSequence)), begin,
          b.named("lq", b.sub(end, begin))};
}

Sequence::Sequence(TileBuilder &b, AttentionOp op, const SequenceArguments &arguments, Rows rows)
    : rows(rows) {
  findSlots(b, arguments);
  if (isRagged(op.getQ()) && !arguments.lengths && !arguments.kvOffsets)
    length = b.select(b.lt(rows.batch, 0), 0, length);
  if (op.getMask())
    findBand(b, op, arguments.start);
}

void Sequence::findSlots(TileBuilder &b, const SequenceArguments &in) {
  Value batch = rows.batch;
  length = in.capacity;
  firstSlot = b.i32(0);
  if (in.kvOffsets) {
    Value begin = b.readIndex(in.kvOffsets, batch),
          end = b.readIndex(in.kvOffsets, b.add(batch, 1));
    Value bad = b.bitOr(b.bitOr(b.lt(begin, 0), b.gt(begin, end)), b.gt(end, b.wide(in.capacity)));
    b.make<FaultOp>(Fault::KeyOffsets, batch, bad);
    firstSlot = b.named("first_slot", b.select(bad, 0, b.narrow(begin)));
    length = b.named("length", b.select(bad, 0, b.narrow(end)));
  }
  if (in.lengths) {
    Value given = b.readIndex(in.lengths, batch), valid = b.clamp(given, 0, b.wide(in.capacity));
    b.make<FaultOp>(Fault::Length, batch, b.ne(given, valid));
    length = b.named("length", b.narrow(valid));
  }
  if (in.starts) {
    Value given = b.readIndex(in.starts, batch);
    b.make<FaultOp>(Fault::Start, batch, b.lt(given, 0));
    firstSlot = b.named("first_slot", b.narrow(b.clamp(given, 0, b.wide(length))));
  }
}

void Sequence::findBand(TileBuilder &b, AttentionOp op, Value start) {
  Value lk = b.sub(length, firstSlot), lq = rows.count;
  // Differences `j - i` lie between -lq and lk, so any start comes down to 32 bits.
  Value least = b.wide(b.sub(0, lq));
  Value origin = b.max(start ? b.readIndex(start, rows.batch) : b.wide(b.sub(lk, lq)), least);
  auto asSlots = [&](Value x) { return b.add(b.narrow(b.clamp(x, least, b.wide(lk))), firstSlot); };
  upper = b.named("upper", asSlots(origin));
  if (std::optional<int64_t> window = op.getWindowSize();
      window && *window < WindowMaskOp::kUnlimited)
    lower = b.named("lower", asSlots(b.sub(origin, *window - 1)));
}

std::pair<Value, Value> Sequence::keysOf(TileBuilder &b, Value first, Value end) const {
  Value begin =
      lower ? b.named("begin", b.clamp(b.add(first, lower), firstSlot, length)) : firstSlot;
  return {begin, upper ? b.named("end", b.clamp(b.add(end, upper), begin, length)) : length};
}

} // namespace raddle

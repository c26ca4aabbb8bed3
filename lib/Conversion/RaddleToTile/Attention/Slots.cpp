#include "Conversion/RaddleToTile/Attention/Slots.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

static Value liveView(TileBuilder &b, const Slots &slots, Value array) {
  if (!slots.lists)
    return b.rows(array, {slots.sequence, slots.head}, slots.begin, slots.end, slots.pageTable);
  Values at = slots.pageTable ? Values{slots.list, slots.head}
                              : Values{slots.list, slots.sequence, slots.head};
  return b.gatherSlots(array, at, slots.lists, slots.end);
}

SlotReader::SlotReader(TileBuilder &b, const Stored &stored, const Slots &slots, StringRef name)
    : stored(stored), b(b), slots(slots) {
  for (const Part &part : stored.parts)
    live.push_back(slots.end ? b.named(name, liveView(b, slots, part.array)) : part.array);
}

Values SlotReader::placeOf(Value key, Value channel) const {
  Value slot = slots.lists ? b.make<ReadOp>(slots.lists, Values{slots.list, key}) : key;
  if (!slots.pageTable)
    return {slots.sequence, slots.head, slot, channel};
  Value page = b.div(slot, slots.pageSize);
  if (!slots.lists)
    page = b.narrow(b.make<ReadOp>(slots.pageTable, Values{slots.sequence, page}));
  return {page, slots.head, b.rem(slot, slots.pageSize), channel};
}

Values SlotReader::placeInLive(Value key, Value channel) const {
  return slots.end ? Values{key, channel} : Values{slots.sequence, slots.head, key, channel};
}

Value SlotReader::ifLive(Value key, Value value) const {
  return slots.end ? b.select(b.bitAnd(b.le(slots.begin, key), b.lt(key, slots.end)), value, 0.0)
                   : value;
}

Value SlotReader::loadPart(size_t part, Value key, Value channel, int64_t rows,
                           int64_t columns) const {
  return b.loadTile(live[part], placeInLive(key, channel), rows, columns);
}

Value SlotReader::loadElements(Type real, Value key, Value channel, int64_t rows,
                               int64_t columns) const {
  return b.mapPlaces({key, channel}, rows, columns, [&](const Values &own) {
    auto valueIn = [&](size_t part, const Values &at) {
      // It is the live view that reports a page which does not exist.
      Value element = b.make<ReadOp>(live[part], placeInLive(own[0], at.back()));
      return stored.parts[part].valueAt(b, at, real, element);
    };
    return ifLive(own[0], stored.select(b, placeOf(own[0], own[1]), real, valueIn));
  });
}

Value SlotReader::scaleAt(Type real, Value key, Value channel) const {
  return ifLive(key, anyScaleAt(real, key, channel));
}

Value SlotReader::anyScaleAt(Type real, Value key, Value channel) const {
  return b.cast(stored.parts[0].scaleTimesFactorAt(b, placeOf(key, channel)), real);
}

} // namespace raddle

#include "Conversion/TileToGPU/Copies/Lookahead.h"

using namespace mlir;

namespace raddle::nvidia {

Lookahead::Lookahead(Emitter &b, Type idType, int64_t count) : b(b) {
  // At first they are the entries of a matrix without rows.
  for (Type type : {b.getI64Type(), b.getI32Type(), b.getI32Type(), b.getI32Type()})
    key.push_back(zeroedSlot(type));
  for (int64_t i = 0; i < count; ++i) {
    current.push_back(zeroedSlot(idType));
    next.push_back(zeroedSlot(idType));
  }
}

Values Lookahead::keyOf(const Window &from) const {
  assert(from.pages);
  return {b.make<LLVM::PtrToIntOp>(b.getI64Type(), from.pages->table), from.firstRow, from.rows,
          from.row};
}

Values Lookahead::unchanged(const Window &from, function_ref<Values()> read) const {
  Values now = keyOf(from);
  // No tile has the first key, of zeros.
  now[2] = b.add(now[2], 1);
  Value changed = b.constant(b.getI1Type(), 0);
  for (auto [is, was] : llvm::zip(now, load(key)))
    changed = b.bitOr(changed, b.ne(is, was));
  b.when(changed, [&] {
    store(read(), current);
    store(now, key);
  });
  return load(current);
}

Values Lookahead::entries(const Window &from, int64_t height,
                          function_ref<Values(int64_t)> read) const {
  Values now = keyOf(from);
  Values was = load(key);
  Value same = b.bitAnd(b.eq(was[0], now[0]), b.bitAnd(b.eq(was[1], now[1]), b.eq(was[2], now[2])));
  auto isAfter = [&](int64_t rows) { return b.bitAnd(same, b.eq(b.add(was[3], rows), from.row)); };
  b.when(b.eq(isAfter(0), 0), [&] {
    store(b.choose(isAfter(height), [&] { return load(next); }, [&] { return read(0); }), current);
    store(read(height), next);
    store(now, key);
  });
  return load(current);
}

Lookahead::Slot Lookahead::zeroedSlot(Type type) {
  Slot slot = {type, b.stackSlot(type)};
  b.store(b.constant(type, 0), slot.address);
  return slot;
}

Values Lookahead::load(ArrayRef<Slot> slots) const {
  return llvm::map_to_vector(slots, [&](Slot slot) { return b.load(slot.type, slot.address); });
}

void Lookahead::store(const Values &values, ArrayRef<Slot> slots) const {
  for (auto [value, slot] : llvm::zip_equal(values, slots))
    b.store(value, slot.address);
}

Lookaheads::Key Lookaheads::keyOf(tile::PushOp push) {
  auto rows = push.getView().getDefiningOp<tile::RowsOp>();
  if (!rows || !rows.getTable())
    return {};
  return {rows.getTable().getAsOpaquePointer(), rows.getPageSize(),
          push.getRing().getType().getTile().getRows()};
}

void Lookaheads::add(Emitter &b, tile::PushOp push, int64_t count) {
  if (keyOf(push) != Key())
    all.try_emplace(
        keyOf(push), b,
        push.getView().getDefiningOp<tile::RowsOp>().getTable().getType().getElementType(), count);
}

const Lookahead *Lookaheads::find(tile::PushOp push) const {
  auto found = all.find(keyOf(push));
  return found == all.end() ? nullptr : &found->second;
}

} // namespace raddle::nvidia

#include "Conversion/Support/Window.h"

#include "raddle-c/module_format.h"

using namespace mlir;

namespace raddle {

static_assert(static_cast<int>(tile::Fault::Length) == RADDLE_FAULT_LENGTH &&
              static_cast<int>(tile::Fault::Start) == RADDLE_FAULT_START &&
              static_cast<int>(tile::Fault::Page) == RADDLE_FAULT_PAGE &&
              static_cast<int>(tile::Fault::QueryOffsets) == RADDLE_FAULT_QUERY_OFFSETS &&
              static_cast<int>(tile::Fault::KeyOffsets) == RADDLE_FAULT_KEY_OFFSETS &&
              static_cast<int>(tile::Fault::Slot) == RADDLE_FAULT_SLOT &&
              static_cast<int>(tile::Fault::Position) == RADDLE_FAULT_POSITION &&
              static_cast<int>(tile::Fault::CopyLength) == RADDLE_FAULT_COPY_LENGTH);

static Value isNotNull(Emitter &b, Value pointer) {
  return b.ne(b.make<LLVM::PtrToIntOp>(b.getI64Type(), pointer), 0);
}

void emitFault(Emitter &b, const Predication &target, Value status, tile::Fault kind,
               Value sequence, Value condition) {
  Value word = b.add(b.mul(sequence, 1 << RADDLE_FAULT_BITS), static_cast<int32_t>(kind));
  target.storeFirst(b, b.bitAnd(condition, isNotNull(b, status)), word, status);
}

Values Pages::lookUp(Emitter &b, ValueRange entries, ValueRange wanted) const {
  Values ids;
  for (auto [entry, read] : llvm::zip_equal(entries, wanted))
    ids.push_back(target->load(b, read, idType, b.offset(table, idType, entry)));
  Value missing = b.constant(b.getI1Type(), 0);
  for (auto [id, read] : llvm::zip(ids, wanted)) {
    Value exists = b.within(id, b.cast(count, idType));
    missing = b.bitOr(missing, b.bitAnd(read, b.eq(exists, 0)));
    id = b.select(b.bitAnd(read, exists), b.cast(id, b.getI32Type()), -1);
  }
  emitFault(b, *target, status, tile::Fault::Page, sequence, missing);
  return ids;
}

Value Window::pageEntry(Emitter &b, Term r) const {
  assert(pages);
  Value slot = b.max(b.min(b.add(row, r), b.sub(rows, 1)), 0);
  return b.offset(pages->table, pages->idType, b.div(slot, period));
}

SmallVector<Line> Window::lines(Emitter &b, const Values &rs, Term c) const {
  Value j = b.add(column, c);
  Value start = b.offset(base, element, step ? b.mul(b.wide(j), step) : b.wide(j));
  Values present, runs;
  for (Value r : rs) {
    present.push_back(b.within(b.sub(b.add(row, r), firstRow), b.sub(rows, firstRow)));
    runs.push_back(period ? b.div(b.add(row, r), period) : nullptr);
  }
  if (pages) {
    runs = pages->lookUp(b, runs, present);
    present = llvm::map_to_vector(runs, [&](Value page) { return b.ne(page, -1); });
  }
  SmallVector<Line> all;
  for (auto [r, run, exists] : llvm::zip(rs, runs, present)) {
    Value i = b.add(row, r), offset = b.mul(b.wide(period ? b.rem(i, period) : i), rowStride);
    if (period)
      offset = b.add(offset, b.mul(b.wide(run), runStride));
    all.push_back(
        {element, b.offset(start, element, offset), j, b.select(exists, columns, 0), step});
  }
  return all;
}

} // namespace raddle

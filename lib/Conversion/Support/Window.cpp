#include "Conversion/Support/Window.h"

#include "mlir/Dialect/Utils/StaticValueUtils.h"
#include "mlir/IR/Matchers.h"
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
              static_cast<int>(tile::Fault::CopyLength) == RADDLE_FAULT_COPY_LENGTH &&
              static_cast<int>(tile::Fault::Origin) == RADDLE_FAULT_ORIGIN &&
              static_cast<int>(tile::Fault::Extent) == RADDLE_FAULT_EXTENT &&
              static_cast<int>(tile::Fault::GroupOffsets) == RADDLE_FAULT_GROUP_OFFSETS);

static Value isNotNull(Emitter &b, Value pointer) {
  return b.ne(b.make<LLVM::PtrToIntOp>(b.getI64Type(), pointer), 0);
}

void emitFault(Emitter &b, const Predication &target, Value status, tile::Fault kind,
               Value sequence, Value condition) {
  if (!status)
    return;
  Value word = b.add(b.mul(sequence, 1 << RADDLE_FAULT_BITS), static_cast<int32_t>(kind));
  target.storeFirst(b, b.bitAnd(condition, isNotNull(b, status)), word, status);
}

Values Pages::forCopyEngine(Emitter &b, ValueRange entries) const {
  Values ids;
  Value highest = b.i32(0);
  for (Value entry : entries) {
    ids.push_back(idType.isInteger(32) ? entry
                                       : b.select(b.within(entry, INT32_MAX), b.narrow(entry), -1));
    highest = b.createOrFold<arith::MaxUIOp>(highest, ids.back());
  }
  emitFault(b, *target, status, tile::Fault::Page, sequence, b.eq(b.within(highest, count), 0));
  return ids;
}

Value Window::comesInRuns(Emitter &b, int64_t count) const {
  Value first = b.div(b.make<LLVM::PtrToIntOp>(b.getI64Type(), base).getResult(),
                      llvm::divideCeil(element.getIntOrFloatBitWidth(), 8));
  Value strides = period ? b.bitOr(rowStride, runStride) : rowStride;
  Value offsets = b.bitOr(b.bitOr(first, strides), b.wide(b.bitOr(column, columns)));
  return b.eq(b.rem(offsets, count), 0);
}

Value Window::holds(Emitter &b, tile::TileType tile) const {
  auto inside = [&](Value first, Term begin, Value end, int64_t extent) {
    return b.bitAnd(b.le(b.i32(begin), first), b.le(first, b.sub(end, extent)));
  };
  return b.bitAnd(inside(row, firstRow, rows, tile.getRows()),
                  inside(column, 0, columns, tile.getColumns()));
}

Value Window::hasRow(Emitter &b, Term r) const {
  return b.within(b.sub(b.add(row, r), firstRow), b.sub(rows, firstRow));
}

Value Window::readPage(Emitter &b, Term r, Value wanted) const {
  assert(pages);
  // Whole pages are counted apart, so that reads a constant number of rows apart share an address.
  APInt size;
  int64_t whole =
      !r.value && matchPattern(period, m_ConstantInt(&size)) ? r.integer / size.getSExtValue() : 0;
  Value entry = b.div(b.add(row, b.sub(b.i32(r), b.mul(period, whole))), period);
  return pages->target->load(
      b, wanted, pages->idType,
      b.offset(b.offset(pages->table, pages->idType, entry), pages->idType, whole));
}

Values Window::checkPages(Emitter &b, ValueRange entries, ValueRange wanted) const {
  assert(pages);
  Value missing = b.constant(b.getI1Type(), 0);
  Values ids;
  for (auto [entry, read] : llvm::zip_equal(entries, wanted)) {
    Value exists = b.within(entry, b.cast(pages->count, pages->idType));
    missing = b.bitOr(missing, b.bitAnd(read, b.eq(exists, 0)));
    ids.push_back(b.select(b.bitAnd(read, exists), b.narrow(entry), -1));
  }
  emitFault(b, *pages->target, pages->status, tile::Fault::Page, pages->sequence, missing);
  return ids;
}

Value Window::pageEntry(Emitter &b, Term r) const {
  assert(pages);
  Value slot = b.max(b.min(b.add(row, r), b.sub(rows, 1)), 0);
  return b.offset(pages->table, pages->idType, b.div(slot, period));
}

void Window::replaceIf(Emitter &b, Value condition, const Window &other) {
  auto replace = [&](Value &own, Value with) {
    assert(!own == !with);
    if (own && !isEqualConstantIntOrValue(own, with))
      own = b.select(condition, with, own);
  };
  for (auto field :
       {&Window::base, &Window::rowStride, &Window::firstRow, &Window::rows, &Window::columns,
        &Window::row, &Window::column, &Window::period, &Window::runStride, &Window::step})
    replace(this->*field, other.*field);
  if (pages && other.pages)
    for (auto field : {&Pages::table, &Pages::count, &Pages::status, &Pages::sequence})
      replace((*pages).*field, (*other.pages).*field);
}

Line Window::line(Emitter &b, Term r, Term c) const {
  Value present = hasRow(b, r);
  return lineIn(b, r, c, pages ? checkPages(b, readPage(b, r, present), present)[0] : nullptr);
}

Line Window::lineIn(Emitter &b, Term r, Term c, Value page) const {
  Value i = b.add(row, r), j = b.add(column, c);
  Value start = b.offset(base, element, step ? b.mul(b.wide(j), step) : b.wide(j));
  Value offset = b.mul(b.wide(period ? b.rem(i, period) : i), rowStride);
  if (pages && pages->slotsEach != 0)
    offset = b.add(b.mul(b.wide(b.rem(page, pages->slotsEach)), rowStride),
                   b.mul(b.wide(b.div(page, pages->slotsEach)), runStride));
  else if (period)
    offset = b.add(offset, b.mul(b.wide(page ? page : b.div(i, period)), runStride));
  return {
      element, b.offset(start, element, offset), page ? b.ne(page, -1) : hasRow(b, r), j, columns,
      step};
}

} // namespace raddle

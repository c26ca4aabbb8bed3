#include "Conversion/Support/Window.h"

#include "raddle-c/module_format.h"

using namespace mlir;

namespace raddle {

static_assert(static_cast<int>(tile::Fault::Length) == RADDLE_FAULT_LENGTH &&
              static_cast<int>(tile::Fault::Start) == RADDLE_FAULT_START &&
              static_cast<int>(tile::Fault::Page) == RADDLE_FAULT_PAGE);

static Value isNotNull(Emitter &b, Value pointer) {
  return b.ne(b.make<LLVM::PtrToIntOp>(b.getI64Type(), pointer), 0);
}

void emitFault(Emitter &b, const Predication &target, Value status, tile::Fault kind,
               Value sequence, Value condition) {
  Value word = b.add(b.mul(sequence, 1 << RADDLE_FAULT_BITS), static_cast<int32_t>(kind));
  target.storeFirst(b, b.bitAnd(condition, isNotNull(b, status)), word, status);
}

Values Pages::lookUp(Emitter &b, ValueRange entries, Value wanted) const {
  Value paged = isNotNull(b, table), missing = b.constant(b.getI1Type(), 0);
  wanted = b.bitAnd(wanted, paged);
  Values ids;
  for (Value entry : entries) {
    Value id = target->load(b, wanted, idType, b.offset(table, idType, entry));
    Value exists = b.within(id, b.cast(count, idType));
    missing = b.bitOr(missing, b.eq(exists, 0));
    ids.push_back(b.select(paged, b.select(exists, b.cast(id, b.getI32Type()), -1), entry));
  }
  emitFault(b, *target, status, tile::Fault::Page, sequence, b.bitAnd(wanted, missing));
  return ids;
}

Line Window::line(Emitter &b, Term r, Term c) const {
  Value i = b.add(row, r), j = b.add(column, c), offset = b.wide(j);
  Value present = b.within(b.sub(i, firstRow), b.sub(rows, firstRow));
  if (period) {
    Value run = b.div(i, period);
    if (pages) {
      run = pages->lookUp(b, run, present)[0];
      present = b.bitAnd(present, b.ne(run, -1));
    }
    offset = b.add(offset, b.mul(b.wide(run), runStride));
    i = b.rem(i, period);
  }
  offset = b.add(offset, b.mul(b.wide(i), rowStride));
  return {element, b.offset(base, element, offset), j, b.select(present, columns, 0)};
}

} // namespace raddle

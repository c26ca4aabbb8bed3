#include "Conversion/TileToCPU/Buffers.h"

#include "mlir/Dialect/Vector/IR/VectorOps.h"

#include <numeric>

using namespace mlir;

namespace raddle::cpu {

int64_t lanesFor(int64_t extent) { return std::gcd(extent, 16); }

int64_t Buffer::bytesFor(tile::TileType type) {
  int64_t bytes = type.getRows() * type.getColumns() * (type.getElementType().isF64() ? 8 : 4);
  return llvm::divideCeilSigned(bytes, kAlignment) * kAlignment;
}

Type Buffer::element() const {
  if (type.getElementType().isInteger())
    return IntegerType::get(type.getContext(), 32);
  return type.getElementType().getIntOrFloatBitWidth() == 16 ? Float32Type::get(type.getContext())
                                                             : type.getElementType();
}

static Value addressOf(Emitter &b, const Buffer &buffer, Term row, Term column) {
  Value index =
      b.add(b.mul(b.wide(b.i32(row)), buffer.stride ? Term(buffer.stride) : buffer.columns()),
            b.wide(b.i32(column)));
  return b.offset(buffer.data, buffer.element(), index);
}

Value Buffer::load(Emitter &b, Term row, Term column, int64_t lanes) const {
  return b.load(VectorType::get(lanes, element()), addressOf(b, *this, row, column), 4);
}

Value Buffer::loadSplat(Emitter &b, Term row, Term column, int64_t lanes) const {
  return splat(b, b.load(element(), addressOf(b, *this, row, column)), lanes);
}

void Buffer::store(Emitter &b, Value vector, Term row, Term column) const {
  b.store(b.cast(vector, element()), addressOf(b, *this, row, column), 4);
}

Value splat(Emitter &b, Value scalar, int64_t lanes) {
  return b.createOrFold<vector::BroadcastOp>(VectorType::get(lanes, scalar.getType()), scalar);
}

Value countFrom(Emitter &b, Value first, int64_t lanes) {
  auto steps = llvm::to_vector(llvm::seq(static_cast<int32_t>(lanes)));
  return b.add(b.make<arith::ConstantOp>(b.getI32VectorAttr(steps)), splat(b, first, lanes));
}

void fill(Emitter &b, const Buffer &to, VectorSource source) {
  bool down = to.columns() == 1;
  int64_t lanes = lanesFor(down ? to.rows() : to.columns());
  b.loop(0, to.rows(), down ? lanes : 1, [&](Value row) {
    b.loop(0, to.columns(), lanes,
           [&](Value column) { to.store(b, source(row, column, lanes), row, column); });
  });
}

Value broadcastTo(Emitter &b, const Buffer &from, const Buffer &to, Value row, Value column,
                  int64_t lanes) {
  Term r = from.rows() == 1 ? Term(0) : row, c = from.columns() == 1 ? Term(0) : column;
  bool varies = to.columns() == 1 ? from.rows() > 1 : from.columns() > 1;
  return varies ? from.load(b, r, c, lanes) : from.loadSplat(b, r, c, lanes);
}

void copy(Emitter &b, const Buffer &from, const Buffer &to) {
  fill(b, to,
       [&](Value row, Value column, int64_t lanes) { return from.load(b, row, column, lanes); });
}

/// Spaced columns are accessed one at a time.
static int64_t lanesOf(const Buffer &tile, const Window &window) {
  return window.step ? 1 : lanesFor(tile.columns());
}

/// Calls `access` for each vector of `tile`, with its address in `window` and its lanes that lie
/// inside. Rows that lie wholly inside get a null mask.
static void
forEachVector(Emitter &b, const Buffer &tile, const Window &window,
              function_ref<void(Value row, Value column, Value address, Value mask)> access) {
  int64_t lanes = lanesOf(tile, window);
  b.loop(0, tile.rows(), 1, [&](Value row) {
    Line line = window.line(b, row, 0);
    auto sweep = [&](bool masked) {
      b.loop(0, tile.columns(), lanes, [&](Value column) {
        Value mask = masked ? b.within(countFrom(b, b.add(line.column, column), lanes),
                                       splat(b, b.select(line.present, line.columns, 0), lanes))
                            : nullptr;
        access(row, column, line.address(b, column), mask);
      });
    };
    b.when(
        b.bitAnd(line.has(b, 0), line.has(b, tile.columns() - 1)), [&] { sweep(false); },
        [&] { sweep(true); });
  });
}

void forStackedRuns(Emitter &b, const Buffer &both, const Buffer &each, int64_t which,
                    function_ref<void(const Buffer &, const Buffer &)> body) {
  auto run = tile::TileType::get(b.getContext(), {tile::kStackedRows, each.columns()},
                                 each.type.getElementType());
  auto from = [&](const Buffer &whole, Value row) {
    Value stride = whole.stride ? whole.stride : b.i64(whole.columns());
    return Buffer{run, b.offset(whole.data, whole.element(), b.mul(b.wide(row), stride)),
                  whole.stride};
  };
  b.loop(0, each.rows(), tile::kStackedRows, [&](Value row) {
    body(from(both, b.add(b.mul(row, 2), which * tile::kStackedRows)), from(each, row));
  });
}

// Memory is accessed as integers, which every x86-64 level can move under a mask.
void loadWindow(Emitter &b, const Window &from, const Buffer &to) {
  unsigned width = std::max(from.element.getIntOrFloatBitWidth(), 8U);
  auto bits = VectorType::get(lanesOf(to, from), b.getIntegerType(width));
  forEachVector(b, to, from, [&](Value row, Value column, Value address, Value mask) {
    Value value =
        mask ? b.make<LLVM::MaskedLoadOp>(bits, address, mask, b.constant(bits, 0), width / 8)
             : b.load(bits, address, width / 8);
    value = from.element.isInteger(1)
                ? b.ne(value, 0)
                : b.createOrFold<arith::BitcastOp>(bits.clone(from.element), value);
    to.store(b, value, row, column);
  });
}

void storeWindow(Emitter &b, const Buffer &from, const Window &to) {
  unsigned width = to.element.getIntOrFloatBitWidth();
  int64_t lanes = lanesOf(from, to);
  forEachVector(b, from, to, [&](Value row, Value column, Value address, Value mask) {
    Value value =
        b.createOrFold<arith::BitcastOp>(VectorType::get(lanes, b.getIntegerType(width)),
                                         b.cast(from.load(b, row, column, lanes), to.element));
    if (mask)
      b.make<LLVM::MaskedStoreOp>(value, address, mask, width / 8);
    else
      b.store(value, address, width / 8);
  });
}

} // namespace raddle::cpu

// Predicated loads and stores between registers and global memory.
#include "Conversion/TileToGPU/Consumer.h"
#include "Conversion/TileToGPU/InlinePTX.h"
#include "Conversion/TileToGPU/Warps.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::sm90 {

/// The 16-bit elements of the widest store.
constexpr int64_t kPiece = 8;

void Consumer::lower(LoadOp op) {
  Window from = windowOf(op.getView(), op.getIndices(), op.getColumn());
  from.row = b.add(from.row, firstRow(op.getType()));
  from.column = b.add(from.column, firstColumn(op.getType()));
  define(op, [&](int64_t row, int64_t column) {
    int64_t r = Fragment::rowOffset(row), c = Fragment::columnOffset(column);
    Value start = b.offset(from.rowAddress(b, r), from.element, from.column);
    return loadIf(b.bitAnd(from.hasRow(b, r), from.hasColumn(b, c)), from.element,
                  b.offset(start, from.element, c));
  });
}

void Consumer::lower(StoreOp op) {
  TileType type = op.getTile().getType();
  Window to = windowOf(op.getView(), op.getIndices(), op.getColumn());
  to.row = b.add(to.row, firstRow(type));
  if (type.getElementType().getIntOrFloatBitWidth() != 16 || type.getColumns() % (4 * kPiece) != 0)
    return storeElements(op.getTile(), to);
  Value address = b.make<LLVM::PtrToIntOp>(b.getI64Type(), to.base);
  Value offsets = b.bitOr(b.bitOr(b.shiftRight(address, 1), to.rowStride),
                          b.wide(b.bitOr(to.column, to.columns)));
  b.when(
      b.eq(b.rem(offsets, kPiece), 0), [&] { storePieces(op.getTile(), to); },
      [&] { storeElements(op.getTile(), to); });
}

/// Threads that hold the same element all store it.
void Consumer::storeElements(Value tile, const Window &to) {
  TileType type = heldTile(tile.getType());
  Fragment fragment = fragmentOf(tile);
  Value first = firstColumn(type);
  for (int64_t row = 0; row < Fragment::rowCount(type); ++row) {
    int64_t r = Fragment::rowOffset(row);
    Value start = b.offset(to.rowAddress(b, r), to.element, b.add(to.column, first));
    Window line = to;
    line.columns = b.select(to.hasRow(b, r), to.columns, 0);
    for (int64_t column = 0; column < Fragment::columnCount(type); ++column) {
      int64_t c = Fragment::columnOffset(column);
      predicatedStore(b, line.hasColumn(b, b.add(first, c)), fragment.at(row, column),
                      b.offset(start, to.element, c));
    }
  }
}

/// The four lanes that share a row trade registers, so that each has 16 adjacent bytes to store.
void Consumer::storePieces(Value tile, const Window &to) {
  TileType type = heldTile(tile.getType());
  Values all = registers[tile];
  Value lane = b.rem(threadIndex(b), 4);
  for (int64_t group = 0; group < type.getColumns() / (4 * kPiece); ++group) {
    for (int64_t row = 0; row < Fragment::rowCount(type); ++row) {
      std::array<Value, 4> pairs;
      for (int64_t i = 0; i < 4; ++i)
        pairs[i] = all[Fragment::registerOf(type, row, 2 * (4 * group + i))];
      for (int64_t bit : {1, 2}) {
        Value high = b.ne(b.bitAnd(lane, bit), 0);
        for (int64_t i : {int64_t{0}, 3 - bit}) {
          Value received = exchange(b, b.select(high, pairs[i], pairs[i + bit]), bit);
          pairs[i] = b.select(high, received, pairs[i]);
          pairs[i + bit] = b.select(high, pairs[i + bit], received);
        }
      }

      int64_t r = Fragment::rowOffset(row), skipped = 4 * kPiece * group;
      Value first = b.mul(lane, kPiece);
      Value start = b.offset(to.rowAddress(b, r), to.element, b.add(to.column, first));
      predicatedStore(b, b.bitAnd(to.hasRow(b, r), to.hasColumn(b, b.add(first, skipped))),
                      ArrayRef<Value>(pairs), b.offset(start, to.element, skipped));
    }
  }
}

} // namespace raddle::sm90

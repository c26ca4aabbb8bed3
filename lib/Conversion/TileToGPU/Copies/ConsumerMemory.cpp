// Predicated loads and stores between registers and global memory.
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

constexpr int64_t kPiece = kPieces.run;
/// The columns that a row's four lanes cover with a piece each.
constexpr int64_t kGroup = Layout::kLanesAcross * kPiece;
/// A warp transposes this many rows and columns at a time, so that each lane gets one piece.
constexpr int64_t kSquare = 16;
/// The same as `kGroup`, for bytes.
constexpr int64_t kByteGroup = Layout::kLanesAcross * kPieceBytes;

static Value read(Emitter &b, const Line &line, int64_t i) {
  if (line.element.isInteger(1))
    return b.ne(predicatedLoad(b, line.has(b, i), b.getI8Type(), line.address(b, i)), 0);
  return predicatedLoad(b, line.has(b, i), line.element, line.address(b, i));
}

/// Emits the run-time test that the tile can move in aligned pieces of 16 bytes. Returns null if
/// its type or its view rules that out.
static Value comesInPieces(Emitter &b, TileType type, const Window &window) {
  bool possible = type.getElementType().getIntOrFloatBitWidth() == 16 &&
                  type.getColumns() >= kGroup && !window.step;
  return possible ? window.comesInRuns(b, kPiece) : nullptr;
}

/// Turns four registers of `kSums`, which cover 32 columns of a row, into one run of `kPieces`. The
/// row's four lanes transpose a 4 x 4 matrix of registers, so it also turns the run back. The
/// four lanes lie `apart`.
static void trade(Emitter &b, Values &pairs, int64_t apart = 1) {
  for (int64_t bit : {1, 2}) {
    Value high = b.ne(b.bitAnd(threadIndex(b), bit * apart), 0);
    for (int64_t i : {int64_t{0}, 3 - bit}) {
      Value received = exchange(b, b.select(high, pairs[i], pairs[i + bit]), bit * apart);
      pairs[i] = b.select(high, received, pairs[i]);
      pairs[i + bit] = b.select(high, pairs[i + bit], received);
    }
  }
}

SmallVector<Line> Consumer::linesOf(const Window &window, TileType type, Value column) {
  return llvm::map_to_vector(llvm::seq(shapeOf(type).rows), [&](int64_t row) {
    return window.line(b, b.add(firstRow(type), kSums.rowOffset(row)), column);
  });
}

SmallVector<Line> Consumer::linesAcross(const Window &window, TileType type) {
  return llvm::map_to_vector(llvm::seq(shapeOf(type).columns), [&](int64_t column) {
    return window.line(b, b.add(firstColumn(type), kSums.columnOffset(column)), firstRow(type));
  });
}

void Consumer::prefetch(PrefetchOp op) {
  // What the L2 reads from memory at a time.
  constexpr int64_t kFetchedBytes = 64;
  Window from = windowOf(op.getView(), op.getIndices());
  if (from.step || !op->getParentOfType<ScanOp>())
    return;
  b.loop(0, op.getRows(), 1, [&](Value row) {
    b.loop(0, from.columns, kFetchedBytes / op.getView().getType().getElementBytes(),
           [&](Value column) {
             Line line = from.line(b, row, column);
             b.when(line.has(b, 0), [&] { prefetchToL2(b, line.start); });
           });
  });
}

void Consumer::lower(LoadOp op) {
  Window from = windowOf(op.getView(), op.getIndices(), op.getColumn());
  TileType type = op.getType();
  if (op.getTransposed()) {
    SmallVector<Line> lines = linesAcross(from, type);
    return define(op, [&](int64_t row, int64_t column) {
      return read(b, lines[column], kSums.rowOffset(row));
    });
  }
  Value inPieces = type.getColumns() % kGroup == 0 ? comesInPieces(b, type, from) : nullptr;
  auto elements = [&] { return loadElements(type, from); };
  Values loaded =
      inPieces ? b.choose(inPieces, [&] { return loadPieces(type, from); }, elements) : elements();
  registers[op] = loaded;
}

Values Consumer::loadElements(TileType type, const Window &from) {
  SmallVector<Line> lines = linesOf(from, type, firstColumn(type));
  return Fragment::build(b, shapeOf(type), [&](int64_t row, int64_t column) {
    return read(b, lines[row], kSums.columnOffset(column));
  });
}

Values Consumer::loadPieces(TileType type, const Window &from) {
  SmallVector<Line> lines = linesOf(from, type, kPieces.firstColumn(b, threadIndex(b)));
  SmallVector<Values> pieces;
  for (int64_t c = 0; c < type.getColumns(); c += kGroup)
    for (const Line &line : lines)
      pieces.push_back(predicatedLoadFour(b, line.has(b, c), line.address(b, c)));
  Values all(shapeOf(type).registerCount());
  for (int64_t n = 0; n < std::ssize(pieces); ++n) {
    trade(b, pieces[n]);
    for (int64_t i = 0; i < 4; ++i)
      all[shapeOf(type).registerOf(n % std::ssize(lines), 2 * (4 * (n / std::ssize(lines)) + i))] =
          pieces[n][i];
  }
  return all;
}

void Consumer::lower(StoreOp op) {
  Window to = windowOf(op.getView(), op.getIndices(), op.getColumn());
  TileType type = op.getTile().getType();
  auto elements = [&] { storeElements(op.getTile(), to, 1); };
  auto transposed = [&] { storeTransposed(op.getTile(), to); };
  if (op.getTransposed() && type.getElementBytes() == 2 && type.getColumns() % kSquare == 0 &&
      !to.step)
    b.when(to.comesInRuns(b, kPiece), [&] { storeTransposedPieces(op.getTile(), to); }, transposed);
  else if (op.getTransposed())
    transposed();
  else if (shapeOf(type).packsFour() && type.getColumns() % kByteGroup == 0 && !to.step)
    b.when(to.comesInRuns(b, kPieceBytes), [&] { storeBytePieces(op.getTile(), to); }, elements);
  else if (Value inPieces = comesInPieces(b, type, to))
    b.when(inPieces, [&] { storePieces(op.getTile(), to); }, elements);
  else if (type.getColumns() > 1 && !to.step)
    b.when(to.comesInRuns(b, 2), [&] { storeElements(op.getTile(), to, 2); }, elements);
  else
    elements();
}

/// Threads that hold the same element all store it.
void Consumer::storeElements(Value tile, const Window &to, int64_t together, int64_t from) {
  TileType type = heldTile(tile.getType());
  Fragment fragment = fragmentOf(tile);
  SmallVector<Line> lines = linesOf(to, type, firstColumn(type));
  for (int64_t row = 0; row < std::ssize(lines); ++row) {
    for (int64_t column = from / Layout::kLanesAcross; column < shapeOf(type).columns;
         column += together) {
      int64_t c = kSums.columnOffset(column);
      auto run = llvm::map_to_vector(llvm::seq(together), [&](int64_t i) {
        return b.cast(fragment.at(row, column + i), to.element);
      });
      predicatedStore(b, lines[row].has(b, c), run, lines[row].address(b, c));
    }
  }
}

void Consumer::storeTransposed(Value tile, const Window &to) {
  TileType type = heldTile(tile.getType());
  Fragment fragment = fragmentOf(tile);
  SmallVector<Line> lines = linesAcross(to, type);
  for (int64_t column = 0; column < std::ssize(lines); ++column) {
    for (int64_t row = 0; row < shapeOf(type).rows; ++row) {
      int64_t r = kSums.rowOffset(row);
      predicatedStore(b, lines[column].has(b, r), b.cast(fragment.at(row, column), to.element),
                      lines[column].address(b, r));
    }
  }
}

/// Two lanes of adjacent rows first swap halves, so that each has both rows of one column. The four
/// such pairs of lanes then trade, and each lane is left with eight rows of a column.
void Consumer::storeTransposedPieces(Value tile, const Window &to) {
  TileType type = heldTile(tile.getType());
  FragmentShape shape = shapeOf(type);
  Values all = registers[tile];
  Value down = b.rem(firstRow(type), Layout::kLanesDown), odd = b.rem(down, 2);
  Value pick = b.select(b.eq(odd, 0), b.i32(0x5410), 0x3276);
  Value ownColumn = b.add(b.add(firstColumn(type), odd), b.mul(b.div(down, 4), kPiece));
  Value ownRow = b.add(b.sub(firstRow(type), down), b.mul(b.rem(b.div(down, 2), 2), kPiece));
  for (int64_t left = 0; left < type.getColumns(); left += kSquare) {
    Line line = to.line(b, b.add(ownColumn, left), ownRow);
    for (int64_t row = 0; row < shape.rows; row += 2) {
      Values pairs;
      for (int64_t i = 0; i < 4; ++i) {
        Value own = all[shape.registerOf(row + i % 2, left / Layout::kLanesAcross + i / 2 * 2)];
        pairs.push_back(pickBytes(b, own, exchange(b, own, Layout::kLanesAcross), pick));
      }
      trade(b, pairs, 2 * Layout::kLanesAcross);
      int64_t r = kSums.rowOffset(row);
      predicatedStore(b, line.has(b, r), pairs, line.address(b, r));
    }
  }
}

void Consumer::storePieces(Value tile, const Window &to) {
  TileType type = heldTile(tile.getType());
  Values all = registers[tile];
  SmallVector<Line> lines = linesOf(to, type, kPieces.firstColumn(b, threadIndex(b)));
  for (int64_t group = 0; group < type.getColumns() / kGroup; ++group) {
    for (int64_t row = 0; row < shapeOf(type).rows; ++row) {
      Values pairs(4);
      for (int64_t i = 0; i < 4; ++i)
        pairs[i] = all[shapeOf(type).registerOf(row, 2 * (4 * group + i))];
      trade(b, pairs);

      int64_t c = kGroup * group;
      predicatedStore(b, lines[row].has(b, c), pairs, lines[row].address(b, c));
    }
  }
  if (int64_t left = type.getColumns() % kGroup; left != 0)
    storeElements(tile, to, 2, type.getColumns() - left);
}

void Consumer::storeBytePieces(Value tile, const Window &to) {
  TileType type = heldTile(tile.getType());
  Values all = registers[tile];
  SmallVector<Line> lines =
      linesOf(to, type, b.mul(b.rem(threadIndex(b), Layout::kLanesAcross), kPieceBytes));
  for (int64_t c = 0; c < type.getColumns(); c += kByteGroup) {
    for (int64_t row = 0; row < shapeOf(type).rows; ++row) {
      Values words(4);
      for (int64_t i = 0; i < 4; ++i)
        words[i] = all[shapeOf(type).registerOf(row, c / Layout::kLanesAcross + 4 * i)];
      trade(b, words);
      // Word `l` now has the columns `2l` and `2l + 1` of a piece, then `2l + 8` and `2l + 9`.
      Values piece;
      for (int64_t halves : {0x5410, 0x7632})
        for (int64_t i : {0, 2})
          piece.push_back(pickBytes(b, words[i], words[i + 1], halves));
      predicatedStore(b, lines[row].has(b, c), piece, lines[row].address(b, c));
    }
  }
}

} // namespace raddle::nvidia

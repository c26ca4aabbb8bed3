// The one register layout: that of a wgmma accumulator.
//
// A warp holds 16 rows. Lane `l` has rows `l / 4` and `l / 4 + 8` of them, and of every 8 columns
// the pair at `2 * (l % 4)`. Along an extent of 1, every thread has the one element. Pairs of
// 16-bit elements share a register, which makes a tile the A operand of a wgmma as it stands.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::sm90 {

/// The elements of a tile that one thread holds, as a small matrix of its own.
class Fragment {
public:
  using Generator = llvm::function_ref<mlir::Value(int64_t row, int64_t column)>;

  /// Takes apart the registers of a tile.
  Fragment(Emitter &b, tile::TileType type, mlir::ValueRange registers);

  /// The registers of a tile whose elements `generator` gives.
  static Values build(Emitter &b, tile::TileType type, Generator generator);

  static int64_t rowCount(tile::TileType type) { return type.getRows() == 1 ? 1 : 2; }
  static int64_t columnCount(tile::TileType type) {
    return std::max<int64_t>(type.getColumns() / 4, 1);
  }
  static int64_t registerCount(tile::TileType type);
  /// The register that holds the element at a row and column of the fragment.
  static int64_t registerOf(tile::TileType type, int64_t row, int64_t column);

  /// Where in the tile a row or a column of the fragment lies, from the thread's first.
  static int64_t rowOffset(int64_t row) { return 8 * row; }
  static int64_t columnOffset(int64_t column) { return 8 * (column / 2) + column % 2; }

  /// Broadcasts along an extent of 1.
  mlir::Value at(int64_t row, int64_t column) const;

private:
  tile::TileType type;
  Values elements;
};

} // namespace raddle::sm90

// The one register layout: that of the accumulators of wgmma and mma.
//
// A warp holds 16 rows, or 32. Of every 8 of them lane `l` has row `l / 4`, and of every 8 columns
// the pair at `2 * (l % 4)`. Along an extent of 1, every thread has the one element. Pairs of
// 16-bit elements share a register, which makes a tile the first operand of a dot as it stands.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::nvidia {

/// The part of a tile that one thread holds, where `warps` share the tile's rows.
struct FragmentShape {
  FragmentShape(tile::TileType type, int64_t warps)
      : type(type), rows(std::max<int64_t>(type.getRows() / warps / 8, 1)),
        columns(std::max<int64_t>(type.getColumns() / 4, 1)) {}

  int64_t registerCount() const;
  /// The register that holds the element at a row and column of the fragment.
  int64_t registerOf(int64_t row, int64_t column) const;

  tile::TileType type;
  int64_t rows, columns;
};

/// The elements of a tile that one thread holds, as a small matrix of its own.
class Fragment {
public:
  using Generator = llvm::function_ref<mlir::Value(int64_t row, int64_t column)>;

  /// Takes apart the registers of a tile.
  Fragment(Emitter &b, FragmentShape shape, mlir::ValueRange registers);

  /// The registers of a tile whose elements `generator` gives.
  static Values build(Emitter &b, FragmentShape shape, Generator generator);

  /// Where in the tile a row or a column of the fragment lies, from the thread's first.
  static int64_t rowOffset(int64_t row) { return 8 * row; }
  static int64_t columnOffset(int64_t column) { return 8 * (column / 2) + column % 2; }

  /// Broadcasts along an extent of 1.
  mlir::Value at(int64_t row, int64_t column) const;

private:
  FragmentShape shape;
  Values elements;
};

} // namespace raddle::nvidia

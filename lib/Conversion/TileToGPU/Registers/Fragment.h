// A thread's share of a tile, which lies in the layout `kSums`. Along an extent of 1, every thread
// has the one element. Two adjacent 16-bit elements share a register, and so do two booleans, as
// its two low bytes. Four codes share one, if the tile's columns are a multiple of 16.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "Conversion/TileToGPU/Registers/Layout.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::nvidia {

/// The part of a tile that one thread holds, where `warps` share the tile's rows.
struct FragmentShape {
  FragmentShape(tile::TileType type, int64_t warps)
      : type(type), rows(std::max<int64_t>(type.getRows() / warps / Layout::kLanesDown, 1)),
        columns(std::max<int64_t>(type.getColumns() / Layout::kLanesAcross, 1)) {}

  bool packsFour() const { return type.getElementType().isInteger(8) && columns % 4 == 0; }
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

  /// Broadcasts along an extent of 1.
  mlir::Value at(int64_t row, int64_t column) const;

private:
  FragmentShape shape;
  Values elements;
};

} // namespace raddle::nvidia

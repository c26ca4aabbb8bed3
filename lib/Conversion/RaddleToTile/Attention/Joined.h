// Partitions that are joined one at a time, in the order of their positions.
//
// That is the arithmetic of `invariant(all)`. An item that takes several partitions joins them
// itself, and the merge joins those that had an item each. Both call this, and so get the same
// bits. A partition without keys changes none.
#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"

namespace raddle {

/// For each row, the weighted sum of the values and the sum of the weights. A weight is relative to
/// 2 to the power of `shift`.
struct Joined {
  static Joined start(TileBuilder &b, int64_t rows, int64_t columns, mlir::Type real);
  static Joined from(mlir::ValueRange tiles) { return {tiles[0], tiles[1], tiles[2]}; }
  Values tiles() const { return {sums, shift, total}; }

  Joined with(TileBuilder &b, const Joined &next) const;
  /// The mean of the values, and the natural logarithm of the weights' sum.
  std::pair<mlir::Value, mlir::Value> finish(TileBuilder &b) const;

  mlir::Value sums, shift, total;
};

} // namespace raddle

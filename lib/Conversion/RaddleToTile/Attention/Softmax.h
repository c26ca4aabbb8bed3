// Softmax: the online softmax's step, and the stores of its results.
#pragma once

#include "Conversion/RaddleToTile/Attention/Items.h"

namespace raddle {

/// What the steps so far add up to. Each weight is relative to its row's `shift`.
struct Softmax {
  static constexpr size_t kTiles = 3;
  static Softmax start(const Kernel &kernel);
  static Softmax from(mlir::ValueRange tiles) { return {tiles[0], tiles[1], tiles[2]}; }
  Values tiles() const { return {sums, shift, total}; }

  /// Adds one block of keys. Its values are loaded last, just before the dot that needs them.
  Softmax step(const Kernel &kernel, mlir::Value scores,
               llvm::function_ref<mlir::Value()> loadValues) const;
  /// Stores the item's rows of `out` and `lse`, or its partial results.
  void finish(const Kernel &kernel, const Item &item) const;

  /// The weighted sum of the values.
  mlir::Value sums;
  /// Each row's greatest exponent.
  mlir::Value shift;
  /// The sum of each row's weights, in eight columns that `finish` adds up.
  mlir::Value total;
};

/// Turns a row's mean and logarithm into those with the sink of its head. `heads` is a tile.
void addSinks(TileBuilder &b, mlir::Value sinks, mlir::Value heads, mlir::Value &mean,
              mlir::Value &logarithm);

} // namespace raddle

// Softmax: the online softmax's step, and the stores of its results.
#pragma once

#include "Conversion/RaddleToTile/Attention/Joined.h"
#include "Conversion/RaddleToTile/Attention/Sources.h"

namespace raddle {

/// One step's weight for each key, and by how much it shrinks each row's earlier sums. That is
/// null if they have shrunk already.
struct Weights {
  mlir::Value ofKeys, decay;
};

/// What the steps so far add up to. Each weight is relative to its row's `shift`.
struct Softmax {
  static Softmax start(const Kernel &kernel, const Cache &cache);
  Values tiles() const;
  /// The state that the first of `tiles` are, in the order of `tiles()`.
  Softmax with(mlir::ValueRange tiles) const {
    return {tiles[0], tiles[1], tiles[2], peak ? tiles[3] : nullptr,
            record ? tiles[peak ? 4 : 3] : nullptr};
  }

  /// The first part of a step, which brings `shift` and `total` up to date. `units` is null, or has
  /// for each row a power of two that its scores still lack.
  Weights weigh(const Kernel &kernel, const Cache &cache, mlir::Value scores, mlir::Value units,
                mlir::Value key);
  /// Runs `body`, which calls `weigh`, once for both halves of an item if it has halves.
  Weights weighOnce(const Kernel &kernel, const Cache &cache, llvm::function_ref<Weights()> body);
  /// The second part, which adds the weighted values to `sums`.
  void add(const Kernel &kernel, const Cache &cache, const Weights &weights,
           llvm::function_ref<mlir::Value()> loadValues);
  /// Stores the item's rows of `out` and `lse`, or its partial results.
  void finish(const Kernel &kernel, const Item &item, mlir::Value valueScale) const;
  /// Ends a partition of `invariant(all)`, in the place of `finish`.
  Joined close(const Kernel &kernel, mlir::Value valueScale) const;

  /// The weighted sum of the values.
  mlir::Value sums;
  /// Each row's greatest exponent.
  mlir::Value shift;
  /// The sum of each row's weights, in eight columns that `finish` adds up.
  mlir::Value total;
  /// Where each value has a scale of its own, which joins its weight: the greatest such product of
  /// each row. `sums` then counts in a unit that follows it, so that the products keep their
  /// precision in f16 or FP8, whatever the scales are. Otherwise it is null.
  mlir::Value peak;
  /// A pair of codes has little range, so beside one the peak, or else the shift, is that of the
  /// last step alone. This is then the greatest so far, which limits its fall. Otherwise it is
  /// null.
  mlir::Value record;

private:
  /// The shift after a step whose greatest scores are `top`.
  mlir::Value nextShift(const Kernel &kernel, const Cache &cache, mlir::Value top);
  Weights followMaximum(const Kernel &kernel, const Cache &cache, mlir::Value scores,
                        mlir::Value units);
  /// The same from the old shift, with `followMaximum` only for rows whose weights come out too
  /// large.
  Weights guess(const Kernel &kernel, const Cache &cache, mlir::Value scores, mlir::Value units);
  /// Brings `peak` up to date, and gives the weights, which have their values' scales, in its unit.
  Weights followPeak(TileBuilder &b, const Weights &scaled);
};

/// Like `Softmax::finish`, for an item of `invariant(all)`.
void storeJoined(const Kernel &kernel, const Item &item, const Joined &joined);

/// Turns a row's mean and logarithm into those with the sink of its head. `heads` is a tile.
void addSinks(TileBuilder &b, mlir::Value sinks, mlir::Value heads, mlir::Value &mean,
              mlir::Value &logarithm);

} // namespace raddle

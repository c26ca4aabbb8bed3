// A grouped matmul's weights, a tile at a time.
#pragma once

#include "Conversion/RaddleToTile/Quantized/Stored.h"
#include "raddle/Routing/Storage.h"

namespace raddle {

/// The weights of `count` of the product's columns, in one expert. A tile of them is
/// `[count,depth]` unless `isAcross`.
struct Strip {
  /// Which of the item's strips it is.
  size_t index;
  mlir::Value expert, firstColumn;
  int64_t count;
};

class Weights {
public:
  using Value = mlir::Value;

  Weights(Host &host, GroupedMatmulOp op, BlocksAttr plan);
  ArgumentList list();

  /// The distance between a strip's columns. A swapped plan takes an interleaved gate as two
  /// strips of every other column, since neighbours would lie in different threads' rows.
  int64_t spacing() const { return separates ? 2 : 1; }
  bool hasCodes() const { return storage == Storage::Codes; }
  bool isPlain() const { return storage == Storage::Plain; }
  /// Whether all of them come in tiles of codes, and a step can start at term `k`.
  bool canStartAt(int64_t k) const;
  /// Whether a tile is `[depth,count]`.
  bool isAcross() const { return across; }

  /// The tile from `k` on, as it is stored if it comes in tiles, and else its values.
  Value load(TileBuilder &b, const Strip &strip, Value k) const;

  /// Asks early for a strip's scales where each column has its own, so that an item does not start
  /// by waiting for them.
  void prefetchNumbers(TileBuilder &b, const Strip &strip) const;
  /// Starts to read the scales and zeros that change along K, for the step from `k` on.
  Values readNumbers(TileBuilder &b, const Strip &strip, Value k) const;
  /// Turns those into tiles of floats. Under `fp8` there is at most the scale, as a tile that
  /// broadcasts to the sums.
  Values convertNumbers(TileBuilder &b, const Strip &strip, mlir::ValueRange read) const;
  /// The values of a tile that `load` gave, without what `finish` applies. If the plan has
  /// slices, they are those of `count` terms from `first` on.
  Value widen(TileBuilder &b, const Strip &strip, Value tile, mlir::ValueRange numbers,
              int64_t first, int64_t count) const;
  /// Multiplies the sums by the scales and factors that hold along all of K.
  Value finish(TileBuilder &b, const Strip &strip, Value sums) const;

private:
  /// Null unless the strip comes in tiles of codes.
  const Part *codesOf(const Strip &strip) const;
  const Part &partOf(const Strip &strip) const;
  /// The indices in its part of the strip's column `i`, at depth `k`.
  Values placeOf(TileBuilder &b, const Strip &strip, Value i, Value k) const;
  /// How many terms of a step share a scale and a zero.
  int64_t runOf(const Part &part) const;
  /// Whether one scale serves all columns of the strip.
  bool sharesScale(const Strip &strip) const;

  BlocksAttr plan;
  /// As `[E,N,K]`, unless `across`.
  Stored w;
  Storage storage;
  bool separates, across = false;
  /// Whether the first strip has the second half of the columns, and the size of a half if they are
  /// a gate's.
  bool gateIsSecond;
  int64_t half;
  /// If it `separates`: the even and the odd rows of the array or of its codes.
  Values halves;
};

} // namespace raddle

// A bias or a mask array, read a tile at a time.
#pragma once

#include "Conversion/RaddleToTile/Attention/Items.h"

namespace raddle {

/// The matrix that a formula reads at each query and key (`Formula::matrixIn`), for one item.
class ArrayTiles {
public:
  /// `aligned` is the host's word on the array, and `firstKey` the first key of the item's blocks.
  ArrayTiles(const Kernel &kernel, const Item &item, const Sequence &sequence,
             const Formula &formula, LookupOp lookup, mlir::ValueRange tables, mlir::Value aligned,
             mlir::Value firstKey);

  /// Gives what `use` makes of the array's tile at the keys from `key` on. Where no tile can
  /// be loaded, `use` gets null instead, and must read each element as the formula says.
  mlir::Value withTile(mlir::Value key, llvm::function_ref<mlir::Value(mlir::Value)> use) const;

  LookupOp lookup;

private:
  const Kernel &kernel;
  mlir::Value view;
  /// The indices of query `item.row` and slot 0.
  Values origin;
  /// Whether the array has every query and key of the sequence, so that no index is clamped or
  /// broadcast. And whether TMA can then copy its tiles; null if the plan has no ring for them.
  mlir::Value covers, comesAhead;
};

/// For the host: 1 if TMA can read `view`, else 0. It needs an address and strides that are
/// multiples of 16 bytes, and rows of an even number of bytes.
mlir::Value suitsTma(Host &b, mlir::Value view);

} // namespace raddle

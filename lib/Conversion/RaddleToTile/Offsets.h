// Offsets on the device, which cut rows into groups and may hold anything.
#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"

namespace raddle {

/// The second of four offsets in a row, or 0 if it is bad. The fourth is number `last` of `count`.
/// A running maximum of such offsets gives every row one owner.
mlir::Value trustedOffset(TileBuilder &b, llvm::ArrayRef<mlir::Value> four, mlir::Value last,
                          Term count, mlir::Value total);

/// A group's rows, and the number of its first block among those of all groups.
struct Group {
  /// -1 for rows outside every group, and for those of a group with bad offsets.
  mlir::Value index;
  mlir::Value begin, end, firstBlock;
};

/// The groups that `findGroup` counts: the rows before the first and after the last are two more.
inline int64_t countedGroups(int64_t groups) { return groups + 2; }

/// Cuts each group of `total` rows into blocks of `height`, and finds the group that has `block`.
/// It has no rows if there is none. Bad offsets are a fault.
Group findGroup(TileBuilder &b, mlir::Value offsets, int64_t groups, mlir::Value total,
                int64_t height, mlir::Value block);

} // namespace raddle

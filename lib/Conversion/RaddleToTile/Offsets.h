// Offsets on the device, which cut rows into groups and may hold anything.
#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"

namespace raddle {

/// An offset, and its neighbours.
struct OffsetRun {
  mlir::Value before, own, next, afterNext;
};

/// Returns `run.own`, or 0 if it cannot be trusted. That is so if it lies outside `[0, total]`, or
/// if it is a lone spike, as 90 is in 10, 90, 20, 30. `run.afterNext` is offset number `last` of
/// `count`, and the last two offsets are never spikes. A running maximum of trusted offsets never
/// goes backwards, so no row belongs to two groups.
mlir::Value trustedOffset(TileBuilder &b, const OffsetRun &run, mlir::Value last, Term count,
                          mlir::Value total);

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

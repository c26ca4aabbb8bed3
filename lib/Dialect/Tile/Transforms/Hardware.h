// What the scheduling passes and the GPU lowering both know of NVIDIA's GPUs.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

inline constexpr int64_t kWarpThreads = 32;
/// A role runs on warpgroups of four warps: the producer on the first, then one a consumer.
inline constexpr int64_t kGroupThreads = 128;
/// The threads of a kernel with local arrays, which share each of its scans.
inline constexpr int64_t kScanThreads = 512;

/// The most rows of a TMA box, and the most columns of a wgmma.
inline constexpr int64_t kMaxExtent = 256;

/// In shared memory a tile is cut into panels, whose rows are 128 bytes. The 16-byte pieces of row
/// `r` are permuted by `r % 8`, which is the swizzle that both TMA and wgmma know:
///
///     row 0   0 1 2 3 4 5 6 7
///     row 1   1 0 3 2 5 4 7 6
///     row 2   2 3 0 1 6 7 4 5    and so on, so that a column's pieces lie in eight banks
inline constexpr int64_t kPanelRowBytes = 128, kPieceBytes = 16, kSwizzleRows = 8;
inline constexpr int64_t kPieceWords = kPieceBytes / 4;
/// The swizzle follows the address, so a stage starts at a multiple of this.
inline constexpr int64_t kStageAlignment = kSwizzleRows * kPanelRowBytes;

inline int64_t panelColumnsOf(TileType type) { return kPanelRowBytes / type.getElementBytes(); }

/// The tile that a stage of `type` has room for, and that is copied into it: whole panels.
inline TileType storedTile(TileType type) {
  auto columns = static_cast<int64_t>(llvm::alignTo(type.getColumns(), panelColumnsOf(type)));
  return TileType::get(type.getContext(), {type.getRows(), columns}, type.getElementType());
}

} // namespace raddle::tile

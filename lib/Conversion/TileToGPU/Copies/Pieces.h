// What the copiers and the consumers share when they fill a stage themselves. A lane copies one
// piece of 16 bytes at a time, so eight lanes copy a row of a panel.
#pragma once

#include "Conversion/Support/Window.h"
#include "Dialect/Tile/Transforms/Hardware.h"

namespace raddle::nvidia {

inline constexpr int64_t kRowLanes = tile::kPanelRowBytes / tile::kPieceBytes;

inline int64_t pieceColumnsOf(tile::TileType type) {
  return tile::kPieceBytes / type.getElementBytes();
}

/// Reads the piece at the start of `line` element by element, so it may have any alignment.
mlir::Value gatherPiece(Emitter &b, tile::TileType type, const Line &line);

/// Starts a copy of `size` bytes to shared memory: 4, 8 or 16, to which both addresses are aligned.
/// Only the first `valid` are read, and the others are zeros.
void copyBytes(Emitter &b, int64_t size, mlir::Value valid, mlir::Value to, mlir::Value from);

} // namespace raddle::nvidia

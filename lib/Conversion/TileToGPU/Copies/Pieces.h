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

} // namespace raddle::nvidia

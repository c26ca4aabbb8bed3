// The kernel of rope and append_kv: it moves tokens, and may rotate them on the way.
#pragma once

#include "Conversion/RaddleToTile/Quantized/Stored.h"

namespace raddle {

/// One array's tokens go to `out`, to `cache` or to both. Heads are the rows of a tile, so the axes
/// are `[B,L,H,D]` and `[pages,page_size,H,D]`.
struct Move {
  Stored x;
  mlir::Value out;
  Stored cache;
  bool rotates = false;
};

/// Those that the op does not have are null.
struct TokenArguments {
  ArgumentList list();

  std::vector<Move> moves;
  /// `positions` is `[B,L]` or `[1,L]`.
  mlir::Value cos, sin, positions;
  bool interleaved = false;
  mlir::Value starts, slots, table, qOffsets;
};

/// A work item is some heads of one token of one move.
mlir::Value countItems(TileBuilder &b, const Move &move);

void buildTokenMoves(TileBuilder &b, const TokenArguments &arguments);

} // namespace raddle

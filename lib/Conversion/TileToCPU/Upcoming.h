// The tile that a load will read at its stream's next step. A dot prefetches it, piece by piece,
// as it reads this step's tile, so that memory works while it computes.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"
#include "mlir/IR/IRMapping.h"

namespace raddle::cpu {

class Upcoming {
public:
  /// A guess at where `op`, which now reads `from`, reads next. It has no rows at the last
  /// step. Nothing if `op` is in no stream, or its columns are spaced.
  static std::optional<Window> windowAfter(Emitter &b, tile::LoadOp op, Window from,
                                           const mlir::IRMapping &scalars);
  /// The bytes that the constructor needs at `room`.
  static int64_t bytesFor(tile::TileType type) { return type.getRows() * 8; }

  Upcoming(Emitter &b, const Window &from, tile::TileType type, mlir::Value room);

  /// Prefetches `count` elements of a row.
  void prefetch(Emitter &b, Term row, Term column, int64_t count) const;
  /// Prefetches share number `share` of the tile's rows, out of `shares`.
  void prefetchShare(Emitter &b, mlir::Value share, int64_t shares) const;

private:
  tile::TileType type;
  mlir::Type element;
  /// An array of each row's address.
  mlir::Value starts;
};

} // namespace raddle::cpu

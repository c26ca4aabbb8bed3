// What the verifiers share. The numbers in their messages are those of the ops' definitions.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

mlir::LogicalResult verifyAxis(mlir::Operation *op, ViewType view, uint64_t axis);

mlir::LogicalResult verifyIndices(mlir::Operation *op, ViewType view, mlir::ValueRange indices);

/// That `tile` can be moved to or from a view at `indices`.
mlir::LogicalResult verifyAccess(mlir::Operation *op, mlir::Value viewValue,
                                 mlir::ValueRange indices, TileType tile, bool column);

} // namespace raddle::tile

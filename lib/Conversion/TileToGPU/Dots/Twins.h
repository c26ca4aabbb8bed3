// Two dots that share their first operand run as one wgmma of twice the columns, which reads that
// operand once. Their rings take turns in shared memory, so that a stage of each makes one tile.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::nvidia {

/// The dot that runs as part of `first`, or null.
tile::StartDotOp twinOf(tile::StartDotOp first);
bool isSecondTwin(tile::StartDotOp dot);

/// The ring of a twin's second operand.
mlir::Value ringOf(tile::StartDotOp dot);
int64_t depthOf(tile::StartDotOp dot);

} // namespace raddle::nvidia

// Two dots that share their first operand run as one wgmma of twice the columns, which reads that
// operand once. Their rings take turns in shared memory, so that a stage of each makes one tile.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// The dot that runs as part of `first`, or null.
StartDotOp twinOf(StartDotOp first);
bool isSecondTwin(StartDotOp dot);

/// The ring of a twin's second operand.
mlir::Value ringOf(StartDotOp dot);
int64_t depthOf(StartDotOp dot);

} // namespace raddle::tile

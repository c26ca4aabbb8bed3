// Acquires that a consumer does a step ahead.
//
// The result of a dot of bytes is added to its sums afterwards, and meanwhile the other consumer's
// dot runs. That dot is too short to hide the start of a step as well, with its waits at barriers.
// So those are done for the next step while this step's last dot runs:
//
//     written   acquire a, b    start   wait   add    start                      wait   add
//     run                       start   wait   add    start   acquire next a, b  wait   add
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// The acquires before the first dot of a step that should run so, or none.
llvm::SmallVector<AcquireOp> earlyAcquiresOf(StreamOp stream);

} // namespace raddle::tile

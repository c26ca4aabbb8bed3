// Loads that TMA cannot do. The producer's three other warps do them with predicated loads, on its
// orders, and leave the same bytes in the stage. They know nothing of the kernel, so their few
// registers always suffice.
#pragma once

#include "Conversion/TileToGPU/Role.h"

namespace raddle::sm90 {

/// Orders a copy into `stage`, which the copiers then publish; for the producer's thread.
void orderCopy(Emitter &b, RingCursors &rings, const Window &from, tile::TileType tile,
               const Stage &stage);
void dismissCopiers(Emitter &b, RingCursors &rings);

/// Emits the copiers; `index` says which of them this warp is.
void emitCopier(Emitter &b, const KernelFrame &frame, mlir::Value index);

} // namespace raddle::sm90

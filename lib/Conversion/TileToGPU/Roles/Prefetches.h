// What the consumers fetch while they wait for their first tiles. The producer would wait for one
// of these after the other.
#pragma once

#include "Conversion/TileToGPU/Roles/Role.h"

namespace raddle::nvidia {

/// One warp of each block fetches the tensor maps, and brings its share of the start of each array
/// of indices to the L2.
void emitPrefetches(Emitter &b, const KernelFrame &frame);

/// Brings the first indices of each such array to this block's L1. Its threads count from 0, and
/// must have waited for earlier launches.
void readIndicesEarly(Emitter &b, const KernelFrame &frame, mlir::Value thread);

} // namespace raddle::nvidia

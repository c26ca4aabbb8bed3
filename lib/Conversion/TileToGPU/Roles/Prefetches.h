// What the consumers fetch while they wait for their first tiles. The producer would wait for one
// of these after the other.
#pragma once

#include "Conversion/TileToGPU/Roles/Role.h"

namespace raddle::nvidia {

/// One warp of each block fetches the tensor maps, and brings its share of the start of each array
/// of indices to the L2. In a brief kernel, where each instruction counts, that is only page
/// tables.
void emitPrefetches(Emitter &b, const KernelFrame &frame);

// These two are for brief kernels. Their threads must have waited for earlier launches.

/// One warp brings the first lengths and pages to this block's L1.
void readIndicesEarly(Emitter &b, const KernelFrame &frame);

/// Brings the tiles of the block's first step to the L2, by less code than the producer runs
/// before it asks for them. `thread` is one of `threads`.
void prefetchFirstStep(Emitter &b, const KernelFrame &frame, mlir::Value thread, int64_t threads);

} // namespace raddle::nvidia

#pragma once

#include "raddle-c/module_format.h"

namespace raddle::runtime {

/// Runs `work` on every item, lowest first, on the caller's thread and the process's pool. The
/// pool has a thread for each core that the process may use, or RADDLE_NUM_THREADS in all.
void parallelFor(RaddleWorkItem work, const int64_t *words, int64_t items, int64_t tileBytes);

} // namespace raddle::runtime

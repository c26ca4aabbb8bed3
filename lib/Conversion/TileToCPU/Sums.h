// Sums that work items share. On the CPU their elements lie row by row.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"

namespace raddle::cpu {

/// Adds `tile` to the sum whose line is `sum`, in any order with other threads.
void addAtomically(Emitter &b, const Buffer &tile, const Line &sum);
/// Does so once `count` is `turn`. Threads take their items in order, so the earlier turns are
/// under way.
void addInTurn(Emitter &b, const Buffer &tile, const Line &sum, const Line &count,
               mlir::Value turn);
void collect(Emitter &b, const Line &sum, const Buffer &to);

} // namespace raddle::cpu

// Sums that work items share. The consumers stash a tile, and a warp of the copiers has TMA add the
// stage to global memory. Awaiting a turn and passing it on take longer than a step, so two warps
// take the stages in turn.
//
// In the stage and in memory, the elements lie as a thread holds them, so that every access is a
// whole piece and no two lanes meet in a bank. Each 16 rows come together; within those, each 8
// columns; and within those, each lane's four elements.
#pragma once

#include "Conversion/TileToGPU/Roles/Role.h"

namespace raddle::nvidia {

/// For the warp that adds: waits for the turn and for the next stage of the op's ring, and adds it.
/// `sum` and `count` are the lines of the op's two views at its index. `turn` is null if it has
/// none.
void addStage(Emitter &b, const KernelFrame &frame, RingCursors &rings, tile::AccumulateOp op,
              const Line &sum, const std::optional<Line> &count, mlir::Value turn);

} // namespace raddle::nvidia

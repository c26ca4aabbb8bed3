// What the copiers do for an `rtile.relay`: they read a stage of codes, and write another stage.
#pragma once

#include "Conversion/TileToGPU/Copies/SharedMemory.h"

namespace raddle::nvidia {

/// For all threads of the copiers. `from` and `to` are the two stages' data.
void relayStage(Emitter &b, Target target, tile::RelayOp op, mlir::Value from, mlir::Value to);

} // namespace raddle::nvidia

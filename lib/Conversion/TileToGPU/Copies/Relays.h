// What a team does for an `rtile.relay`: it reads a stage of codes, and writes another stage.
#pragma once

#include "Conversion/TileToGPU/Copies/SharedMemory.h"

namespace raddle::nvidia {

/// For all threads of the team. `from` and `to` are the two stages' data.
void relayStage(Emitter &b, const SharedLayout &layout, tile::RelayOp op, mlir::Value from,
                mlir::Value to);

} // namespace raddle::nvidia

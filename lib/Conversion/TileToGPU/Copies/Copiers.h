// Loads that TMA cannot do, relays, sums and signals. The producer's three other warps do them on
// its orders, in turn. A load leaves the same bytes in the stage as TMA would. They run none of the
// kernel's own code, so their few registers suffice.
#pragma once

#include "Conversion/TileToGPU/Roles/Role.h"

namespace raddle::nvidia {

/// Whether a push is ordered before its stage is free, so that the copiers have worked out their
/// addresses by then. Halves have no third stage, and so only one step's time for a whole gather.
/// Such a push starts at column 0.
bool isOrderedEarly(tile::PushOp push);

/// Orders `push` into `stage`, which the copiers then publish; for the producer's thread, whose
/// `scalars` these are. Where `aligned` holds, an `rtile.rows` is copied 16 bytes at a time.
void orderCopy(Emitter &b, RingCursors &rings, tile::PushOp push, const mlir::IRMapping &scalars,
               mlir::Value aligned, const Stage &stage);
void orderRelay(Emitter &b, RingCursors &rings, tile::RelayOp relay);
void orderSum(Emitter &b, RingCursors &rings, tile::AccumulateOp op,
              const mlir::IRMapping &scalars);
void orderSignal(Emitter &b, RingCursors &rings, tile::SignalOp op, const mlir::IRMapping &scalars);
void dismissCopiers(Emitter &b, RingCursors &rings);

void emitCopiers(Emitter &b, const KernelFrame &frame);
/// The wideners read the same orders, and take the relays into their ring from the copiers.
void emitWideners(Emitter &b, const KernelFrame &frame);

} // namespace raddle::nvidia

// On sm_90a a launch starts while the one before it still runs, and must wait before it touches
// memory.
#pragma once

#include "Conversion/Support/Emitter.h"

namespace raddle::nvidia {

/// Lets the next launch start, and waits until the one before has ended.
void awaitEarlierLaunch(Emitter &b);

/// The same for a kernel with `rtile.leads`. The next launch does not wait, so it starts only after
/// this wait.
void leadNextLaunch(Emitter &b);

/// For a kernel with `rtile.follows`: lets the next launch start, and waits for nothing. One of its
/// threads must call `awaitGrid` before it ends.
void followEarlierLaunch(Emitter &b);

/// Waits until the launch before has brought the i32 at `address` to `amount`.
void awaitCount(Emitter &b, mlir::Value address, mlir::Value amount, bool trapOnStall);

/// Runs `emit` at the end of `b`'s block, and waits for the earlier launch as late in that code
/// as it can. Reading parameters and working out addresses takes a small kernel as long as its
/// loads do.
void awaitEarlierLaunchLate(Emitter &b, llvm::function_ref<void()> emit);

} // namespace raddle::nvidia

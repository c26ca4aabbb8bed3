// The rules behind -rtile-choose-copies and -rtile-allocate. The GPU lowering checks IR that was
// written by hand against them.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// Who should do `push`, in a kernel that has its roles.
Copier bestCopier(PushOp push);

struct RoleThreads {
  int64_t all() const { return producer + consumers; }

  /// 0 for a producer that has nothing to do.
  int64_t producer, consumers;
};

RoleThreads threadsOf(KernelOp kernel);

/// The registers that each thread has when its block starts.
int64_t registersAtLaunch(KernelOp kernel);

/// Whether a dot multiplies bytes, and its result has 128 columns or more.
bool isWideByteDot(StartDotOp dot);

/// The most columns of a dot that one wgmma takes. Wideners leave a thread too few registers at
/// launch for more than 128.
int64_t columnsAtOnce(StartDotOp dot);

/// What a thread holds of such a wgmma's result and of the dot's first operand. Where a thread has
/// few registers at launch, ptxas needs that to fit them, less those that it reserves.
int64_t registersOf(StartDotOp dot);
inline constexpr int64_t kFewRegisters = 128, kReservedRegisters = 24;

/// Where a ring's stages lie, from its offset on.
struct RingSpan {
  int64_t stageBytes;
  /// From one stage to the next. It is twice a stage for twins, whose stages take turns.
  int64_t stride;
  /// For the second of two twins, the first.
  RingOp sharesWith;
};

RingSpan spanOf(RingOp ring);

/// These two do their passes' work on whatever has not been decided yet.
void chooseCopies(KernelOp kernel);
void allocate(KernelOp kernel);

} // namespace raddle::tile

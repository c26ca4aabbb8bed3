#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"
#include "raddle/Routing/Target.h"

namespace raddle::nvidia {

/// Reports what in `kernel` the hardware or the lowering cannot do. What passes always lowers.
mlir::LogicalResult checkKernel(tile::KernelOp kernel, Target target);

/// The most rows of a TMA box, and the most columns of a wgmma.
inline constexpr int64_t kMaxExtent = 256;

/// The registers of each thread of a role.
struct RegisterBudget {
  uint32_t producer, consumer;
};

RegisterBudget registerBudget(tile::KernelOp kernel, int64_t consumers);

} // namespace raddle::nvidia

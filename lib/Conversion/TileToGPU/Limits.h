#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"
#include "raddle/Routing/Target.h"

namespace raddle::nvidia {

/// Reports what in `kernel` the hardware or the lowering cannot do. What passes always lowers. Its
/// copies must be chosen, and its roles and rings allocated.
mlir::LogicalResult checkKernel(tile::KernelOp kernel, Target target);

} // namespace raddle::nvidia

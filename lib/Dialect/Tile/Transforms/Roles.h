#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// Puts a kernel's work into its consumers, and gives it a producer: one with its pushes, or else
/// an empty one.
mlir::LogicalResult assignRoles(KernelOp kernel, bool producerPushes);

} // namespace raddle::tile

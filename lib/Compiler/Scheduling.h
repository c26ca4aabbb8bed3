// The part of a GPU's schedule that the CPU can run too.
#pragma once

#include "mlir/Pass/PassManager.h"
#include "raddle/Routing/Target.h"

namespace raddle {

/// Adds the passes on a kernel that come before its roles are split, and so leave it sequential.
void scheduleSequentially(mlir::OpPassManager &kernel, Target target);

} // namespace raddle

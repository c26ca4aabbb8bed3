#pragma once

#include "mlir/Pass/Pass.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

#define GEN_PASS_DECL
#define GEN_PASS_REGISTRATION
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

} // namespace raddle::tile

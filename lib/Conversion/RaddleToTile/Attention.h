#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

/// Adds the kernel of `op` to `symbols`, and emits its checks and its launch at `host`. `views`
/// maps the op's operands, and those of its results that are wanted, into the host function.
void lowerAttention(AttentionOp op, const mlir::IRMapping &views, TileBuilder &host,
                    mlir::SymbolTable &symbols);

} // namespace raddle

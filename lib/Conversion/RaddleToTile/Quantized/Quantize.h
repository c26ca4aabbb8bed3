// The kernels that turn whole arrays into codes, and back.
#pragma once

#include "Conversion/RaddleToTile/Quantized/Stored.h"

namespace raddle {

/// Stores the values of `from` in the view `to`.
void launchDequantize(Host &host, Stored from, mlir::Value to);

/// The arrays that `op` writes, and its rule.
Part resultsOf(Host &host, QuantizeOp op);

} // namespace raddle

// Chains: dots that add their products with one stage to the same sums, one straight after another.
//
//     %low  = rtile.start_dot %a, %keys
//     %half = rtile.wait %low
//     %both = rtile.start_dot %b, %keys into %half
//
// The tensor cores keep such dots in order, so a GPU leaves out the wait between them, and the
// passes treat a chain as one dot.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// The dot that continues the one that `op` waits for, or null if `op` is no wait within a chain.
StartDotOp continuationAt(mlir::Operation *op);

/// The last dot of the chain that starts with `dot`, which may be that dot itself.
StartDotOp endOfChain(StartDotOp dot);

} // namespace raddle::tile

// The terms of each query's row, which every sweep reads; see `RowTerm`.
#pragma once

#include "Conversion/RaddleToTile/Gradient/Sweeps.h"

namespace raddle::gradient {

/// Gives the call its terms, and empties `shared` if it has sums. `blocks` lists the queries in
/// steps of the sweep by keys. If the gradient of sinks is wanted, it returns each row's share of
/// that, as `[Hq,rows]`.
mlir::Value launchTerms(Call &call, mlir::Value blocks, SharedSums shared);

/// An `lse` that is huge, as beside a bias of -1e9, has lost the number of its keys to rounding.
/// This finds the greatest score and the sum of such rows afresh.
void repairTerms(Call &call);

} // namespace raddle::gradient

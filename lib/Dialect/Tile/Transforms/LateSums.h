// Runs a dot one step late, so that the consumers need not keep in step.
#pragma once

#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// A dot that reads what all consumers have just stashed makes each wait for the others. They then
/// do their work on registers at the same time, while the tensor cores idle. If that dot's result
/// is only accumulated, it can take the stash of the step before instead:
///
///     stash zeros
///     for step in 0..n:  ...; stash(step); dot(step - 1); if step > 0: accumulate(step - 1)
///     dot(n - 1); if n > 0: accumulate(n - 1)
void delaySum(AccumulateOp sum);

} // namespace raddle::tile

// Rows that a grouped matmul stores in the order that the next one wants.
//
// A `dealt` plan takes x with its terms in another order, and a launch to copy them costs a layer
// of few rows several percent. So where one matmul's result is only the x of another, and the two
// change plans at the same numbers of rows, the first stores it in that order.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

/// Whether plan number `plan` of `matmul`, which may be null, stores its result so.
bool dealsEarly(GroupedMatmulOp matmul, size_t plan);

} // namespace raddle

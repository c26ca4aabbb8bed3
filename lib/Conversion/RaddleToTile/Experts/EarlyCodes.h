// Rows that a grouped matmul quantises before it stores them.
//
// Between the two matmuls of an FP8 layer, each 128 columns of a row get a scale. A work item of
// the plan for many rows holds just those columns, so it writes the codes itself, and the values
// never go to memory. They are the codes that the `raddle.quantize` would give, whose own kernel
// then runs only after the plans for few rows.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

/// The op whose results the last plan of `matmul` writes in the place of its own, or null.
QuantizeOp earlyCodesOf(GroupedMatmulOp matmul);

} // namespace raddle

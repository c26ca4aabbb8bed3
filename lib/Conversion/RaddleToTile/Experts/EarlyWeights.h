// Router weights that are applied before an expert's result is rounded to f16.
//
// f16 ends at 65,504, so a result of 131,072 cannot be stored, although with a weight of 1/8 it
// adds only 16,384 to its token. So where a grouped matmul of f16 feeds only a weighted combine,
// the matmul applies each weight below 1 in magnitude, and the combine applies the others. What is
// stored is then no larger than the result, and no larger than its weighted term.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

/// The matmul that applies the small weights of `combine`, or null.
GroupedMatmulOp weighingMatmulOf(MoeCombineOp combine);

/// The combine's weights, and the sort's tokens and choices, if `matmul` applies the small weights.
Values earlyWeightsOf(GroupedMatmulOp matmul);

/// Two factors whose product is `weight`: the matmul's and the combine's.
mlir::Value earlyFactor(Emitter &b, mlir::Value weight);
mlir::Value lateFactor(Emitter &b, mlir::Value weight);

} // namespace raddle

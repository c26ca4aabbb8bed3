// The kernels of an attention op. Each is given its arguments by name, and written on tiles.
// Arguments that an op does not need are null.
#pragma once

#include "Conversion/RaddleToTile/Attention/Arguments.h"

namespace raddle {

void buildAttention(const Kernel &kernel);

/// The heads, of `heads`, whose `keys` keys each fit the L2 together.
mlir::Value headGroup(TileBuilder &b, const AttentionProblem &problem, mlir::Value keys,
                      mlir::Value heads);

struct PlanArguments : SequenceArguments {
  ArgumentList list();

  mlir::Value qOffsets, sequences, queries;
  /// With both routes, a sequence of up to this many queries takes the split one.
  mlir::Value fewQueries;
  /// The most that a sequence may have.
  mlir::Value parts;
  WorkList tiled, split, merges;
};

/// The kernel, of one work item, that lists the work of the others.
void buildPlan(TileBuilder &b, AttentionOp op, const PlanArguments &arguments);

struct PartsArguments {
  ArgumentList list();

  /// `partLse` is `[Hkv,partials]` here.
  mlir::Value partOut, partLse, out, lse, parts, sinks;
  WorkList work;
};

/// A work item of the merge has this many channels of one row.
inline constexpr int64_t kMergeChannels = 64;

inline int64_t mergeItemsPerQuery(const AttentionProblem &problem) {
  return problem.queryHeads * llvm::divideCeilSigned(problem.valueDim, kMergeChannels);
}

/// The kernel that merges the split route's parts.
void buildPartsMerge(TileBuilder &b, const AttentionProblem &problem,
                     const PartsArguments &arguments);

} // namespace raddle

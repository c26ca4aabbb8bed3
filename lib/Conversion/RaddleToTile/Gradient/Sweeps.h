// The kernels that sum the gradients of q, k and v. An item has one block of one head, and meets
// the blocks of the other side in turn.
#pragma once

#include "Conversion/RaddleToTile/Gradient/Blocks.h"

namespace raddle::gradient {

tile::ScheduleAttr scheduleOf(SweepAttr sweep);

/// In a fused sweep, the gradient of each block of queries is a sum that the blocks of keys share.
struct SharedSums {
  ArgumentList list() { return {{"sums", &sums}, {"counts", &counts}}; }

  mlir::Value sums;
  /// Null if the order is free.
  mlir::Value counts;
};

/// `queryBlocks` lists the queries in steps of the sweep by keys.
SharedSums makeSharedSums(Call &call, mlir::Value queryBlocks);
mlir::Value sumIndexOf(TileBuilder &b, AttentionGradOp op, mlir::Value block, mlir::Value head);

/// Gives the gradients of k and v that are wanted, and with `shared` sums that of q too.
void sweepByKeys(Call &call, mlir::Value queryBlocks, const SharedSums &shared);
void sweepByQueries(Call &call);

} // namespace raddle::gradient

// What the passes that add rings share.
#pragma once

#include "mlir/IR/Builders.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle::tile {

/// The stages that the schedule gives a ring which is filled where `op` stands.
inline int64_t stagesAt(mlir::Operation *op) {
  ScheduleAttr schedule = op->getParentOfType<KernelOp>().getScheduleOrDefault();
  return op->getParentOfType<StreamOp>() ? schedule.getStages() : schedule.getPrefetch() ? 2 : 1;
}

/// A ring for tiles like `tile`, and named after it.
inline mlir::Value declareRing(mlir::OpBuilder &top, mlir::Value tile, int64_t stages) {
  mlir::Location loc = tile.getLoc();
  if (auto name = llvm::dyn_cast<mlir::NameLoc>(loc))
    loc = mlir::NameLoc::get(top.getStringAttr(name.getName().getValue() + "_ring"), loc);
  return RingOp::create(top, loc,
                        RingType::get(top.getContext(), stages, heldTile(tile.getType())));
}

} // namespace raddle::tile

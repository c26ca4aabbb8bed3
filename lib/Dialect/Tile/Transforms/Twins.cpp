#include "Dialect/Tile/Transforms/Twins.h"

#include "Dialect/Tile/Transforms/Hardware.h"

using namespace mlir;

namespace raddle::tile {

/// Whether `dot` alone reads its ring, and takes a stage of it each time that it runs.
static bool ownsItsRing(StartDotOp dot) {
  auto acquire = dot.getB().getDefiningOp<AcquireOp>();
  // Twins' stages take turns in shared memory, which only a push allows for.
  return acquire && llvm::none_of(acquire.getRing().getUsers(), llvm::IsaPred<StashOp, RelayOp>) &&
         acquire->getBlock() == dot->getBlock() && dot.getA() != dot.getB() &&
         llvm::count_if(acquire.getRing().getUsers(), llvm::IsaPred<AcquireOp>) == 1 &&
         llvm::count_if(readersOf(acquire), llvm::IsaPred<StartDotOp>) == 1;
}

StartDotOp twinOf(StartDotOp first) {
  auto second = dyn_cast_or_null<StartDotOp>(first->getNextNode());
  if (!second || isa_and_nonnull<StartDotOp>(first->getPrevNode()) || !ownsItsRing(first) ||
      !ownsItsRing(second))
    return nullptr;
  bool alike = first.getA() == second.getA() && !first.getInit() == !second.getInit() &&
               first.getTransposed() == second.getTransposed() &&
               first.getTransposedA() == second.getTransposedA() &&
               ringOf(first).getType() == ringOf(second).getType();
  // Rows continue from one stage into the next only if each stage is a single panel, and columns
  // only if they fill their panels.
  TileType right = first.getB().getType().getTile();
  bool adjacent =
      first.getTransposed() ? depthOf(first) == panelColumnsOf(right) : right == storedTile(right);
  // With three consumers, the two would not fit the registers.
  TileType result = first.getType().getTile();
  bool fits = 2 * result.getColumns() <= kMaxExtent && result.getRows() <= 2 * kConsumerRows;
  return alike && adjacent && fits ? second : nullptr;
}

bool isSecondTwin(StartDotOp dot) {
  auto first = dyn_cast_or_null<StartDotOp>(dot->getPrevNode());
  return first && twinOf(first);
}

Value ringOf(StartDotOp dot) { return dot.getB().getDefiningOp<AcquireOp>().getRing(); }

int64_t depthOf(StartDotOp dot) {
  TileType right = dot.getB().getType().getTile();
  return dot.getTransposed() ? right.getColumns() : right.getRows();
}

} // namespace raddle::tile

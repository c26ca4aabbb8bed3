#include "Dialect/Tile/Transforms/Chains.h"

using namespace mlir;

namespace raddle::tile {

StartDotOp continuationAt(Operation *op) {
  auto wait = dyn_cast<WaitOp>(op);
  if (!wait || wait.getAfter() || !wait->hasOneUse())
    return nullptr;
  auto next = dyn_cast<StartDotOp>(wait->getNextNode());
  auto earlier = wait.getPending().getDefiningOp<StartDotOp>();
  if (!next || next.getInit() != wait.getTile() || next.getB() != earlier.getB() ||
      earlier->getNextNode() != wait || !isa<StageType>(earlier.getA().getType()))
    return nullptr;
  // Without the wait, the earlier dot reads its first operand for as long as the next one runs.
  for (Operation *after = next; after != *next->user_begin(); after = after->getNextNode())
    if (isa<ReleaseOp>(after) || after->getNumRegions() != (isa<MapOp>(after) ? 1 : 0))
      return nullptr;
  return next;
}

StartDotOp endOfChain(StartDotOp dot) {
  while (StartDotOp next = continuationAt(dot->getNextNode()))
    dot = next;
  return dot;
}

} // namespace raddle::tile

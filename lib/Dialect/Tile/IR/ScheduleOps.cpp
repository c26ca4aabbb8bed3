// The verifiers of the ops of rings and roles.
#include "Dialect/Tile/IR/Constraints.h"

using namespace mlir;
using namespace raddle::tile;

LogicalResult PushOp::verify() {
  if (isSliced(getView()))
    return emitOpError("(C4) cannot push from a slice");
  return verifyAccess(*this, getView(), getIndices(), getRing().getType().getTile(), false);
}

LogicalResult RelayOp::verify() {
  TileType from = getFrom().getType().getTile(), to = getRing().getType().getTile();
  bool fits = getFormat() ? codesPerByte(*getFormat()) == 1 && to.getElementBytes() == 2
                          : to == from && to.getRows() == 128;
  if (!fits || !from.getElementType().isInteger(8) || from.getShape() != to.getShape() ||
      getFrom() == getRing())
    return emitOpError("(C1) cannot relay ") << from << " as " << to;
  return success();
}

static LogicalResult verifyHandOver(Operation *op) {
  SmallVector<SendOp> sends;
  SmallVector<ReceiveOp> receives;
  if (auto kernel = op->getParentOfType<KernelOp>()) {
    kernel.walk([&](SendOp send) { sends.push_back(send); });
    kernel.walk([&](ReceiveOp receive) { receives.push_back(receive); });
  }
  if (sends.size() != 1 || receives.size() != 1 || !sends[0]->getParentOfType<ProducerOp>() ||
      !receives[0]->getParentOfType<ConsumersOp>() ||
      sends[0].getOperandTypes() != receives[0].getResultTypes())
    return op->emitOpError(
        "(C1) needs one send in the producer, and one receive of its types in the consumers");
  return success();
}

LogicalResult SendOp::verify() { return verifyHandOver(*this); }
LogicalResult ReceiveOp::verify() { return verifyHandOver(*this); }

LogicalResult ConsumersOp::verify() {
  if (getCount() < 1 || getCount() > 3)
    return emitOpError("(C1) count must be from 1 to 3, got ") << getCount();
  return success();
}

#include "Dialect/Tile/IR/Constraints.h"

using namespace mlir;
using namespace raddle::tile;

LogicalResult raddle::tile::verifyAxis(Operation *op, ViewType view, uint64_t axis) {
  if (axis >= view.getShape().size())
    return op->emitOpError("(C1) ") << view << " has no axis " << static_cast<int64_t>(axis);
  return success();
}

LogicalResult raddle::tile::verifyIndices(Operation *op, ViewType view, ValueRange indices) {
  if (indices.size() != view.getShape().size())
    return op->emitOpError("(C1) needs ") << view.getRank() << " indices, got " << indices.size();
  return success();
}

LogicalResult raddle::tile::verifyAccess(Operation *op, Value viewValue, ValueRange indices,
                                         TileType tile, bool column) {
  auto view = cast<ViewType>(viewValue.getType());
  if (failed(verifyIndices(op, view, indices)))
    return failure();
  bool widens = isa<StoreOp>(op) && tile.getElementType().isF32() && view.getElementType().isF64();
  if (tile.getElementType() != view.getElementType() && !widens)
    return op->emitOpError("(C2) the tile holds ")
           << tile.getElementType() << ", but the view holds " << view.getElementType();
  if (column ? tile.getColumns() != 1 || viewValue.getDefiningOp<RowsOp>()
             : tile.getRows() > 1 && view.getRank() < 2)
    return op->emitOpError("(C3) cannot place ")
           << tile << (column ? " as a column" : "") << " in " << view;
  return success();
}

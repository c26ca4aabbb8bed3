#include "Conversion/RaddleToTile/Upstream/Constants.h"

#include "Conversion/RaddleToTile/Signature.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

LogicalResult checkConstant(arith::ConstantOp op) {
  if (isa<DenseResourceElementsAttr>(op.getValue()))
    return op.emitOpError("names a resource that the file lacks, or that has another size");
  auto elements = dyn_cast<DenseElementsAttr>(op.getValue());
  if (!elements || (elements.isSplat() && elements.size() > 1))
    return op.emitOpError("must list its elements, unless -raddle-fuse-elementwise made it a fill");
  return success();
}

void lower(arith::ConstantOp op, Host &host) {
  auto elements = cast<DenseElementsAttr>(op.getValue());
  ArrayRef<char> bytes = elements.getRawData();
  // A boolean takes a byte in memory.
  SmallVector<char> flags;
  if (elements.getElementType().isInteger(1))
    bytes = flags = llvm::to_vector_of<char>(elements.getValues<bool>());
  auto type = RankedTensorType::get(std::ssize(bytes), host.getI8Type());
  host.views.map(Value(op),
                 Value(host.make<DataOp>(hostType(op),
                                         cast<DenseIntElementsAttr>(
                                             DenseElementsAttr::getFromRawBuffer(type, bytes)))));
}

} // namespace raddle

// The ops of a graph that only change how memory is seen: reshapes, slices and transposes.
#include "Conversion/RaddleToTile/Host.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// Turns `taken` axes from `axis` on into those of `made`, of which the dynamic ones have `sizes`.
static Value reshape(Host &b, Value view, int64_t axis, int64_t taken, ArrayRef<int64_t> made,
                     const Values &sizes) {
  auto type = cast<ViewType>(view.getType());
  if (type.getShape().slice(axis, taken) == made)
    return view;
  SmallVector<int64_t> shape(type.getShape().take_front(axis));
  llvm::append_range(shape,
                     llvm::concat<const int64_t>(made, type.getShape().drop_front(axis + taken)));
  SmallVector<int64_t> strides(type.isStrided() ? shape.size() : 0, ShapedType::kDynamic);
  // A size past the limit is refused, so it must not wrap to one within it.
  auto narrowed = llvm::map_to_vector(
      sizes, [&](Value n) { return b.narrow(b.clamp(n, -1, 2 * RADDLE_MAX_AXIS)); });
  return b.make<ReshapeOp>(ViewType::get(b.getContext(), shape, type.getElementType(), strides),
                           view, axis, narrowed);
}

static Value slice(Host &b, Value view, tensor::ExtractSliceOp op) {
  auto number = [&](OpFoldResult given) {
    std::optional<int64_t> known = getConstantIntValue(given);
    return b.clamp(known ? b.i64(*known) : b.viewOf(cast<Value>(given)), -1, 2 * RADDLE_MAX_AXIS);
  };
  for (int64_t axis = 0; axis < op.getType().getRank(); ++axis) {
    Value begin = number(op.getMixedOffsets()[axis]), count = number(op.getMixedSizes()[axis]),
          end = b.add(begin, count), whole = b.size(view, axis);
    b.make<RequireOp>(b.bitAnd(b.gt(b.min(begin, count), -1), b.le(end, whole)),
                      "a slice from {} to {} does not lie in an axis of {}",
                      Values{begin, end, whole});
    view = b.slice(view, axis, b.narrow(begin), b.narrow(end));
    view = reshape(b, view, axis, 1, op.getType().getDimSize(axis), {});
  }
  return view;
}

void lowerView(Operation *op, Host &host) {
  Value view = host.viewOf(op->getOperand(0));
  auto type = cast<ShapedType>(op->getResult(0).getType());
  if (auto transpose = dyn_cast<linalg::TransposeOp>(op)) {
    view = host.permute(view, transpose.getPermutation());
  } else if (auto part = dyn_cast<tensor::ExtractSliceOp>(op)) {
    view = slice(host, view, part);
  } else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
    for (const ReassociationIndices &group : expand.getReassociationIndices()) {
      Values sizes;
      for (int64_t axis : group)
        if (type.isDynamicDim(axis))
          sizes.push_back(host.viewOf(expand.getOutputShape()[type.getDynamicDimIndex(axis)]));
      view = reshape(host, view, group[0], 1, type.getShape().slice(group[0], group.size()), sizes);
    }
  } else {
    auto collapse = dyn_cast<tensor::CollapseShapeOp>(op);
    for (int64_t axis = 0; axis < type.getRank(); ++axis) {
      int64_t taken = collapse ? std::ssize(collapse.getReassociationIndices()[axis]) : 1;
      Values sizes(type.isDynamicDim(axis) ? 1 : 0, host.i64(1));
      for (int64_t i = 0; i < taken && !sizes.empty(); ++i)
        sizes[0] = host.mul(sizes[0], host.size(view, axis + i));
      view = reshape(host, view, axis, taken, type.getDimSize(axis), sizes);
    }
  }
  host.views.map(Value(op->getResult(0)), view);
}

} // namespace raddle

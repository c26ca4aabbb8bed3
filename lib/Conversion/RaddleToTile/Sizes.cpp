#include "Conversion/RaddleToTile/Sizes.h"

#include "Conversion/RaddleToTile/Signature.h"
#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "raddle-c/module_format.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"

#include <numeric>

using namespace mlir;

namespace raddle {

/// Past the limit of an axis, a larger factor changes nothing.
static int64_t times(int64_t a, int64_t b) {
  return std::min(std::min(a, 2 * RADDLE_MAX_AXIS) * std::min(b, 2 * RADDLE_MAX_AXIS),
                  2 * RADDLE_MAX_AXIS);
}

/// The one dynamic axis in a group of `tensor`'s, with the product of the others as its factor.
static SizeSource onlyDynamicAxis(Value tensor, ArrayRef<int64_t> group) {
  SizeSource found;
  for (int64_t axis : group) {
    int64_t size = cast<ShapedType>(tensor.getType()).getDimSize(axis);
    if (ShapedType::isStatic(size))
      found.factor = times(found.factor, size);
    else if (found.source)
      return {};
    else
      found = {tensor, axis, found.factor};
  }
  return found;
}

static SizeSource expandedSize(tensor::ExpandShapeOp op, int64_t axis) {
  int64_t from = op.getCorrespondingSourceDim(axis);
  SizeSource own = onlyDynamicAxis(op, op.getReassociationIndices()[from]);
  Value given = op.getOutputShape()[op.getType().getDynamicDimIndex(axis)];
  if (own.source && own.factor != 0 && !given.getDefiningOp<tensor::DimOp>())
    return {op.getSrc(), from, 1, own.factor};
  return {given};
}

SizeSource sizeStep(Value tensor, int64_t axis) {
  Operation *op = tensor.getDefiningOp();
  if (auto dim = dyn_cast<tensor::DimOp>(op); dim && dim.getConstantIndex())
    return {dim.getSource(), dim.getConstantIndex().value_or(0)};
  if (auto product = dyn_cast<arith::MulIOp>(op))
    if (std::optional<int64_t> factor = getConstantIntValue(product.getRhs()); factor > 0)
      return {product.getLhs(), 0, factor.value_or(1)};
  if (!isa<ShapedType>(tensor.getType()) || !cast<ShapedType>(tensor.getType()).isDynamicDim(axis))
    return {};
  if (auto empty = dyn_cast<tensor::EmptyOp>(op))
    return {empty.getDynamicSize(axis)};
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op))
    return {dyn_cast<Value>(slice.getMixedSizes()[axis])};
  if (auto styled = dyn_cast<DestinationStyleOpInterface>(op))
    return {styled.getTiedOpOperand(cast<OpResult>(tensor))->get(), axis};
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    return onlyDynamicAxis(collapse.getSrc(), collapse.getReassociationIndices()[axis]);
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return expandedSize(expand, axis);
  if (isa<BuildMaskOp>(op))
    return {op->getOperand(1 + axis)};
  if (auto table = dyn_cast<BlockTableOp>(op))
    return axis == 3 ? SizeSource{table.getColumns()} : SizeSource{table.getCounts()[0], axis};
  if (auto sort = dyn_cast<MoeSortOp>(op))
    return {sort.getIds(), 0,
            tensor == sort.getPlaces() ? 1 : sort.getIds().getType().getDimSize(1)};
  if (auto gradient = dyn_cast<AttentionGradOp>(op))
    return {gradient.operandOf(tensor), axis};
  if (isa<AppendOp>(op))
    return {rotatedInput(tensor), axis};
  if (standsForParts(op) || isa<QuantizeOp, DequantizeOp>(op))
    return {op->getOperand(0), axis};
  if (auto matmul = dyn_cast<GroupedMatmulOp>(op); matmul && matmul.getGather())
    return {matmul.getGather(), axis};
  return {op->getOperand(isa<MoeDispatchOp, MoeCombineOp>(op) ? 1 : 0),
          isa<MoeCombineOp>(op) ? 1 : axis};
}

SizeSource sizeSource(Value tensor, int64_t axis) {
  SizeSource found = {tensor, axis};
  while (found.source.getDefiningOp()) {
    SizeSource step = sizeStep(found.source, found.axis);
    if (!step.source)
      break;
    int64_t factor = times(found.factor, step.factor), divisor = times(found.divisor, step.divisor);
    int64_t common = std::gcd(factor, divisor);
    found = {step.source, step.axis, factor / common, divisor / common};
  }
  return found;
}

SmallVector<int64_t> dynamicAxes(Value tensor) {
  auto type = cast<RankedTensorType>(tensor.getType());
  return llvm::filter_to_vector(llvm::seq(type.getRank()),
                                [&](int64_t axis) { return type.isDynamicDim(axis); });
}

} // namespace raddle

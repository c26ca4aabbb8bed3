// The ops of `linalg`, `tensor`, `arith` and `math` that a graph may hold, as they are written.
#include "Reference/Ops.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"

#include <cmath>

using namespace mlir;

namespace raddle::reference {
namespace {

Scalar get(const Array &array, int64_t flat) {
  flat = array.shape.empty() ? 0 : flat;
  return array.integers.empty() ? Scalar{0, array.reals[flat]} : Scalar{array.integers[flat], 0};
}

void set(Array &array, int64_t flat, Scalar value) {
  if (array.integers.empty())
    array.reals[flat] = value.real;
  else
    array.integers[flat] = value.integer;
}

Array zerosFor(Value value, std::vector<int64_t> shape) {
  Array array = {std::move(shape), {}, {}};
  if (getElementTypeOrSelf(value).isFloat())
    array.reals.resize(llvm::product_of(array.shape));
  else
    array.integers.resize(llvm::product_of(array.shape));
  return array;
}

/// The shape of `result`, whose dynamic axes have the `given` sizes in turn.
std::vector<int64_t> shapeOf(Value result, ValueRange given, Environment &values) {
  std::vector<int64_t> shape;
  if (auto type = dyn_cast<ShapedType>(result.getType()))
    shape = type.getShape();
  for (int64_t &size : shape) {
    if (ShapedType::isDynamic(size)) {
      size = values.entry(given.front(), 0);
      given = given.drop_front();
    }
  }
  return shape;
}

/// 0 outside the array.
Scalar elementAt(const Array &array, ArrayRef<Scalar> indices) {
  int64_t flat = 0;
  for (auto [index, size] : llvm::zip(indices, array.shape)) {
    if (index.integer < 0 || index.integer >= size)
      return {};
    flat = flat * size + index.integer;
  }
  return get(array, flat);
}

Array arrayOf(Value result, DenseElementsAttr elements) {
  Array array = zerosFor(result, elements.getType().getShape());
  if (array.integers.empty())
    llvm::transform(elements.getValues<APFloat>(), array.reals.begin(),
                    [](const APFloat &x) { return x.convertToDouble(); });
  else
    llvm::transform(elements.getValues<APInt>(), array.integers.begin(), [](const APInt &x) {
      return x.getBitWidth() == 1 ? int64_t{x.isOne()} : x.getSExtValue();
    });
  return array;
}

bool runBody(linalg::LinalgOp op, ArrayRef<int64_t> at, DenseMap<Value, Scalar> &scalars,
             Environment &values) {
  auto scalarOf = [&](Value x) { return scalars.contains(x) ? scalars[x] : get(values[x], 0); };
  for (Operation &each : op.getBlock()->without_terminator()) {
    if (auto extract = dyn_cast<tensor::ExtractOp>(each)) {
      Scalar element = elementAt(values[extract.getTensor()],
                                 llvm::map_to_vector(extract.getIndices(), scalarOf));
      scalars[extract] = element;
      continue;
    }
    auto index = dyn_cast<linalg::IndexOp>(each);
    std::optional<Scalar> result =
        index ? Scalar{at[index.getDim()], 0}
              : compute(&each, llvm::map_to_vector(each.getOperands(), scalarOf));
    if (!result)
      return false;
    scalars[each.getResult(0)] = *result;
  }
  for (auto [result, yielded] :
       llvm::zip(op->getResults(), op.getBlock()->getTerminator()->getOperands())) {
    Scalar value = scalarOf(yielded);
    scalars[result] = value;
  }
  return true;
}

bool runLoops(linalg::LinalgOp op, Environment &values) {
  SmallVector<AffineMap> maps = op.getIndexingMapsArray();
  SmallVector<int64_t> sizes(op.getNumLoops()), at(op.getNumLoops());
  for (auto [map, operand] : llvm::zip(maps, op->getOperands())) {
    if (!AffineMap(map).dropZeroResults().isProjectedPermutation())
      return false;
    for (auto [index, size] : llvm::zip(map.getResults(), values[operand].shape))
      if (auto loop = dyn_cast<AffineDimExpr>(index))
        sizes[loop.getPosition()] = size;
  }
  for (auto [result, init] : llvm::zip(op->getResults(), op.getDpsInits()))
    values[result] = values[init];
  auto placeIn = [&](OpOperand &operand) {
    int64_t flat = 0;
    for (auto [index, size] :
         llvm::zip(maps[operand.getOperandNumber()].getResults(), values[operand.get()].shape))
      flat = flat * size +
             (isa<AffineDimExpr>(index) ? at[cast<AffineDimExpr>(index).getPosition()] : 0);
    return flat;
  };
  DenseMap<Value, Scalar> scalars;
  for (int64_t remaining = llvm::product_of(sizes); remaining > 0; --remaining) {
    for (OpOperand *operand : op.getOpOperandsMatchingBBargs())
      scalars[op.getMatchingBlockArgument(operand)] =
          get(values[op.isDpsInit(operand) ? op.getTiedOpResult(operand) : operand->get()],
              placeIn(*operand));
    if (!runBody(op, at, scalars, values))
      return false;
    for (OpOperand &init : op.getDpsInitsMutable())
      set(values[op.getTiedOpResult(&init)], placeIn(init), scalars[op.getTiedOpResult(&init)]);
    for (size_t loop = at.size(); loop > 0 && ++at[loop - 1] == sizes[loop - 1]; --loop)
      at[loop - 1] = 0;
  }
  return true;
}

Array softmax(Array array, size_t axis) {
  int64_t count = array.shape[axis],
          step = llvm::product_of(ArrayRef(array.shape).drop_front(axis + 1));
  for (int64_t first = 0; first < std::ssize(array.reals); ++first) {
    if (first / step % count != 0)
      continue;
    double top = kNothing, sum = 0;
    for (int64_t i = 0; i < count; ++i)
      top = std::max(top, array.reals[first + i * step]);
    for (int64_t i = 0; i < count; ++i)
      sum += std::exp(array.reals[first + i * step] - top);
    for (int64_t i = 0; i < count; ++i)
      array.reals[first + i * step] = std::exp(array.reals[first + i * step] - top) / sum;
  }
  return array;
}

Array sliceOf(tensor::ExtractSliceOp op, Environment &values) {
  const Array &source = values[op.getSource()];
  Array part = zerosFor(op, shapeOf(op, op.getSizes(), values));
  auto firsts = llvm::map_to_vector(op.getMixedOffsets(), [&](OpFoldResult given) {
    return values.entry(dyn_cast<Value>(given), 0, getConstantIntValue(given).value_or(0));
  });
  for (int64_t flat = 0; flat < llvm::product_of(part.shape); ++flat) {
    int64_t from = 0, rest = flat, stride = 1;
    for (size_t axis = firsts.size(); axis-- > 0;
         rest /= part.shape[axis], stride *= source.shape[axis])
      from += (firsts[axis] + rest % part.shape[axis]) * stride;
    set(part, flat, get(source, from));
  }
  return part;
}

bool runElementwise(Operation *op, Environment &values) {
  Value result = op->getResult(0);
  Array out = zerosFor(result, op->getNumOperands() == 0 ? shapeOf(result, {}, values)
                                                         : values[op->getOperands().back()].shape);
  for (int64_t flat = 0; flat < llvm::product_of(out.shape); ++flat) {
    std::optional<Scalar> element = compute(
        op, llvm::map_to_vector(op->getOperands(), [&](Value x) { return get(values[x], flat); }));
    if (!element)
      return false;
    set(out, flat, *element);
  }
  values[result] = std::move(out);
  return true;
}

} // namespace

bool runUpstream(Operation *op, Environment &values) {
  if (auto structured = dyn_cast<linalg::LinalgOp>(op))
    return runLoops(structured, values);
  // The compiled function has already refused a call that fails one.
  if (op->getNumResults() != 1)
    return isa<cf::AssertOp>(op);
  Value result = op->getResult(0);
  if (auto normalize = dyn_cast<linalg::SoftmaxOp>(op)) {
    values[result] = softmax(values[normalize.getInput()], normalize.getDimension());
  } else if (DenseElementsAttr elements; matchPattern(op, m_Constant(&elements))) {
    values[result] = arrayOf(result, elements);
  } else if (isa<tensor::EmptyOp>(op)) {
    values[result] = zerosFor(result, shapeOf(result, op->getOperands(), values));
  } else if (auto dim = dyn_cast<tensor::DimOp>(op)) {
    values[result].integers = {values[dim.getSource()].shape[values.entry(dim.getIndex(), 0)]};
  } else if (isa<tensor::CastOp>(op)) {
    values[result] = values[op->getOperand(0)];
  } else if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op)) {
    values[result] = sliceOf(slice, values);
  } else if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op)) {
    (values[result] = values[expand.getSrc()]).shape =
        shapeOf(result, expand.getOutputShape(), values);
  } else if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op)) {
    const Array &source = values[collapse.getSrc()];
    std::vector<int64_t> shape;
    for (const ReassociationIndices &group : collapse.getReassociationIndices())
      shape.push_back(llvm::product_of(ArrayRef(source.shape).slice(group[0], group.size())));
    (values[result] = source).shape = shape;
  } else {
    return op->hasTrait<OpTrait::Elementwise>() || isa<arith::ConstantOp>(op)
               ? runElementwise(op, values)
               : false;
  }
  return true;
}

} // namespace raddle::reference

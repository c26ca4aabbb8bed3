#include "Dialect/Raddle/Transforms/Raising/Sizes.h"

#include "mlir/Dialect/Tensor/IR/Tensor.h"
#include "mlir/IR/Matchers.h"
#include "mlir/Interfaces/DestinationStyleOpInterface.h"
#include "raddle-c/module_format.h"
#include "llvm/Support/CheckedArithmetic.h"

using namespace mlir;

namespace raddle::raising {

/// What is further back than this is an unknown of its own.
constexpr int kDeepest = 512;
constexpr size_t kMostUnknowns = 8;

std::optional<Size> operator*(const Size &a, const Size &b) {
  std::optional<int64_t> factor = llvm::checkedMul(a.factor, b.factor);
  if (!factor || a.unknowns.size() + b.unknowns.size() > kMostUnknowns)
    return std::nullopt;
  Size product = {*factor};
  if (*factor != 0)
    std::ranges::merge(a.unknowns, b.unknowns, std::back_inserter(product.unknowns));
  return product;
}

/// If it is exact. A division by a size of 0 has no result, so any will do.
static std::optional<Size> operator/(const Size &a, const Size &b) {
  if (b.factor <= 0 || a.factor % b.factor != 0 || !std::ranges::includes(a.unknowns, b.unknowns))
    return std::nullopt;
  Size quotient = {a.factor / b.factor};
  std::ranges::set_difference(a.unknowns, b.unknowns, std::back_inserter(quotient.unknowns));
  return quotient;
}

static std::optional<Size> operator+(const Size &a, const Size &b) {
  if (a.factor == 0 || b.factor == 0)
    return a.factor == 0 ? b : a;
  std::optional<int64_t> factor = llvm::checkedAdd(a.factor, b.factor);
  if (!factor || a.unknowns != b.unknowns)
    return std::nullopt;
  return Size{*factor} * Size{1, a.unknowns};
}

std::optional<Size> Sizes::ofAxis(Operation *op, Unknown wanted, int depth) {
  auto [tensor, axis] = wanted;
  auto sizeOf = [&](Value value, int64_t own = kScalar) { return find({value, own}, depth); };
  if (auto empty = dyn_cast<tensor::EmptyOp>(op))
    return sizeOf(empty.getDynamicSize(axis));
  if (auto styled = dyn_cast<DestinationStyleOpInterface>(op))
    return sizeOf(styled.getTiedOpOperand(cast<OpResult>(tensor))->get(), axis);
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return sizeOf(expand.getOutputShape()[expand.getType().getDynamicDimIndex(axis)]);
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op))
    return sizeOf(slice.getSizes()[slice.getType().getDynamicDimIndex(axis)]);
  if (auto reshape = dyn_cast<tensor::ReshapeOp>(op))
    if (auto sizes = reshape.getShape().getDefiningOp<tensor::FromElementsOp>())
      return sizeOf(sizes.getElements()[axis]);
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op)) {
    std::optional<Size> product = Size();
    for (ReassociationIndices group = collapse.getReassociationIndices()[axis]; int64_t own : group)
      product = product ? *product * sizeOf(collapse.getSrc(), own) : product;
    return product;
  }
  auto concat = dyn_cast<tensor::ConcatOp>(op);
  if (concat ? std::cmp_not_equal(concat.getDim(), axis)
             : isa<tensor::CastOp>(op) || op->hasTrait<OpTrait::Elementwise>())
    for (Value operand : op->getOperands())
      if (isa<RankedTensorType>(operand.getType()))
        return sizeOf(operand, axis);
  return std::nullopt;
}

std::optional<Size> Sizes::ofScalar(Operation *op, int depth) {
  auto operand = [&](unsigned number) { return find({op->getOperand(number), kScalar}, depth); };
  auto isWide = [](Type type) { return type.isIndex() || type.isInteger(64); };
  if (op->getNumResults() != 1 || !isWide(op->getResult(0).getType()))
    return std::nullopt;
  if (Value given = assumed.lookup(op->getResult(0)))
    return find({given, kScalar}, depth);
  if (APInt constant; matchPattern(op, m_ConstantInt(&constant)))
    return Size{constant.getSExtValue()};
  if (auto dim = dyn_cast<tensor::DimOp>(op)) {
    auto type = dyn_cast<RankedTensorType>(dim.getSource().getType());
    int64_t axis = dim.getConstantIndex().value_or(-1);
    if (type && axis >= 0 && axis < type.getRank())
      return find({dim.getSource(), axis}, depth);
  }
  if (isa<arith::SelectOp, arith::ExtUIOp>(op))
    if (std::optional<bool> holds = decide(op->getOperand(0), depth))
      return isa<arith::SelectOp>(op) ? operand(*holds ? 1 : 2) : Size{*holds ? 1 : 0};
  if (isa<arith::IndexCastOp>(op) && isWide(op->getOperand(0).getType()))
    return operand(0);
  if (isa<arith::MulIOp>(op))
    return operand(0) * operand(1);
  if (isa<arith::DivSIOp, arith::FloorDivSIOp, arith::CeilDivSIOp>(op))
    return operand(0) / operand(1);
  if (isa<arith::AddIOp, arith::SubIOp>(op))
    if (std::optional<Size> second = operand(1) * Size{isa<arith::SubIOp>(op) ? -1 : 1})
      return operand(0) + *second;
  if (isa<arith::MinSIOp, arith::MaxSIOp>(op))
    for (unsigned least : {0, 1})
      if (isLess(operand(1 - least), operand(least)) == false)
        return operand(isa<arith::MinSIOp>(op) ? least : 1 - least);
  return std::nullopt;
}

Size Sizes::find(Unknown wanted, int depth) {
  auto [value, axis] = wanted;
  if (axis != kScalar)
    if (int64_t size = cast<ShapedType>(value.getType()).getDimSize(axis);
        ShapedType::isStatic(size))
      return {size};
  if (auto found = known.find({value, axis}); found != known.end())
    return found->second;
  std::optional<Size> size;
  if (Operation *op = value.getDefiningOp(); op && depth < kDeepest)
    size = axis == kScalar ? ofScalar(op, depth + 1) : ofAxis(op, wanted, depth + 1);
  if (!size) {
    auto [number, isNew] = numbers.try_emplace({value, axis}, unknowns.size());
    if (isNew)
      unknowns.push_back(wanted);
    size = {1, {number->second}};
  }
  return known[{value, axis}] = *size;
}

std::optional<bool> Sizes::isLess(const Size &a, const Size &b) const {
  if (a == b)
    return false;
  auto boundsOf = [&](const Size &size) {
    auto least = static_cast<long double>(size.factor), most = least;
    for (unsigned number : size.unknowns) {
      if (unknowns[number].axis == kScalar)
        return std::pair<long double, long double>(-INFINITY, INFINITY);
      least = std::min<long double>(least * RADDLE_MAX_AXIS, 0);
      most = std::max<long double>(most * RADDLE_MAX_AXIS, 0);
    }
    return std::pair(least, most);
  };
  auto [leastA, mostA] = boundsOf(a);
  auto [leastB, mostB] = boundsOf(b);
  return mostA < leastB || leastA >= mostB ? std::optional(mostA < leastB) : std::nullopt;
}

std::optional<bool> Sizes::decide(Value condition, int depth) {
  using Test = arith::CmpIPredicate;
  auto compare = condition.getDefiningOp<arith::CmpIOp>();
  if (!compare || !compare.getType().isInteger(1) || compare.getPredicate() >= Test::ult)
    return std::nullopt;
  Size a = find({compare.getLhs(), kScalar}, depth), b = find({compare.getRhs(), kScalar}, depth);
  Test test = compare.getPredicate();
  std::optional<bool> holds;
  if (test != Test::eq && test != Test::ne)
    holds = test == Test::slt || test == Test::sge ? isLess(a, b) : isLess(b, a);
  else if (a == b || isLess(a, b) == true || isLess(b, a) == true)
    holds = a == b;
  if (holds && (test == Test::ne || test == Test::sge || test == Test::sle))
    return !*holds;
  return holds;
}

bool Sizes::followsArguments(const Size &size) const {
  return llvm::all_of(size.unknowns, [&](unsigned number) {
    return unknowns[number].axis != kScalar && isa<BlockArgument>(unknowns[number].value);
  });
}

std::optional<std::pair<Sizes::Unknown, Sizes::Unknown>> Sizes::equate(Size a, Size b) {
  Size common;
  std::ranges::set_intersection(a.unknowns, b.unknowns, std::back_inserter(common.unknowns));
  a = (a / common).value_or(a);
  b = (b / common).value_or(b);
  if (a == b || a.factor != b.factor || a.unknowns.size() != 1 || b.unknowns.size() != 1 ||
      !followsArguments(a) || !followsArguments(b))
    return std::nullopt;
  auto [kept, replaced] = std::minmax(a.unknowns[0], b.unknowns[0]);
  for (auto &[key, number] : numbers)
    number = number == replaced ? kept : number;
  known.clear();
  return std::pair(unknowns[kept], unknowns[replaced]);
}

Operation *Sizes::assume(Value computed, Value given) {
  Size size = of(computed);
  if (size.factor != 1 || size.unknowns.size() != 1 || !followsArguments(of(given)))
    return nullptr;
  Value own = unknowns[size.unknowns[0]].value;
  if (!own.getDefiningOp<arith::MinSIOp>() && !own.getDefiningOp<arith::MaxSIOp>())
    return nullptr;
  assumed[own] = given;
  known.clear();
  return own.getDefiningOp();
}

} // namespace raddle::raising

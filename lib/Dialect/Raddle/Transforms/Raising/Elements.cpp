#include "Dialect/Raddle/Transforms/Raising/Elements.h"

#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;
using linalg::LinalgOp;

namespace raddle {
namespace {

using Indices = SmallVector<AffineExpr>;

/// More than any caller has.
constexpr unsigned kDimensions = 8;

Element make(Value value, Indices at) {
  for (AffineExpr &index : at)
    index = simplifyAffineExpr(index, kDimensions, 0);
  return {value, at};
}

Element operandAt(LinalgOp op, OpOperand &operand, const Indices &loops) {
  return make(operand.get(),
              llvm::map_to_vector(op.getMatchingIndexingMap(&operand).getResults(),
                                  [&](AffineExpr index) { return index.replaceDims(loops); }));
}

/// The loops at which `op` gives an element of its result. Each reduction is at `reduced`.
std::optional<Indices> loopsFor(LinalgOp op, const Element &result, AffineExpr reduced) {
  AffineMap map = op.getIndexingMapMatchingResult(cast<OpResult>(result.value));
  if (!hasPlainIndices(map))
    return std::nullopt;
  Indices loops(op.getNumLoops());
  for (auto [index, given, size] : llvm::zip(map.getResults(), result.at,
                                             cast<ShapedType>(result.value.getType()).getShape())) {
    if (auto loop = dyn_cast<AffineDimExpr>(index))
      loops[loop.getPosition()] = given;
    else if (size != 1)
      return std::nullopt;
  }
  for (auto [loop, kind] : llvm::zip(loops, op.getIteratorTypesArray())) {
    if (static_cast<bool>(loop) != (kind == utils::IteratorType::parallel))
      return std::nullopt;
    loop = loop ? loop : reduced;
  }
  return loops;
}

std::optional<Element> beforeCollapse(tensor::CollapseShapeOp op, const Indices &at) {
  Indices source(op.getSrcType().getRank(), getAffineConstantExpr(0, op.getContext()));
  for (auto [group, whole] : llvm::zip(op.getReassociationIndices(), at)) {
    AffineExpr rest = whole;
    auto *outermost =
        llvm::find_if(group, [&](int64_t axis) { return op.getSrcType().getDimSize(axis) != 1; });
    for (auto *axis = group.end() - 1; axis > outermost; --axis) {
      int64_t size = op.getSrcType().getDimSize(*axis);
      if (size <= 0)
        return std::nullopt;
      source[*axis] = rest % size;
      rest = rest.floorDiv(size);
    }
    source[outermost == group.end() ? group.back() : *outermost] = rest;
  }
  return make(op.getSrc(), source);
}

std::optional<Element> beforeExpansion(tensor::ExpandShapeOp op, const Indices &at) {
  Indices source;
  for (const ReassociationIndices &group : op.getReassociationIndices()) {
    AffineExpr flat;
    for (int64_t axis : group) {
      int64_t size = op.getType().getDimSize(axis);
      if (flat && size <= 0)
        return std::nullopt;
      if (size != 1)
        flat = flat ? flat * size + at[axis] : at[axis];
    }
    source.push_back(flat ? flat : at[group.back()]);
  }
  return make(op.getSrc(), source);
}

/// Each reshape may repeat an index several times, so they could grow exponentially.
bool hasSmallIndices(const Element &element) {
  int budget = 200;
  return llvm::none_of(element.at, [&](AffineExpr index) {
    return index.walk([&](AffineExpr) { return WalkResult(failure(--budget < 0)); })
        .wasInterrupted();
  });
}

std::optional<Element> originalOf(const Element &element, bool casts) {
  if (auto argument = dyn_cast<BlockArgument>(element.value)) {
    auto op = dyn_cast<LinalgOp>(argument.getOwner()->getParentOp());
    OpOperand *operand = op ? op.getMatchingOpOperand(argument) : nullptr;
    if (!operand || !op.isDpsInput(operand))
      return std::nullopt;
    // Only an op that reads all of a tensor makes a copy of it.
    for (auto [index, size] :
         llvm::zip(op.getMatchingIndexingMap(operand).getResults(), op.getShape(operand)))
      if (!isa<AffineDimExpr>(index) && size != 1)
        return std::nullopt;
    return operandAt(op, *operand, element.at);
  }
  Operation *op = element.value.getDefiningOp();
  if (!isa<RankedTensorType>(element.value.getType()) &&
      !element.value.getType().isIntOrIndexOrFloat())
    return std::nullopt;
  if (isa<tensor::CastOp>(op) ? isa<RankedTensorType>(op->getOperand(0).getType())
                              : casts && isa<arith::ExtFOp, arith::TruncFOp>(op))
    return element.operand(0);
  if (isa<tensor::CollapseShapeOp, tensor::ExpandShapeOp>(op) && !hasSmallIndices(element))
    return std::nullopt;
  if (auto collapse = dyn_cast<tensor::CollapseShapeOp>(op))
    return beforeCollapse(collapse, element.at);
  if (auto expand = dyn_cast<tensor::ExpandShapeOp>(op))
    return beforeExpansion(expand, element.at);
  auto structured = dyn_cast<LinalgOp>(op);
  std::optional<Indices> loops = structured && structured.getNumReductionLoops() == 0
                                     ? loopsFor(structured, element, nullptr)
                                     : std::nullopt;
  if (!loops)
    return std::nullopt;
  return Element{structured.getBlock()->getTerminator()->getOperand(
                     cast<OpResult>(element.value).getResultNumber()),
                 *loops};
}

} // namespace

bool hasPlainIndices(AffineMap map) { return map.dropZeroResults().isProjectedPermutation(); }

Element elementOf(Value tensor) {
  Indices at(cast<ShapedType>(tensor.getType()).getRank());
  bindDimsList(tensor.getContext(), MutableArrayRef(at));
  return {tensor, at};
}

SmallVector<Element> trailOf(const Element &element, bool casts) {
  constexpr size_t kLongest = 64;
  SmallVector<Element> trail = {element};
  while (std::optional<Element> original =
             trail.size() < kLongest ? originalOf(trail.back(), casts) : std::nullopt)
    trail.push_back(*original);
  return trail;
}

std::optional<double> constantOf(const Element &element) {
  APFloat constant(0.0);
  Value value = sourceOf(element).value;
  if (!matchPattern(value, m_ConstantFloat(&constant)) || !isReal(getElementTypeOrSelf(value)))
    return std::nullopt;
  return constant.convertToDouble();
}

std::optional<Element> tensorOf(const Element &element) {
  for (const Element &copy : trailOf(element, /*casts=*/true))
    if (isa<RankedTensorType>(copy.value.getType()))
      return copy;
  return std::nullopt;
}

bool isInner(Value value) {
  auto name = dyn_cast<NameLoc>(value.getLoc());
  return name && name.getName().empty();
}

SmallVector<Element> arraysOf(const Element &element) {
  return llvm::filter_to_vector(
      llvm::reverse(trailOf(element, /*casts=*/false)), [](const Element &copy) {
        return isa<RankedTensorType>(copy.value.getType()) && !isInner(copy.value);
      });
}

std::optional<Reduction> reductionOf(const Element &element, AffineExpr index) {
  auto op = element.value.getDefiningOp<LinalgOp>();
  if (!op || op.getNumReductionLoops() != 1 || op->getNumResults() != 1 ||
      op.getRegionOutputArgs().empty())
    return std::nullopt;
  std::optional<Indices> loops = loopsFor(op, element, index);
  Operation *combiner = op.getBlock()->getTerminator()->getOperand(0).getDefiningOp();
  Value soFar = op.getRegionOutputArgs()[0];
  if (!loops || !combiner || combiner->getNumOperands() != 2 || !soFar.hasOneUse() ||
      *soFar.user_begin() != combiner)
    return std::nullopt;
  return Reduction{combiner,
                   {combiner->getOperand(combiner->getOperand(0) == soFar ? 1 : 0), *loops},
                   operandAt(op, *op.getDpsInitOperand(0), *loops)};
}

void eraseDeadTensors(ModuleOp module) {
  for (auto graph : module.getOps<func::FuncOp>())
    for (Block &block : graph)
      for (Operation &op : llvm::make_early_inc_range(llvm::reverse(block)))
        if (!isa_and_nonnull<RaddleDialect>(op.getDialect()) && isOpTriviallyDead(&op) &&
            (isa<tensor::DimOp>(op) ||
             llvm::any_of(op.getResultTypes(), llvm::IsaPred<TensorType>)))
          op.erase();
}

} // namespace raddle

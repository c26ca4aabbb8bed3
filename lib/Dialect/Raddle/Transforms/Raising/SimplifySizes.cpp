#include "Dialect/Raddle/Transforms/Raising/Sizes.h"
#include "mlir/Dialect/Affine/IR/AffineOps.h"
#include "mlir/Dialect/Affine/Utils.h"
#include "mlir/Dialect/Arith/Utils/Utils.h"
#include "mlir/Dialect/ControlFlow/IR/ControlFlowOps.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Linalg/IR/Linalg.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "llvm/Support/FormatVariadic.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_SIMPLIFYSIZES
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

namespace {

using namespace raising;

/// A `linalg.generic` that only extracts each element from another tensor, at its own indices.
struct Copy {
  static std::optional<Copy> of(Operation *op);

  linalg::GenericOp op;
  Value source;
  /// For each of the source's axes: its loop, or 0.
  SmallVector<AffineExpr> indices;
  /// Those that would broadcast if they had a size of 1 at the call.
  SmallVector<int64_t> mayBroadcast;
};

std::optional<Copy> Copy::of(Operation *op) {
  auto generic = dyn_cast<linalg::GenericOp>(op);
  if (!generic || generic->getNumOperands() != 1 || generic->getNumResults() != 1 ||
      !generic.getIndexingMapsArray()[0].isIdentity() || !isMemoryEffectFree(op))
    return std::nullopt;
  auto extract =
      generic.getBody()->getTerminator()->getOperand(0).getDefiningOp<tensor::ExtractOp>();
  if (!extract || extract.getTensor().getParentBlock() == generic.getBody())
    return std::nullopt;
  Copy copy = {generic, extract.getTensor(), {}, {}};
  for (Value index : extract.getIndices()) {
    auto choice = index.getDefiningOp<arith::SelectOp>();
    auto test = choice ? choice.getCondition().getDefiningOp<arith::CmpIOp>() : nullptr;
    if (test && test.getPredicate() == arith::CmpIPredicate::eq && isOneInteger(test.getRhs()) &&
        isZeroInteger(choice.getTrueValue())) {
      Sizes sizes;
      if (sizes.of(test.getLhs()) != sizes.of(copy.source, std::ssize(copy.indices)))
        return std::nullopt;
      copy.mayBroadcast.push_back(std::ssize(copy.indices));
      index = choice.getFalseValue();
    }
    if (auto loop = index.getDefiningOp<linalg::IndexOp>())
      copy.indices.push_back(getAffineDimExpr(loop.getDim(), op->getContext()));
    else if (isZeroInteger(index))
      copy.indices.push_back(getAffineConstantExpr(0, op->getContext()));
    else
      return std::nullopt;
  }
  return copy;
}

class Simplifier {
public:
  explicit Simplifier(func::FuncOp graph)
      : graph(graph), top(ImplicitLocOpBuilder::atBlockBegin(graph.getLoc(), &graph.front())) {}

  void run();

private:
  void equate(const Size &a, const Size &b);
  /// Of no axes, of the first, of the first two, and so on.
  SmallVector<std::optional<Size>> productsOf(Value tensor);
  void learnFrom(Operation *op);
  /// An index that is computed at the top of the graph.
  Value valueOf(const Size &size);
  Value rewriteScalar(Operation *op);
  Value rewriteCopy(Copy copy);
  Value rewriteReshape(tensor::ReshapeOp op);

  func::FuncOp graph;
  ImplicitLocOpBuilder top;
  Sizes sizes;
  SmallVector<std::pair<Sizes::Unknown, Sizes::Unknown>> equalities;
  SmallVector<std::pair<Operation *, StringAttr>> assumptions;
  std::map<std::pair<int64_t, SmallVector<unsigned, 2>>, Value> values;
};

void Simplifier::equate(const Size &a, const Size &b) {
  if (auto equality = sizes.equate(a, b))
    equalities.push_back(*equality);
}

SmallVector<std::optional<Size>> Simplifier::productsOf(Value tensor) {
  auto type = dyn_cast<RankedTensorType>(tensor.getType());
  SmallVector<std::optional<Size>> products = {type ? std::optional(Size()) : std::nullopt};
  for (int64_t axis = 0; type && axis < type.getRank(); ++axis)
    products.push_back(products.back() ? *products.back() * sizes.of(tensor, axis) : std::nullopt);
  return products;
}

void Simplifier::learnFrom(Operation *op) {
  if (auto check = dyn_cast<cf::AssertOp>(op)) {
    if (auto test = check.getArg().getDefiningOp<arith::CmpIOp>();
        test && test.getPredicate() == arith::CmpIPredicate::eq) {
      equate(sizes.of(test.getLhs()), sizes.of(test.getRhs()));
      for (unsigned side : {0, 1})
        if (Operation *own = sizes.assume(test.getOperand(side), test.getOperand(1 - side)))
          assumptions.emplace_back(own, check.getMsgAttr());
    }
  } else if (isa<tensor::ReshapeOp>(op)) {
    std::optional<Size> before = productsOf(op->getOperand(0)).back(),
                        after = productsOf(op->getResult(0)).back();
    if (before && after)
      equate(*before, *after);
  } else if (std::optional<Copy> copy = Copy::of(op)) {
    for (int64_t axis : copy->mayBroadcast)
      if (auto loop = dyn_cast<AffineDimExpr>(copy->indices[axis]))
        equate(sizes.of(op->getResult(0), loop.getPosition()), sizes.of(copy->source, axis));
  }
}

Value Simplifier::valueOf(const Size &size) {
  Value &product = values[{size.factor, size.unknowns}];
  if (product)
    return product;
  if (size.factor != 1 || size.unknowns.empty())
    product = arith::ConstantIndexOp::create(top, size.factor);
  for (unsigned number : size.unknowns) {
    Value axis =
        tensor::DimOp::create(top, sizes.unknown(number).value, sizes.unknown(number).axis);
    product = product ? arith::MulIOp::create(top, axis, product) : axis;
  }
  return product;
}

Value Simplifier::rewriteScalar(Operation *op) {
  Value result = op->getResult(0);
  if (std::optional<bool> holds = sizes.decide(result))
    return arith::ConstantIntOp::create(top, *holds ? 1 : 0, 1);
  if (!result.getType().isIntOrIndex() || isa<arith::ConstantOp>(op) ||
      !sizes.followsArguments(sizes.of(result)))
    return nullptr;
  return getValueOrCreateCastToIndexLike(top, op->getLoc(), result.getType(),
                                         valueOf(sizes.of(result)));
}

Value Simplifier::rewriteCopy(Copy copy) {
  Value result = copy.op.getResult(0);
  auto map = AffineMap::get(copy.op.getNumLoops(), 0, copy.indices, graph.getContext());
  if (!hasPlainIndices(map))
    return nullptr;
  for (auto [axis, index] : llvm::enumerate(copy.indices))
    if (auto loop = dyn_cast<AffineDimExpr>(index);
        sizes.of(copy.source, static_cast<int64_t>(axis)) !=
        (loop ? sizes.of(result, loop.getPosition()) : Size()))
      return nullptr;
  if (map.isIdentity() && copy.source.getType() == result.getType())
    return copy.source;
  OpBuilder builder(copy.op);
  return linalg::GenericOp::create(builder, result.getLoc(), result.getType(), copy.source,
                                   copy.op.getOutputs(), {map, copy.op.getIndexingMapsArray()[0]},
                                   copy.op.getIteratorTypesArray(),
                                   [](OpBuilder &in, Location loc, ValueRange x) {
                                     linalg::YieldOp::create(in, loc, x[0]);
                                   })
      .getResult(0);
}

/// Joins the fewest axes that it must, and cuts them again.
Value Simplifier::rewriteReshape(tensor::ReshapeOp op) {
  auto from = dyn_cast<RankedTensorType>(op.getSource().getType()),
       to = dyn_cast<RankedTensorType>(op.getType());
  auto given = op.getShape().getDefiningOp<tensor::FromElementsOp>();
  if (!from || !to || from.getRank() == 0 || to.getRank() == 0 || (!given && !to.hasStaticShape()))
    return nullptr;
  auto before = productsOf(op.getSource()), after = productsOf(op);
  SmallVector<ReassociationIndices> joined, cut;
  int64_t first = 0, made = 0;
  auto endGroups = [&](int64_t i, int64_t j) {
    joined.push_back(llvm::to_vector<2>(llvm::seq(std::exchange(first, i), i)));
    cut.push_back(llvm::to_vector<2>(llvm::seq(std::exchange(made, j), j)));
  };
  for (int64_t i = 1; i < from.getRank(); ++i)
    for (int64_t j = made + 1; j < to.getRank() && first < i; ++j)
      if (before[i] && before[i]->factor != 0 && before[i] == after[j])
        endGroups(i, j);
  endGroups(from.getRank(), to.getRank());

  ImplicitLocOpBuilder b(op.getLoc(), op);
  Value flat = op.getSource();
  if (std::ssize(joined) != from.getRank())
    flat = tensor::CollapseShapeOp::create(b, flat, joined);
  RankedTensorType wanted = tensor::CollapseShapeOp::inferCollapsedType(to, cut);
  if (!tensor::CastOp::areCastCompatible(flat.getType(), wanted))
    return nullptr;
  SmallVector<OpFoldResult> shape;
  for (int64_t axis = 0; axis < to.getRank(); ++axis)
    shape.push_back(to.isDynamicDim(axis)
                        ? getValueOrCreateCastToIndexLike(b, op.getLoc(), b.getIndexType(),
                                                          given.getElements()[axis])
                        : OpFoldResult(b.getIndexAttr(to.getDimSize(axis))));
  // An axis that stays whole has no check of its own.
  for (auto [axis, group] : llvm::enumerate(cut))
    if (auto size = dyn_cast<Value>(shape[group[0]]); size && group.size() == 1)
      cf::AssertOp::create(b,
                           arith::CmpIOp::create(b, arith::CmpIPredicate::eq, size,
                                                 tensor::DimOp::create(b, flat, axis)),
                           "a reshape changes the number of elements");
  flat = b.createOrFold<tensor::CastOp>(wanted, flat);
  return wanted == to ? flat : tensor::ExpandShapeOp::create(b, to, flat, cut, shape);
}

void Simplifier::run() {
  graph.walk([](affine::AffineApplyOp op) {
    OpBuilder builder(op);
    if (auto results =
            affine::expandAffineMap(builder, op.getLoc(), op.getMap(), op.getOperands())) {
      op.replaceAllUsesWith(results->front());
      op.erase();
    }
  });
  for (Operation &op : graph.front())
    learnFrom(&op);
  // Nothing is erased until the end, since `sizes` knows values by their addresses.
  Operation *start = &graph.front().front();
  top.setInsertionPoint(start);
  auto replace = [](Operation *op, Value value) {
    if (value)
      op->getResult(0).replaceAllUsesWith(value);
  };
  for (Operation &op : graph.front())
    if (auto reshape = dyn_cast<tensor::ReshapeOp>(op))
      replace(&op, rewriteReshape(reshape));
    else if (std::optional<Copy> copy = Copy::of(&op))
      replace(&op, rewriteCopy(*copy));
  for (Operation &op : llvm::make_range(start->getIterator(), graph.front().end()))
    if (!isa_and_nonnull<RaddleDialect>(op.getDialect()))
      op.walk([&](Operation *each) {
        if (each->getNumResults() == 1)
          replace(each, rewriteScalar(each));
      });
  // The graph's own checks of these now compare a size with itself.
  for (auto [op, message] : assumptions)
    if (Value taken = rewriteScalar(op)) {
      ImplicitLocOpBuilder b(op->getLoc(), op->getNextNode());
      cf::AssertOp::create(
          b, arith::CmpIOp::create(b, arith::CmpIPredicate::eq, op->getResult(0), taken), message);
    }
  for (auto [a, b] : equalities) {
    auto number = [](Value argument) { return cast<BlockArgument>(argument).getArgNumber(); };
    Value first = tensor::DimOp::create(top, a.value, a.axis),
          second = tensor::DimOp::create(top, b.value, b.axis);
    cf::AssertOp::create(
        top, arith::CmpIOp::create(top, arith::CmpIPredicate::eq, first, second),
        llvm::formatv("axis {0} of argument {1} and axis {2} of argument {3} must have one size",
                      a.axis, number(a.value), b.axis, number(b.value))
            .str());
  }
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(graph.front()))) {
    auto check = dyn_cast<cf::AssertOp>(op);
    if (check ? matchPattern(check.getArg(), m_One())
              : !isa_and_nonnull<RaddleDialect>(op.getDialect()) && isOpTriviallyDead(&op))
      op.erase();
  }
}

struct SimplifySizes final : impl::SimplifySizesBase<SimplifySizes> {
  void runOnOperation() override {
    auto computesSizes = [](Operation *op) {
      return WalkResult(failure(
          isa<affine::AffineApplyOp, cf::AssertOp, tensor::ReshapeOp, tensor::ExtractOp>(op)));
    };
    for (auto graph : getOperation().getOps<func::FuncOp>())
      if (graph.getBody().hasOneBlock() && graph.walk(computesSizes).wasInterrupted())
        Simplifier(graph).run();
  }
};

} // namespace
} // namespace raddle

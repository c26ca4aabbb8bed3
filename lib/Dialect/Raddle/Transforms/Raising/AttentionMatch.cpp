#include "Dialect/Raddle/Transforms/Raising/AttentionMatch.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle-c/module_format.h"

using namespace mlir;

namespace raddle::raising {
namespace {

template <typename... Ops> bool isMadeBy(const Element &element) {
  return isa_and_nonnull<Ops...>(element.value.getDefiningOp());
}

/// Follows a weight back to the score that it is the softmax of, along the keys.
class SoftmaxMatcher {
public:
  std::optional<Element> scoreOf(const Element &weight);

  Operation *softmax = nullptr;
  bool isSafe = false;
  /// The tensors on the way.
  SmallVector<Value> between;

private:
  Element follow(const Element &element);
  /// The term of a reduction over the keys by one of `Ops`.
  template <typename... Ops> std::optional<Reduction> overKeys(const Element &element);
  std::optional<Element> plainScoreOf(const Element &weight);
  /// Whether `condition` says that the row of `weight` sees no key.
  bool findsHiddenRows(const Element &condition, const Element &weight, const Element &score);
  /// What is subtracted from a whole row changes nothing.
  Element withoutMaximum(const Element &score);
};

Element SoftmaxMatcher::follow(const Element &element) {
  SmallVector<Element> trail = trailOf(element, /*casts=*/true);
  for (const Element &copy : trail)
    if (isa<TensorType>(copy.value.getType()))
      between.push_back(copy.value);
  return trail.back();
}

template <typename... Ops>
std::optional<Reduction> SoftmaxMatcher::overKeys(const Element &element) {
  Element whole = follow(element);
  std::optional<Reduction> reduction =
      reductionOf(whole, getAffineDimExpr(kKey, whole.value.getContext()));
  return reduction && !follows(whole, kKey) && isa<Ops...>(reduction->combiner) ? reduction
                                                                                : std::nullopt;
}

Element SoftmaxMatcher::withoutMaximum(const Element &score) {
  SoftmaxMatcher trial = *this;
  Element difference = trial.follow(score);
  if (!isMadeBy<arith::SubFOp>(difference))
    return score;
  std::optional<Reduction> most =
      trial.overKeys<arith::MaximumFOp, arith::MaxNumFOp>(difference.operand(1));
  if (!most || trial.follow(most->term) != trial.follow(difference.operand(0)))
    return score;
  *this = trial;
  return difference.operand(0);
}

std::optional<Element> SoftmaxMatcher::plainScoreOf(const Element &weight) {
  softmax = weight.value.getDefiningOp();
  if (auto named = dyn_cast_or_null<linalg::SoftmaxOp>(softmax)) {
    auto isKey = [](AffineExpr index) { return index.isFunctionOfDim(kKey); };
    if (weight.at[named.getDimension()] != getAffineDimExpr(kKey, named.getContext()) ||
        llvm::count_if(weight.at, isKey) != 1)
      return std::nullopt;
    return weight.operand(0);
  }
  if (!isMadeBy<arith::DivFOp>(weight))
    return std::nullopt;
  Element power = follow(weight.operand(0));
  std::optional<Reduction> sum = overKeys<arith::AddFOp>(weight.operand(1));
  if (!isMadeBy<math::ExpOp>(power) || !sum || constantOf(sum->start) != 0.0 ||
      follow(sum->term) != power)
    return std::nullopt;
  if (isa<linalg::LinalgOp>(softmax->getParentOp()))
    softmax = softmax->getParentOp();
  return withoutMaximum(power.operand(0));
}

bool SoftmaxMatcher::findsHiddenRows(const Element &condition, const Element &weight,
                                     const Element &score) {
  using Test = arith::CmpFPredicate;
  // ONNX's form replaces weights that are NaN, and PyTorch's asks whether all scores are -inf.
  Element test = follow(condition);
  if (auto compare = test.value.getDefiningOp<arith::CmpFOp>())
    return llvm::is_contained({Test::UNO, Test::UNE}, compare.getPredicate()) &&
           follow(test.operand(0)) == weight && follow(test.operand(1)) == weight;
  // That may be spelled as "not any is not".
  auto isNegation = [](const Element &x) {
    return isMadeBy<arith::XOrIOp>(x) && matchPattern(sourceOf(x.operand(1)).value, m_One());
  };
  bool isNegated = isNegation(test);
  std::optional<Reduction> all =
      isNegated ? overKeys<arith::OrIOp>(test.operand(0)) : overKeys<arith::AndIOp>(test);
  APInt start;
  if (!all || !matchPattern(sourceOf(all->start).value, m_ConstantInt(&start)) ||
      start.isZero() != isNegated)
    return false;
  test = follow(all->term);
  if (isNegation(test) != isNegated)
    return false;
  test = isNegated ? follow(test.operand(0)) : test;
  auto compare = test.value.getDefiningOp<arith::CmpFOp>();
  return compare && compare.getPredicate() == Test::OEQ &&
         follow(test.operand(0)) == follow(score) &&
         constantOf(test.operand(1)) == -std::numeric_limits<double>::infinity();
}

std::optional<Element> SoftmaxMatcher::scoreOf(const Element &weight) {
  Element guarded = follow(weight);
  isSafe = isMadeBy<arith::SelectOp>(guarded) && constantOf(guarded.operand(1)) == 0.0;
  Element plain = isSafe ? follow(guarded.operand(2)) : guarded;
  std::optional<Element> score = plainScoreOf(plain);
  if (!score || (isSafe && !findsHiddenRows(guarded.operand(0), plain, *score)))
    return std::nullopt;
  return withoutMaximum(*score);
}

/// An element of a result whose axes have that order. Only the first head's axis may be dynamic,
/// and until that is checked the others count as 2.
Element elementInOrder(Value result, ArrayRef<int64_t> order) {
  auto place = [&](Place which) { return getAffineDimExpr(which, result.getContext()); };
  Element element = {result, SmallVector<AffineExpr>(order.size())};
  AffineExpr rest = place(kFlatHead);
  for (int64_t axis : llvm::reverse(order.drop_back(2))) {
    int64_t size = cast<ShapedType>(result.getType()).getDimSize(axis);
    size = size <= 0 || size > RADDLE_MAX_AXIS ? 2 : size;
    element.at[axis] = simplifyAffineExpr(axis == order[0] ? rest : rest % size, kPlaces, 0);
    rest = rest.floorDiv(size);
  }
  element.at[order.end()[-2]] = place(kQuery);
  // A reshape leaves 0 as the index along an axis of size 1, and both ways to an element must
  // agree.
  for (auto [index, size] : llvm::zip(element.at, cast<ShapedType>(result.getType()).getShape()))
    index = size == 1 ? getAffineConstantExpr(0, result.getContext()) : index;
  element.at[order.back()] = place(kWidth);
  return element;
}

std::unique_ptr<AttentionMatch> matchInOrder(linalg::LinalgOp op, ArrayRef<int64_t> order) {
  std::optional<Contraction> sum = contractionOf(elementInOrder(op->getResult(0), order), kKey);
  for (size_t own = 0; sum && constantOf(sum->start) == 0.0 && own < 2; ++own) {
    SoftmaxMatcher matcher;
    std::optional<Element> weight = tensorOf(sum->factors[own]),
                           v = tensorOf(sum->factors[1 - own]);
    if (!v || follows(*v, kQuery) || (weight && follows(*weight, kWidth)))
      continue;
    std::optional<Element> score = matcher.scoreOf(sum->factors[own]);
    if (!score)
      continue;
    auto match = std::make_unique<AttentionMatch>(op, *v);
    match->order.assign(order);
    match->softmax = matcher.softmax;
    match->isSafe = matcher.isSafe;
    match->scores = match->terms.of(*score);
    match->between = matcher.between;
    match->between.append(match->terms.scores);
    return match;
  }
  return nullptr;
}

} // namespace

std::unique_ptr<AttentionMatch> matchAttention(linalg::LinalgOp op) {
  auto type =
      op->getNumResults() == 1 ? dyn_cast<RankedTensorType>(op->getResult(0).getType()) : nullptr;
  if (!type || type.getRank() > 2 * RADDLE_MAX_RANK || op.getNumReductionLoops() != 1)
    return nullptr;
  std::unique_ptr<AttentionMatch> first;
  for (int64_t channels : llvm::reverse(llvm::seq(type.getRank()))) {
    for (int64_t queries : llvm::reverse(llvm::seq(type.getRank()))) {
      auto order = llvm::filter_to_vector(llvm::seq(type.getRank()), [&](int64_t axis) {
        return axis != queries && axis != channels;
      });
      order.append({queries, channels});
      std::unique_ptr<AttentionMatch> match =
          queries == channels ? nullptr : matchInOrder(op, order);
      if (match && match->scores->hasProduct)
        return match;
      if (!first)
        first = std::move(match);
    }
  }
  return first;
}

std::string obstacleTo(const AttentionMatch &match) {
  if (!match.scores->hasProduct)
    return "its input does not follow, element by element, from a product of queries and keys";
  auto type = cast<ShapedType>(match.root->getResult(0).getType());
  for (int64_t axis : ArrayRef(match.order).drop_back(2))
    if (axis != match.order[0] && type.getDimSize(axis) <= 0)
      return "the number of heads is not static";
  DenseSet<Operation *> own = {match.root};
  for (Value tensor : match.between)
    own.insert(tensor.getDefiningOp());
  for (Value tensor : match.between)
    for (Operation *user : tensor.getUsers())
      if (!own.contains(user) && !isa<tensor::DimOp>(user))
        return llvm::is_contained(match.terms.scores, tensor)
                   ? "something else uses its scores too"
                   : "something else uses its probabilities too";
  return "";
}

SmallVector<Operation *> softmaxesIn(func::FuncOp graph) {
  auto endsSoftmax = [](Operation &op) {
    auto type =
        op.getNumResults() == 1 ? dyn_cast<RankedTensorType>(op.getResult(0).getType()) : nullptr;
    if (!type || !op.walk([](arith::DivFOp) { return WalkResult::interrupt(); }).wasInterrupted())
      return isa<linalg::SoftmaxOp>(op);
    return llvm::any_of(llvm::seq(type.getRank()), [&](int64_t keys) {
      Element weight = {op.getResult(0), {}};
      for (int64_t axis = 0; axis < type.getRank(); ++axis)
        weight.at.push_back(getAffineDimExpr(axis == keys ? kKey : kQuery, op.getContext()));
      SoftmaxMatcher matcher;
      return matcher.scoreOf(weight) && matcher.softmax == &op;
    });
  };
  return llvm::to_vector(
      llvm::make_pointer_range(llvm::make_filter_range(graph.getOps(), endsSoftmax)));
}

} // namespace raddle::raising

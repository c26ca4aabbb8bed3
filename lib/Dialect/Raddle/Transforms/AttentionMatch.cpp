#include "Dialect/Raddle/Transforms/AttentionMatch.h"

#include "raddle-c/module_format.h"

using namespace mlir;

namespace raddle {
namespace {

template <typename... Ops> bool isMadeBy(const Element &element) {
  return isa_and_nonnull<Ops...>(element.value.getDefiningOp());
}

bool follows(const Element &element, Place place) {
  return llvm::any_of(element.at, [&](AffineExpr index) { return index.isFunctionOfDim(place); });
}

/// The element of a tensor that a scalar is, but for casts.
std::optional<Element> tensorOf(const Element &element) {
  for (const Element &copy : trailOf(element, /*casts=*/true))
    if (isa<RankedTensorType>(copy.value.getType()))
      return copy;
  return std::nullopt;
}

class Matcher {
public:
  explicit Matcher(MLIRContext *context) : context(context) {}

  bool matchOutput(const Element &out);

  AttentionMatch match;

private:
  AffineExpr at(Place place) const { return getAffineDimExpr(place, context); }
  /// As `sourceOf`, and notes the tensors on the way.
  Element follow(const Element &element);
  std::optional<std::array<Element, 2>> factorsOf(const Element &sum, Place place);
  /// The scores of which `weight` is the softmax.
  std::optional<Element> scoresOf(const Element &weight);
  bool narrowBand(const Element &condition, bool shows);
  bool matchScore(const Element &score, bool scaled, int depth);
  bool isPrivate() const;

  MLIRContext *context;
  /// What lies between the two contractions.
  SmallVector<Value> between;
  Operation *root = nullptr;
};

Element Matcher::follow(const Element &element) {
  SmallVector<Element> trail = trailOf(element, /*casts=*/true);
  for (const Element &copy : trail)
    if (isa<TensorType>(copy.value.getType()))
      between.push_back(copy.value);
  return trail.back();
}

std::optional<std::array<Element, 2>> Matcher::factorsOf(const Element &sum, Place place) {
  std::optional<Reduction> reduction = reductionOf(sum, at(place));
  if (!reduction || !isa<arith::AddFOp>(reduction->combiner) || constantOf(reduction->start) != 0.0)
    return std::nullopt;
  Element product = sourceOf(reduction->term);
  if (!isMadeBy<arith::MulFOp>(product))
    return std::nullopt;
  return {{product.operand(0), product.operand(1)}};
}

std::optional<Element> Matcher::scoresOf(const Element &weight) {
  if (auto softmax = weight.value.getDefiningOp<linalg::SoftmaxOp>()) {
    auto isKey = [](AffineExpr index) { return index.isFunctionOfDim(kKey); };
    if (weight.at[softmax.getDimension()] != at(kKey) || llvm::count_if(weight.at, isKey) != 1)
      return std::nullopt;
    return weight.operand(0);
  }
  if (!isMadeBy<arith::DivFOp>(weight))
    return std::nullopt;
  Element power = follow(weight.operand(0)), total = follow(weight.operand(1));
  std::optional<Reduction> sum = reductionOf(total, at(kKey));
  if (!isMadeBy<math::ExpOp>(power) || !sum || follows(total, kKey) ||
      !isa<arith::AddFOp>(sum->combiner) || constantOf(sum->start) != 0.0 ||
      follow(sum->term) != power)
    return std::nullopt;
  // What is subtracted from a whole row changes nothing.
  Element exponent = follow(power.operand(0));
  if (isMadeBy<arith::SubFOp>(exponent)) {
    Element top = follow(exponent.operand(1));
    std::optional<Reduction> most = reductionOf(top, at(kKey));
    if (!most || follows(top, kKey) || !isa<arith::MaximumFOp, arith::MaxNumFOp>(most->combiner) ||
        follow(most->term) != follow(exponent.operand(0)))
      return std::nullopt;
    return exponent.operand(0);
  }
  return exponent;
}

bool Matcher::narrowBand(const Element &condition, bool shows) {
  using Test = arith::CmpIPredicate;
  auto compare = condition.value.getDefiningOp<arith::CmpIOp>();
  if (!compare)
    return false;
  std::optional<AffineExpr> a = affineValueOf(condition.operand(0)),
                            b = affineValueOf(condition.operand(1));
  Test test = shows ? compare.getPredicate() : arith::invertPredicate(compare.getPredicate());
  bool unsignedOrder = test >= Test::ult;
  if (!a || !b || test == Test::eq || test == Test::ne ||
      (unsignedOrder && !(isa<AffineDimExpr>(*a) && isa<AffineDimExpr>(*b))))
    return false;
  // A key is seen where this is not negative.
  bool less = llvm::is_contained({Test::slt, Test::sle, Test::ult, Test::ule}, test);
  bool strict = llvm::is_contained({Test::slt, Test::sgt, Test::ult, Test::ugt}, test);
  AffineExpr slack = (less ? *b - *a : *a - *b) - (strict ? 1 : 0), behind = at(kQuery) - at(kKey);
  auto constant = [](AffineExpr sum) -> std::optional<int64_t> {
    auto known = dyn_cast<AffineConstantExpr>(simplifyAffineExpr(sum, kWidth + 1, 0));
    return known ? std::optional(known.getValue()) : std::nullopt;
  };
  Band band = {constant(slack + behind), constant(slack - behind)};
  match.band.narrow(band);
  return band.left || band.right;
}

/// Once `scaled`, only factors may follow.
bool Matcher::matchScore(const Element &given, bool scaled, int depth) {
  if (depth == 0)
    return false;
  Element score = follow(given);
  if (auto factors = factorsOf(score, kDepth)) {
    std::optional<Element> q = tensorOf((*factors)[0]), k = tensorOf((*factors)[1]);
    if (!q || !k)
      return false;
    std::tie(match.q, match.k) = follows(*k, kKey) ? std::tie(*q, *k) : std::tie(*k, *q);
    return true;
  }
  if (!isMadeBy<arith::MulFOp, arith::DivFOp, arith::AddFOp, arith::SelectOp>(score))
    return false;
  // Either of the last two operands may be the score.
  unsigned first = isMadeBy<arith::SelectOp>(score) ? 1 : 0;
  for (unsigned own : {0, 1}) {
    Matcher trial = *this;
    Element other = score.operand(first + 1 - own);
    std::optional<double> constant = constantOf(other);
    bool multiplies = isMadeBy<arith::MulFOp>(score),
         scales = multiplies || isMadeBy<arith::DivFOp>(score);
    if (scales && constant && (multiplies || own == 0)) {
      trial.match.scale *= multiplies ? *constant : 1 / *constant;
    } else if (Value factor = sourceOf(other).value; multiplies && !match.factor &&
                                                     factor.getType().isFloat() &&
                                                     factor.getParentBlock() == root->getBlock()) {
      trial.match.factor = factor;
    } else if (!scaled && isMadeBy<arith::AddFOp>(score) && !match.bias && tensorOf(other)) {
      trial.match.bias = tensorOf(other);
    } else if (!scaled && first == 1 && constant == -std::numeric_limits<double>::infinity()) {
      std::optional<Element> array = tensorOf(score.operand(0));
      if (!trial.narrowBand(sourceOf(score.operand(0)), own == 0)) {
        if (!array)
          continue;
        trial.match.masks.emplace_back(*array, own == 0);
      }
    } else {
      continue;
    }
    if (trial.matchScore(score.operand(first + own), scaled || scales, depth - 1)) {
      *this = trial;
      return true;
    }
  }
  return false;
}

bool Matcher::isPrivate() const {
  DenseSet<Operation *> own = {root};
  for (Value tensor : between)
    own.insert(tensor.getDefiningOp());
  return llvm::all_of(between, [&](Value tensor) {
    return llvm::all_of(tensor.getUsers(), [&](Operation *user) {
      return own.contains(user) || isa<tensor::DimOp>(user);
    });
  });
}

bool Matcher::matchOutput(const Element &out) {
  root = out.value.getDefiningOp();
  std::optional<std::array<Element, 2>> factors = factorsOf(out, kKey);
  for (size_t own = 0; factors && own < 2; ++own) {
    between.clear();
    std::optional<Element> v = tensorOf((*factors)[1 - own]),
                           scores = scoresOf(follow((*factors)[own]));
    if (v && scores && matchScore(*scores, /*scaled=*/false, /*depth=*/10)) {
      match.v = *v;
      return isPrivate() && std::abs(match.scale) <= 1e30;
    }
  }
  return false;
}

} // namespace

std::optional<AttentionMatch> matchAttention(linalg::LinalgOp op) {
  auto type =
      op->getNumResults() == 1 ? dyn_cast<RankedTensorType>(op->getResult(0).getType()) : nullptr;
  if (!type || type.getRank() < 2 || op.getNumReductionLoops() != 1)
    return std::nullopt;
  MLIRContext *context = op.getContext();
  SmallVector<AffineExpr> at(type.getRank(), getAffineDimExpr(kFlatHead, context));
  for (int64_t axis = type.getRank() - 3; axis > 0; --axis) {
    int64_t size = type.getDimSize(axis);
    if (size <= 0 || size > RADDLE_MAX_AXIS)
      return std::nullopt;
    at[axis - 1] = at[axis].floorDiv(size);
    at[axis] = at[axis] % size;
  }
  at.end()[-2] = getAffineDimExpr(kQuery, context);
  at.back() = getAffineDimExpr(kWidth, context);
  for (AffineExpr &index : at)
    index = simplifyAffineExpr(index, kWidth + 1, 0);
  Matcher matcher(context);
  return matcher.matchOutput({op->getResult(0), at}) ? std::optional(matcher.match) : std::nullopt;
}

} // namespace raddle

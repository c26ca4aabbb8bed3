#include "Dialect/Raddle/Transforms/Raising/Recipe.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace raddle::raising {
namespace {

constexpr double kMinusInfinity = -std::numeric_limits<double>::infinity();
/// No weight is left to a key with such a fill, beside one with a real score.
constexpr double kLeastHiding = -1e8;
/// Adding a real score to such a fill does not change it.
constexpr double kLeastAbsorbing = -1e30;
/// The only fill that f16 has. It absorbs a score if their sum is rounded to f16.
constexpr double kLowestHalf = -65504;
/// A constant of this size may be a fill.
constexpr double kLeastSuspect = 1e4;

/// A score becomes `value` unless `condition` is `shows`.
struct Fill {
  Term *condition;
  bool shows;
  double value;
  /// Whether it is added to the score, or to another fill, rather than taking its place.
  bool isAdded = false;

  /// Whether all the keys that it hides end with the same score.
  bool isEven = true;
};

/// Takes the fills that hide keys out of a score.
class Peeler {
public:
  Peeler(Terms &terms, bool takesFinite) : terms(terms), takesFinite(takesFinite) {}

  /// What is left of `x`, or null if that is 0.
  Term *peel(Term *x, bool isRoundedToHalf = false);

  SmallVector<Fill> fills;

private:
  bool hides(const Term *x) const;
  Term *peelSum(Term *x, bool isRoundedToHalf);

  Terms &terms;
  bool takesFinite;
  /// A term that is used twice is met twice.
  int budget = 256;
};

bool Peeler::hides(const Term *x) const {
  std::optional<double> value = x->real();
  return value == kMinusInfinity ||
         (value && takesFinite && (*value <= kLeastHiding || value == kLowestHalf));
}

Term *Peeler::peelSum(Term *x, bool isRoundedToHalf) {
  size_t first = fills.size();
  Term *a = peel(x->operands[0]);
  size_t second = fills.size();
  Term *b = peel(x->operands[1]);
  for (size_t i = first; i < fills.size(); ++i) {
    fills[i].isAdded = true;
    fills[i].isEven &= fills[i].value <= kLeastAbsorbing ||
                       (fills[i].value == kLowestHalf && isRoundedToHalf) || !(i < second ? b : a);
  }
  return fills.size() == first ? x : a && b ? terms.add(a, b) : a ? a : b;
}

Term *Peeler::peel(Term *x, bool isRoundedToHalf) {
  if (x->real() == 0.0)
    return nullptr;
  if (--budget < 0 || !x->isComputable)
    return x;
  if (x->kind == Term::Add)
    return peelSum(x, isRoundedToHalf || x->type.isF16());
  size_t first = fills.size();
  if (x->kind == Term::Scale && x->factor > 0) {
    Term *rest = peel(x->operands[0], x->factor == 1 && x->type.isF16());
    for (Fill &fill : llvm::drop_begin(fills, first))
      fill.value = FloatAttr::get(x->type, fill.value * x->factor).getValueAsDouble();
    return fills.size() == first ? x : rest ? terms.scale(rest, x->factor, x->type) : nullptr;
  }
  if (x->kind != Term::Select || x->operands[0]->hasProduct || !x->operands[0]->isKnown())
    return x;
  for (bool shows : {true, false}) {
    Term *fill = x->operands[shows ? 2 : 1];
    if (!hides(fill))
      continue;
    fills.push_back({x->operands[0], shows, fill->real().value_or(0)});
    return peel(x->operands[shows ? 1 : 2]);
  }
  return x;
}

bool isFloatArray(const Term *x) {
  while (x->kind == Term::Scale && !x->isRead())
    x = x->operands[0];
  return x->type.isFloat() && (x->isRead() || x->kind == Term::Gather || x->kind == Term::Scalar);
}

/// Whether a large number in an operand's array could become a key's fill in `x`.
bool passesFillsOn(const Term *x) {
  if (x->isRead() || llvm::none_of(x->operands, isFloatArray))
    return false;
  if (!isa_and_nonnull<arith::MulFOp, arith::DivFOp>(x->op))
    return x->kind != Term::Scale && x->type.isFloat();
  // A temperature multiplies the product, and a slope a distance.
  return !x->hasProduct && llvm::all_of(x->operands, [](const Term *side) {
    return side->readsArrays || side->kind == Term::Select;
  });
}

/// Whether the keys that are left may have fills of their own, which would compete with the others.
bool mayHoldFills(Term *rest) {
  return llvm::any_of(inOrder(rest), [](Term *x) {
    return std::abs(x->real().value_or(x->factor)) >= kLeastSuspect || passesFillsOn(x);
  });
}

class Sorter {
public:
  Sorter(AttentionMatch &match, const Heads &heads) : terms(match.terms), heads(heads) {}

  /// Gives what is left of the scores, or null if the finite fills cannot be a mask.
  Term *takeMask(Term *scores, bool takesFinite);
  Term *takeBias(Term *scores);
  void takeFactors(Term *scores);
  bool mayHideRows() const;

  Recipe recipe;

private:
  void require(Term *condition, bool value, int depth);
  bool narrowBand(const Term *condition, bool value);

  Terms &terms;
  const Heads &heads;
};

bool Sorter::narrowBand(const Term *condition, bool value) {
  using Test = arith::CmpIPredicate;
  auto compare = dyn_cast_or_null<arith::CmpIOp>(condition->op);
  if (!compare || condition->kind != Term::Apply || !condition->isComputable)
    return false;
  AffineExpr a = condition->operands[0]->affine(), b = condition->operands[1]->affine();
  Test test = value ? compare.getPredicate() : arith::invertPredicate(compare.getPredicate());
  if (!a || !b || test == Test::eq || test == Test::ne)
    return false;
  // A key is seen where this is not negative.
  bool less = llvm::is_contained({Test::slt, Test::sle, Test::ult, Test::ule}, test);
  bool strict = llvm::is_contained({Test::slt, Test::sgt, Test::ult, Test::ugt}, test);
  AffineExpr slack = (less ? b - a : a - b) - (strict ? 1 : 0),
             query = getAffineDimExpr(kQuery, a.getContext()),
             key = getAffineDimExpr(kKey, a.getContext());
  auto constant = [](AffineExpr sum) -> std::optional<int64_t> {
    auto known = dyn_cast<AffineConstantExpr>(simplifyAffineExpr(sum, kPlaces, 0));
    return known ? std::optional(known.getValue()) : std::nullopt;
  };
  Band band = {constant(slack + query - key), constant(slack - query + key)};
  recipe.band.narrow(band);
  return band.left || band.right || constant(slack - query) >= 0 || constant(slack - key) >= 0;
}

/// Hides the keys at which `condition` is not `value`.
void Sorter::require(Term *condition, bool value, int depth) {
  if (condition->truth() == value || narrowBand(condition, value))
    return;
  if (condition->kind == Term::Select && depth != 0 &&
      (condition->isPairwise() || !condition->isRead()) &&
      llvm::all_of(condition->operands, std::mem_fn(&Term::isKnown))) {
    for (bool taken : {true, false}) {
      if (condition->operands[taken ? 2 : 1]->truth() != !value)
        continue;
      require(condition->operands[0], taken, depth - 1);
      return require(condition->operands[taken ? 1 : 2], value, depth - 1);
    }
  }
  std::optional<Element> array = condition->isRead() ? condition->wholeArray() : std::nullopt;
  if (std::optional<Broadcast> form = array ? heads.broadcastOf(*array) : std::nullopt) {
    recipe.arrays.emplace_back(*form, value);
    return;
  }
  Term *rest = recipe.predicate ? recipe.predicate : terms.truth(true), *no = terms.truth(false);
  recipe.predicate = value ? terms.select(condition, rest, no) : terms.select(condition, no, rest);
}

bool Sorter::mayHideRows() const {
  const Band &band = recipe.band;
  return recipe.predicate || !recipe.arrays.empty() || band.right.value_or(0) < 0 ||
         (band.left && band.right && *band.left + *band.right < 0) || !heads.reachesKeys(band.left);
}

Term *Sorter::takeMask(Term *scores, bool takesFinite) {
  constexpr int kDeepestConjunct = 6;
  recipe = {};
  Peeler peeler(terms, takesFinite);
  Term *rest = peeler.peel(scores);
  for (const Fill &fill : peeler.fills)
    require(fill.condition, fill.shows, kDeepestConjunct);
  if (llvm::all_of(peeler.fills, [](const Fill &fill) { return fill.value == kMinusInfinity; }))
    return rest;
  // A factor may have made a fill small. That of f16 is never large.
  if (mayHoldFills(rest) ||
      llvm::any_of(peeler.fills, [](const Fill &fill) { return fill.value > -kLeastSuspect; }))
    return nullptr;
  if (!mayHideRows())
    return rest;
  // A row that is all fills is the mean of the values, provided that they are all equal.
  recipe.hiddenRows = HiddenRows::Mean;
  auto isAlike = [&](const Fill &fill) {
    return fill.isEven && fill.value == peeler.fills[0].value &&
           (!fill.isAdded || peeler.fills.size() == 1);
  };
  return llvm::all_of(peeler.fills, isAlike) ? rest : nullptr;
}

/// One of the arrays that are added last, and one with an element for each pair if there is any.
Term *Sorter::takeBias(Term *scores) {
  SmallVector<Term *> addends;
  while (true) {
    if (scores->kind == Term::Scale && scores->factor == 1) {
      scores = scores->operands[0];
    } else if (scores->kind == Term::Add &&
               scores->operands[0]->hasProduct != scores->operands[1]->hasProduct) {
      size_t own = scores->operands[0]->hasProduct ? 0 : 1;
      addends.push_back(scores->operands[1 - own]);
      scores = scores->operands[own];
    } else {
      break;
    }
  }
  Term **best = nullptr;
  for (Term *&addend : addends) {
    double factor = 1;
    const Term *x = addend;
    for (; !x->isRead() && x->kind == Term::Scale; x = x->operands[0])
      factor *= x->factor;
    std::optional<Element> array = x->isRead() ? x->wholeArray() : std::nullopt;
    std::optional<Broadcast> form = array && isReal(getElementTypeOrSelf(array->value))
                                        ? heads.broadcastOf(*array)
                                        : std::nullopt;
    if (form && std::isfinite(factor) && (!best || addend->isPairwise() > (*best)->isPairwise()))
      std::tie(best, recipe.bias, recipe.biasFactor) = std::tuple(&addend, form, factor);
  }
  if (best)
    *best = nullptr;
  for (Term *addend : llvm::reverse(addends))
    scores = addend ? terms.add(scores, addend) : scores;
  return scores;
}

/// The steps that every use of the product goes through first.
void Sorter::takeFactors(Term *scores) {
  SmallVector<Term *> all = inOrder(scores);
  auto after = [&](Term *x) -> Term * {
    auto users = llvm::filter_to_vector(
        all, [&](Term *each) { return llvm::is_contained(each->operands, x); });
    return users.size() == 1 && llvm::count(users[0]->operands, x) == 1 ? users[0] : nullptr;
  };
  Term *&given = recipe.given = terms.product;
  recipe.scale = heads.scale;
  for (; Term *next = after(given); given = next) {
    Term *other = next->operands[next->operands[0] == given ? next->operands.size() - 1 : 0];
    if (next->kind == Term::Scale)
      recipe.scale *= next->factor;
    else if (isa_and_nonnull<arith::MulFOp>(next->op) && other->kind == Term::Scalar &&
             !recipe.factor)
      recipe.factor = other->value;
    else
      break;
  }
  if (Term *tanh = after(given); tanh && isa_and_nonnull<math::TanhOp>(tanh->op)) {
    double cap = 1;
    Term *last = tanh;
    for (Term *next = after(last); next && next->kind == Term::Scale; next = after(last))
      cap *= (last = next)->factor;
    // A cap in this range passes the op's checks on any scale.
    if (cap >= 1 && cap <= 1e30) {
      recipe.softcap = cap;
      recipe.scale *= cap;
      given = last;
    }
  }
  recipe.score = given == scores ? nullptr : scores;
}

/// The op that keeps a kernel from computing `x`.
Operation *obstacleIn(const Term *x) {
  for (const Term *operand : x->operands)
    if (!operand->isKnown())
      return obstacleIn(operand);
  return x->op;
}

} // namespace

llvm::Expected<Recipe> Recipe::of(AttentionMatch &match, const Heads &heads) {
  if (!match.scores->isKnown()) {
    Operation *op = obstacleIn(match.scores);
    return llvm::createStringError("a score function cannot compute " +
                                   (op ? op->getName().getStringRef() : "in its type"));
  }
  Sorter sorter(match, heads);
  Term *rest = sorter.takeMask(match.scores, /*takesFinite=*/true);
  rest = rest ? rest : sorter.takeMask(match.scores, /*takesFinite=*/false);
  sorter.takeFactors(sorter.takeBias(rest));
  Recipe &recipe = sorter.recipe;
  if (!(std::abs(recipe.scale) <= 1e30))
    return llvm::createStringError("its scale is over 1e30");
  if (recipe.hiddenRows == HiddenRows::Zero && !match.isSafe &&
      (sorter.mayHideRows() || recipe.score || recipe.bias))
    recipe.hiddenRows = HiddenRows::NaN;
  return recipe;
}

} // namespace raddle::raising

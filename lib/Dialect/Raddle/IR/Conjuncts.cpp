// Finds the bands and chunks among a mask's conjuncts, however they are spelled.
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/IR/Matchers.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using Test = arith::CmpIPredicate;

namespace raddle {
namespace {

using Wide = __int128;

/// `p * P + j * J + constant`.
struct Linear {
  Linear plus(const Linear &other, Wide times) const {
    return {p + other.p * times, j + other.j * times, constant + other.constant * times};
  }
  bool isConstant() const { return p == 0 && j == 0; }

  Wide p = 0, j = 0, constant = 0;
};

/// The values that are linear in `p` and `j`, and cannot wrap.
DenseMap<Value, Linear> findLinear(const Formula &formula, Block &block) {
  DenseMap<Value, Linear> forms = {{block.getArgument(Formula::kP), {1, 0, 0}},
                                   {block.getArgument(Formula::kJ), {0, 1, 0}}};
  for (Operation &op : block) {
    Value result = op.getResult(0);
    auto [low, high] = formula.rangeOf(result);
    if (low == high)
      forms[result] = {0, 0, low};
    if (low == high || !isa<arith::AddIOp, arith::SubIOp, arith::MulIOp>(op) ||
        !formula.hasIntervalRule(&op) || !forms.contains(op.getOperand(0)) ||
        !forms.contains(op.getOperand(1)))
      continue;
    Linear a = forms[op.getOperand(0)], b = forms[op.getOperand(1)];
    if (!isa<arith::MulIOp>(op))
      forms[result] = a.plus(b, isa<arith::AddIOp>(op) ? 1 : -1);
    else if (a.isConstant() || b.isConstant())
      forms[result] = a.isConstant() ? Linear().plus(b, a.constant) : Linear().plus(a, b.constant);
  }
  return forms;
}

/// The band in which `form <= 0`, if that is one.
std::optional<Band> bandWhere(const Linear &form) {
  if (form.p == 0 || form.p != -form.j)
    return std::nullopt;
  Wide scale = form.p > 0 ? form.p : -form.p;
  Wide side = -form.constant / scale - (-form.constant % scale < 0 ? 1 : 0);
  if (side <= -WindowMaskOp::kUnlimited || side >= WindowMaskOp::kUnlimited)
    return std::nullopt;
  return form.p > 0 ? Band{static_cast<int64_t>(side), std::nullopt}
                    : Band{std::nullopt, static_cast<int64_t>(side)};
}

/// The band in which `low + gap <= high`. `low` may be a maximum, as an absolute value is.
std::optional<Band> bandWhere(const DenseMap<Value, Linear> &forms, Value low, Value high,
                              int64_t gap) {
  auto maximum = low.getDefiningOp<arith::MaxSIOp>();
  Band all;
  for (Value each : maximum ? SmallVector<Value>(maximum.getOperands()) : SmallVector<Value>{low}) {
    if (!forms.contains(each) || !forms.contains(high))
      return std::nullopt;
    std::optional<Band> band =
        bandWhere(forms.lookup(each).plus(forms.lookup(high), -1).plus({0, 0, gap}, 1));
    if (!band)
      return std::nullopt;
    all.narrow(*band);
  }
  return all;
}

std::optional<Band> bandWhere(const DenseMap<Value, Linear> &forms, Test test, Value a, Value b) {
  if (test == Test::sle || test == Test::slt)
    return bandWhere(forms, a, b, test == Test::slt ? 1 : 0);
  if (test == Test::sge || test == Test::sgt)
    return bandWhere(forms, b, a, test == Test::sgt ? 1 : 0);
  std::optional<Band> below = bandWhere(forms, a, b, 0), above = bandWhere(forms, b, a, 0);
  if (test != Test::eq || !below || !above)
    return std::nullopt;
  below->narrow(*above);
  return below;
}

/// `n`, if `a` and `b` are `p // n` and `j // n`.
std::optional<int64_t> chunkOf(const Formula &formula, Block &block, Value a, Value b) {
  auto x = a.getDefiningOp<arith::FloorDivSIOp>(), y = b.getDefiningOp<arith::FloorDivSIOp>();
  if (!x || !y)
    return std::nullopt;
  std::array<Value, 2> divided = {x.getLhs(), y.getLhs()},
                       wanted = {block.getArgument(Formula::kP), block.getArgument(Formula::kJ)};
  auto [low, high] = formula.rangeOf(x.getRhs());
  bool matches = std::ranges::is_permutation(divided, wanted) && low > 0 && low == high &&
                 formula.rangeOf(y.getRhs()) == std::pair(low, high);
  return matches ? std::optional(low) : std::nullopt;
}

} // namespace

void Band::narrow(const Band &other) {
  for (auto [own, theirs] : {std::pair(&left, other.left), std::pair(&right, other.right)})
    if (theirs)
      *own = std::min(own->value_or(*theirs), *theirs);
}

void Formula::splitConjuncts() {
  if (!result)
    return;
  DenseMap<Value, Linear> forms = findLinear(*this, *block);
  // Each is a value, and whether it must be true or false.
  using Conjunct = std::pair<Value, int>;
  llvm::SetVector<Conjunct> conjuncts;
  SmallVector<Conjunct> others, sameChunk;
  conjuncts.insert({result, 1});
  for (size_t i = 0; i < conjuncts.size(); ++i) {
    auto [value, wanted] = conjuncts[i];
    Operation *op = value.getDefiningOp();
    auto compare = dyn_cast<arith::CmpIOp>(op);
    Test test = !compare ? Test::ne
                : wanted ? compare.getPredicate()
                         : arith::invertPredicate(compare.getPredicate());
    if (wanted ? isa<arith::AndIOp>(op) : isa<arith::OrIOp>(op)) {
      for (Value operand : op->getOperands())
        conjuncts.insert({operand, wanted});
    } else if (isa<arith::XOrIOp>(op) && matchPattern(op->getOperand(1), m_One())) {
      conjuncts.insert({op->getOperand(0), 1 - wanted});
    } else if (auto found = compare ? bandWhere(forms, test, compare.getLhs(), compare.getRhs())
                                    : std::nullopt) {
      band.narrow(*found);
    } else if (auto size = test == Test::eq
                               ? chunkOf(*this, *block, compare.getLhs(), compare.getRhs())
                               : std::nullopt) {
      chunks.push_back(*size);
      sameChunk.push_back(conjuncts[i]);
    } else if (wanted ? !matchPattern(value, m_One()) : !matchPattern(value, m_Zero())) {
      others.push_back(conjuncts[i]);
    }
  }
  // Unless the band ends at `p`, a chunk also has an upper end.
  if (band.right.value_or(1) > 0)
    others.append(sameChunk);
  ImplicitLocOpBuilder builder(result.getLoc(), result.getContext());
  builder.setInsertionPointToEnd(block.get());
  auto both = [&](Value a, Value b) -> Value {
    return a && b ? arith::AndIOp::create(builder, a, b) : a ? a : b;
  };
  for (auto [value, wanted] : others) {
    Value holds =
        wanted ? value
               : arith::XOrIOp::create(builder, value, arith::ConstantIntOp::create(builder, 1, 1));
    Value &group = readsByBlock(value.getDefiningOp()) ? blockwise : pairwise;
    group = both(group, holds);
  }
  rest = both(pairwise, blockwise);
}

} // namespace raddle

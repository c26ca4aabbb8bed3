#include "Dialect/Raddle/Transforms/Raising/Terms.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace raddle::raising {

/// Arithmetic past these limits is left to the ops that spell it.
constexpr int kDeepestTerm = 96;
constexpr size_t kMostTerms = 512;

bool follows(const Element &element, Place place) {
  return llvm::any_of(element.at, [&](AffineExpr index) { return index.isFunctionOfDim(place); });
}

/// Kernels compute all of these in 64 bits. Sums of indices are far from wrapping in any of them.
static bool isWide(Type type) { return type.isIndex() || type.isInteger(32) || type.isInteger(64); }

static bool fitsFormulas(Type type) { return type.isInteger(1) || isWide(type) || isReal(type); }

std::optional<double> Term::real() const {
  auto number = dyn_cast_or_null<FloatAttr>(constant);
  return number && isReal(type) ? std::optional(number.getValueAsDouble()) : std::nullopt;
}

std::optional<bool> Term::truth() const {
  auto flag = dyn_cast_or_null<BoolAttr>(constant);
  return flag ? std::optional(flag.getValue()) : std::nullopt;
}

AffineExpr Term::affine() const {
  auto number = dyn_cast_or_null<IntegerAttr>(constant);
  return number && isWide(type) && number.getValue().isSignedIntN(24)
             ? getAffineConstantExpr(number.getValue().getSExtValue(), type.getContext())
             : index;
}

bool Term::isRead() const {
  if (!array || hasProduct || kind == Constant || kind == Index || type.isIndex() ||
      !fitsFormulas(type))
    return false;
  // Arithmetic on indices is what lets a kernel skip blocks, and on pairs what saves memory.
  return !isComputable || (isPairwise() ? readsPairs : readsArrays || type.isFloat());
}

std::optional<Element> Term::wholeArray() const {
  if (kind == Scale && factor == 1 &&
      operands[0]->type.getIntOrFloatBitWidth() <= type.getIntOrFloatBitWidth())
    if (std::optional<Element> before = operands[0]->wholeArray())
      return before;
  return isPart || hasProduct ? std::nullopt : array;
}

/// Whether a kernel, which computes in f32, gets the very bits that the ops give a float.
static bool isExact(const Term *x, int depth = 8) {
  if (depth == 0 || x->type.getIntOrFloatBitWidth() > 32)
    return false;
  auto both = [&](ArrayRef<Term *> terms) {
    return llvm::all_of(terms, [&](Term *each) { return isExact(each, depth - 1); });
  };
  if (x->kind == Term::Constant || x->kind == Term::Gather || x->isRead())
    return true;
  if (x->kind == Term::Select)
    return both(ArrayRef(x->operands).drop_front());
  bool isShift = x->kind == Term::Scale && APFloat(x->factor).getExactLog2Abs() != INT_MIN;
  return x->type.isF32() && (isa_and_nonnull<arith::SIToFPOp>(x->op) ||
                             ((x->kind == Term::Add || isShift ||
                               isa_and_nonnull<math::AbsFOp, math::FloorOp>(x->op)) &&
                              both(x->operands)));
}

static bool hasFormula(const Term &x) {
  auto takesWide = [&] { return isWide(x.operands[0]->type); };
  if (auto compare = dyn_cast<arith::CmpIOp>(x.op)) {
    auto isPlace = [](Term *side) { return side->index && isa<AffineDimExpr>(side->index); };
    return takesWide() && (compare.getPredicate() < arith::CmpIPredicate::ult ||
                           llvm::all_of(x.operands, isPlace));
  }
  // These turn a last bit into a whole step.
  if (isa<arith::CmpFOp, math::FloorOp>(x.op))
    return x.hasProduct || llvm::all_of(x.operands, [](Term *side) { return isExact(side); });
  if (isa<arith::TruncIOp, arith::IndexCastOp>(x.op))
    return takesWide() && isWide(x.type);
  if (isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::FloorDivSIOp, arith::DivSIOp,
          arith::RemSIOp, arith::MinSIOp, arith::MaxSIOp, arith::ExtSIOp, arith::SIToFPOp,
          math::AbsIOp>(x.op))
    return takesWide();
  return isa<arith::AndIOp, arith::OrIOp, arith::XOrIOp, arith::MulFOp, arith::DivFOp,
             arith::MinNumFOp, arith::MaxNumFOp, arith::MinimumFOp, arith::MaximumFOp, math::AbsFOp,
             math::ErfOp, math::ExpOp, math::Exp2Op, math::LogOp, math::SqrtOp, math::RsqrtOp,
             math::TanhOp>(x.op);
}

Term *Terms::make(Term term) {
  Term &x = all.emplace_back(std::move(term));
  for (const Term *operand : x.operands) {
    x.hasProduct |= operand->hasProduct;
    x.byQuery |= operand->byQuery;
    x.byKey |= operand->byKey;
    x.readsArrays |= operand->readsArrays;
    x.readsPairs |= operand->isRead() ? operand->isPairwise() : operand->readsPairs;
  }
  if (x.index) {
    x.index = simplifyAffineExpr(x.index, kPlaces, 0);
    x.byQuery = x.index.isFunctionOfDim(kQuery);
    x.byKey = x.index.isFunctionOfDim(kKey);
  }
  // Sums in f64, such as differences of timestamps, may cancel all the digits that f32 has.
  bool losesDigits =
      !hasDoubles && x.type.isF64() && (x.kind == Term::Add || x.kind == Term::Apply);
  x.isComputable = x.kind != Term::Opaque && fitsFormulas(x.type) && !losesDigits &&
                   llvm::all_of(x.operands, std::mem_fn(&Term::isKnown)) &&
                   (x.kind != Term::Apply || hasFormula(x));
  return &x;
}

Term *Terms::constant(TypedAttr value) {
  Term *&known = constants[value];
  return known = known ? known : make({Term::Constant, value.getType(), {}, value});
}

Term *Terms::truth(bool value) { return constant(BoolAttr::get(context, value)); }

Term *Terms::scale(Term *x, double factor, Type type) {
  if (factor == -1 && x->kind == Term::Select && x->operands[1]->real() && x->operands[2]->real())
    return select(x->operands[0], scale(x->operands[1], -1, type), scale(x->operands[2], -1, type));
  if (std::optional<double> number = x->real())
    return constant(FloatAttr::get(type, *number * factor));
  return make({.kind = Term::Scale, .type = type, .operands = {x}, .factor = factor});
}

Term *Terms::add(Term *a, Term *b) { return make({Term::Add, a->type, {a, b}}); }

Term *Terms::select(Term *condition, Term *a, Term *b) {
  if (std::optional<bool> known = condition->truth())
    return *known ? a : b;
  if (condition->kind == Term::Select && condition->operands[1] == truth(false) &&
      condition->operands[2] == truth(true))
    return select(condition->operands[0], b, a);
  auto within = [&](Term *x, size_t side) {
    return x->kind == Term::Select && x->operands[0] == condition ? x->operands[side] : x;
  };
  a = within(a, 1);
  b = within(b, 2);
  if (a == truth(true) && b == truth(false))
    return condition;
  return a == b ? a : make({Term::Select, a->type, {condition, a, b}});
}

/// Folds an op whose operands are constants, or choices between two by one condition. So a mask
/// that went through floats is a condition again, and fills are rounded as the ops round them.
Term *Terms::foldChoices(Operation *op, Type type, ArrayRef<Term *> operands) {
  Term *condition = nullptr;
  std::array<SmallVector<Attribute>, 2> cases;
  for (Term *x : operands) {
    std::array<Term *, 3> choice = {condition, x, x};
    if (x->kind == Term::Select && x->operands[1]->constant && x->operands[2]->constant)
      llvm::copy(x->operands, choice.begin());
    else if (!x->constant && x->type.isInteger(1))
      choice = {x, truth(true), truth(false)};
    if (!choice[1]->constant || (condition && condition != choice[0]))
      return nullptr;
    condition = choice[0];
    for (size_t side : {0, 1})
      cases[side].push_back(choice[1 + side]->constant);
  }
  std::array<Term *, 2> results = {};
  for (auto [result, given] : llvm::zip(results, cases)) {
    // Folding may change an op, and goes by its operands too. So a copy gets operands of its own.
    Block scratch;
    OperationState state(op->getLoc(), op->getName(), {}, type, op->getAttrs());
    for (Term *x : operands)
      state.addOperands(scratch.addArgument(x->type, op->getLoc()));
    Operation *copy = Operation::create(state);
    scratch.push_back(copy);
    SmallVector<OpFoldResult> folded;
    if (auto number = dyn_cast<FloatAttr>(given[0]); number && isa<arith::TruncFOp>(op))
      folded.push_back(FloatAttr::get(type, number.getValueAsDouble()));
    else if (failed(copy->fold(given, folded)) || folded.size() != 1)
      return nullptr;
    auto same = dyn_cast_or_null<BlockArgument>(dyn_cast<Value>(folded[0]));
    Attribute value = same ? given[same.getArgNumber()] : dyn_cast<Attribute>(folded[0]);
    if (!isa_and_nonnull<IntegerAttr, FloatAttr>(value))
      return nullptr;
    result = constant(cast<TypedAttr>(value));
  }
  return condition ? select(condition, results[0], results[1]) : results[0];
}

/// The result of an op on affine operands, if that is affine.
static AffineExpr affineResult(Operation *op, ArrayRef<Term *> operands) {
  if (operands.size() > 2 || !llvm::all_of(operands, std::mem_fn(&Term::affine)))
    return nullptr;
  AffineExpr a = operands.front()->affine(), b = operands.back()->affine();
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op))
    return a;
  if (isa<arith::MulIOp>(op) && (b == 1 || b == -1))
    return a * b;
  return isa<arith::AddIOp>(op) ? a + b : isa<arith::SubIOp>(op) ? a - b : nullptr;
}

Term *Terms::apply(Operation *op, Type type, ArrayRef<Term *> operands) {
  Term *a = operands.front(), *b = operands.back();
  if (isa<arith::SelectOp>(op))
    return select(a, operands[1], b);
  if (Term *folded = foldChoices(op, type, operands))
    return folded;
  if (AffineExpr index = isWide(type) ? affineResult(op, operands) : nullptr)
    return make({.kind = Term::Index, .type = type, .index = index});
  if (type.isInteger(1) && isa<arith::AndIOp>(op))
    return select(a, b, truth(false));
  if (type.isInteger(1) && isa<arith::OrIOp>(op))
    return select(a, truth(true), b);
  if (isa<arith::ExtFOp, arith::TruncFOp, arith::NegFOp>(op))
    return scale(a, isa<arith::NegFOp>(op) ? -1 : 1, type);
  if (isa<arith::AddFOp, arith::SubFOp>(op))
    return add(a, isa<arith::SubFOp>(op) ? scale(b, -1, type) : b);
  if (isa<arith::MulFOp>(op) && a->real())
    std::swap(a, b);
  if (std::optional<double> number = b->real();
      number && std::isnormal(*number) && isa<arith::MulFOp, arith::DivFOp>(op))
    return scale(a, isa<arith::MulFOp>(op) ? *number : 1 / *number, type);
  return make({.kind = Term::Apply,
               .type = type,
               .operands = {operands.begin(), operands.end()},
               .op = op});
}

std::optional<Contraction> contractionOf(const Element &sum, Place place) {
  std::optional<Reduction> reduction =
      reductionOf(sum, getAffineDimExpr(place, sum.value.getContext()));
  if (!reduction || !isa<arith::AddFOp>(reduction->combiner))
    return std::nullopt;
  Element product = sourceOf(reduction->term);
  if (!product.value.getDefiningOp<arith::MulFOp>())
    return std::nullopt;
  return Contraction{{product.operand(0), product.operand(1)}, reduction->start};
}

Term *Terms::buildProduct(const Element &sum, int depth) {
  std::optional<Contraction> found = product ? std::nullopt : contractionOf(sum, kDepth);
  if (!found)
    return nullptr;
  std::optional<Element> first = tensorOf(found->factors[0]), second = tensorOf(found->factors[1]);
  if (!first || !second)
    return nullptr;
  if (follows(*first, kKey))
    std::swap(first, second);
  if (follows(*first, kKey) || !follows(*second, kKey) || follows(*second, kQuery))
    return nullptr;
  q = *first;
  k = *second;
  product = make({.kind = Term::Product,
                  .type = getElementTypeOrSelf(sum.value),
                  .hasProduct = true,
                  .byQuery = true,
                  .byKey = true});
  Term *start = build(found->start, /*isPart=*/false, depth);
  return start->real() == 0.0 ? product : add(product, start);
}

/// An element of a slice, or one that a body extracts.
Term *Terms::buildGather(const Element &source, int depth) {
  Operation *op = source.value.getDefiningOp();
  Element from = {op->getOperand(0), {}};
  if (auto slice = dyn_cast<tensor::ExtractSliceOp>(op)) {
    if (slice.getSourceType().getRank() != std::ssize(source.at) || !slice.getOffsets().empty() ||
        !slice.getStrides().empty())
      return nullptr;
    for (auto [index, first, step] :
         llvm::zip(source.at, slice.getStaticOffsets(), slice.getStaticStrides()))
      from.at.push_back(index * step + first);
    return build(from, /*isPart=*/true, depth);
  }
  Term gather = {.kind = Term::Gather, .type = source.value.getType(), .value = from.value};
  for (unsigned operand = 1; operand < op->getNumOperands(); ++operand) {
    gather.operands.push_back(build(source.operand(operand), /*isPart=*/true, depth));
    from.at.push_back(gather.operands.back()->affine());
  }
  if (!llvm::is_contained(from.at, AffineExpr()))
    return build(from, /*isPart=*/true, depth);
  gather.readsArrays = true;
  return isInner(from.value) || gather.type.isIndex() ? nullptr : make(gather);
}

Term *Terms::buildSource(const Element &source, bool isPart, int depth) {
  Value value = source.value;
  Type type = getElementTypeOrSelf(value);
  Operation *op = value.getDefiningOp();
  if (TypedAttr known; matchPattern(value, m_Constant(&known))) {
    if (auto splat = dyn_cast<SplatElementsAttr>(known); splat && type.isIntOrIndexOrFloat())
      known = splat.getSplatValue<TypedAttr>();
    if (isa<IntegerAttr, FloatAttr>(known))
      return constant(known);
  }
  if (auto index = dyn_cast_or_null<linalg::IndexOp>(op))
    return make({.kind = Term::Index, .type = type, .index = source.at[index.getDim()]});
  Term *found = nullptr;
  bool descends = op && depth < kDeepestTerm && all.size() < kMostTerms;
  if (descends && isa<tensor::ExtractOp, tensor::ExtractSliceOp>(op)) {
    found = buildGather(source, depth + 1);
  } else if (descends &&
             isa_and_nonnull<arith::ArithDialect, math::MathDialect>(op->getDialect()) &&
             op->getNumResults() == 1 && op->getNumOperands() != 0) {
    // A select's condition comes last, since a mask may be made by a product too.
    unsigned count = op->getNumOperands(), first = isa<arith::SelectOp>(op) ? 1 : 0;
    SmallVector<Term *> operands(count);
    for (unsigned n = first; n < first + count; ++n)
      operands[n % count] = build(source.operand(n % count), isPart, depth + 1);
    found = apply(op, type, operands);
  } else if (descends && !isPart) {
    found = buildProduct(source, depth + 1);
  }
  bool isOfGraph = !isa<ShapedType>(value.getType()) &&
                   !isa<linalg::LinalgOp>(value.getParentBlock()->getParentOp());
  if (isOfGraph && !(found && found->constant))
    return make({.kind = Term::Scalar, .type = type, .value = value, .readsArrays = true});
  return found ? found
               : make({.kind = Term::Opaque,
                       .type = type,
                       .op = op,
                       .byQuery = follows(source, kQuery),
                       .byKey = follows(source, kKey),
                       .readsArrays = true});
}

Term *Terms::build(const Element &element, bool isPart, int depth) {
  SmallVector<Element> trail = trailOf(element, /*casts=*/false);
  const Element &source = trail.back();
  auto *known = llvm::find_if(seen[source.value], [&](const Seen &each) {
    return each.at == source.at && each.isPart == isPart;
  });
  Term *term = known == seen[source.value].end() ? nullptr : known->term;
  if (!term) {
    term = buildSource(source, isPart, depth);
    seen[source.value].push_back({source.at, isPart, term});
  }
  for (const Element &copy : trail) {
    if (!isa<RankedTensorType>(copy.value.getType()) || term->kind == Term::Constant)
      continue;
    if (term->hasProduct) {
      scores.push_back(copy.value);
    } else if (!isInner(copy.value) && (!term->array || (term->isPart && !isPart))) {
      term->array = copy;
      term->isPart = isPart;
    }
  }
  return term;
}

static void addInOrder(Term *x, const Term *given, llvm::SetVector<Term *> &order) {
  if (order.contains(x))
    return;
  if (x != given && !x->isRead())
    for (Term *operand : x->operands)
      addInOrder(operand, given, order);
  order.insert(x);
}

SmallVector<Term *> inOrder(Term *root, const Term *given) {
  llvm::SetVector<Term *> order;
  addInOrder(root, given, order);
  return {order.begin(), order.end()};
}

} // namespace raddle::raising

#include "Dialect/Raddle/Transforms/Raising/Regions.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace raddle::raising {
namespace {

using arith::CmpFPredicate;
using arith::CmpIPredicate;

class RegionWriter {
public:
  RegionWriter(Operation *owner, const Heads &heads, Type real)
      : b(owner->getLoc(), owner->getContext()), owner(owner), heads(heads), real(real) {}

  /// `given` is null, or the region's first argument.
  void write(Term *root, Term *given);

private:
  Type typeFor(Type type) {
    return type.isFloat() ? real : type.isInteger(1) ? type : b.getI64Type();
  }
  Value integer(int64_t n) { return arith::ConstantIntOp::create(b, n, 64); }
  Value number(double x) { return arith::ConstantOp::create(b, b.getFloatAttr(real, x)); }
  Value negation(Value x) {
    return arith::XOrIOp::create(b, x, arith::ConstantIntOp::create(b, 1, 1));
  }
  Value indexOf(AffineExpr index);
  Value lookup(Value table, SmallVector<Value> indices);
  Value select(const Term *x, ArrayRef<Value> operands);
  Value truncatedRemainder(Value x, Value y);
  Value wrapped(const Term *x, Value value);
  Value compare(Operation *op, Value x, Value y);
  Value apply(const Term *x, ArrayRef<Value> operands);
  Value valueOf(const Term *x);

  ImplicitLocOpBuilder b;
  Operation *owner;
  const Heads &heads;
  Type real;
  /// By the dimensions of `Heads::split`.
  std::array<Value, kWidth> places;
  DenseMap<const Term *, Value> values;
};

Value RegionWriter::indexOf(AffineExpr index) {
  if (auto place = dyn_cast<AffineDimExpr>(index))
    return places[place.getPosition()];
  if (auto known = dyn_cast<AffineConstantExpr>(index))
    return integer(known.getValue());
  auto both = cast<AffineBinaryOpExpr>(index);
  Value x = indexOf(both.getLHS()), y = indexOf(both.getRHS());
  switch (both.getKind()) {
  case AffineExprKind::Add:
    return arith::AddIOp::create(b, x, y);
  case AffineExprKind::Mul:
    return arith::MulIOp::create(b, x, y);
  case AffineExprKind::Mod:
    return ModOp::create(b, x, y);
  default:
    return arith::FloorDivSIOp::create(b, x, y);
  }
}

Value RegionWriter::lookup(Value table, SmallVector<Value> indices) {
  if (indices.empty()) {
    ImplicitLocOpBuilder before(b.getLoc(), owner);
    if (isa<TensorType>(table.getType()))
      table = tensor::ExtractOp::create(before, table, ValueRange());
    if (table.getType().isIndex())
      table = arith::IndexCastOp::create(before, b.getI64Type(), table);
    Value room = tensor::EmptyOp::create(before, ArrayRef<int64_t>{1}, table.getType());
    table = linalg::FillOp::create(before, table, room).getResult(0);
    indices = {integer(0)};
  }
  return LookupOp::create(b, typeFor(getElementTypeOrSelf(table)), table, indices, /*wrap=*/false);
}

/// A mask's conjuncts and its bounds are found through `andi`, `ori` and `xori`.
Value RegionWriter::select(const Term *x, ArrayRef<Value> operands) {
  for (size_t side : {2, 1}) {
    std::optional<bool> known = x->operands[side]->truth();
    if (!known)
      continue;
    Value condition = *known == (side == 2) ? negation(operands[0]) : operands[0];
    if (x->operands[3 - side]->truth())
      return condition;
    return *known ? Value(arith::OrIOp::create(b, condition, operands[3 - side]))
                  : arith::AndIOp::create(b, condition, operands[3 - side]);
  }
  return arith::SelectOp::create(b, operands[0], operands[1], operands[2]);
}

Value RegionWriter::truncatedRemainder(Value x, Value y) {
  auto magnitude = [&](Value n) -> Value {
    return arith::MaxSIOp::create(b, n, arith::SubIOp::create(b, integer(0), n));
  };
  Value rest = ModOp::create(b, magnitude(x), magnitude(y)),
        isNegative = arith::CmpIOp::create(b, CmpIPredicate::slt, x, integer(0));
  return arith::SelectOp::create(b, isNegative, arith::SubIOp::create(b, integer(0), rest), rest);
}

/// Brings the 64-bit `value` of an op on i32 back into that type's range.
Value RegionWriter::wrapped(const Term *x, Value value) {
  if (!x->type.isInteger(32) || !isa<arith::AddIOp, arith::SubIOp, arith::MulIOp, arith::TruncIOp,
                                     arith::IndexCastOp, math::AbsIOp>(x->op))
    return value;
  Value half = integer(int64_t{1} << 31);
  return arith::SubIOp::create(
      b, ModOp::create(b, arith::AddIOp::create(b, value, half), integer(int64_t{1} << 32)), half);
}

Value RegionWriter::compare(Operation *op, Value x, Value y) {
  // Only places are compared as unsigned, and the tests of each kind have the same order.
  if (auto whole = dyn_cast<arith::CmpIOp>(op)) {
    auto test = static_cast<int>(whole.getPredicate());
    if (whole.getPredicate() >= CmpIPredicate::ult)
      test -= static_cast<int>(CmpIPredicate::ult) - static_cast<int>(CmpIPredicate::slt);
    return arith::CmpIOp::create(b, static_cast<CmpIPredicate>(test), x, y);
  }
  auto is = [&](CmpFPredicate test, Value first, Value second) -> Value {
    return arith::CmpFOp::create(b, test, first, second);
  };
  switch (CmpFPredicate test = cast<arith::CmpFOp>(op).getPredicate()) {
  case CmpFPredicate::AlwaysFalse:
  case CmpFPredicate::AlwaysTrue:
    return arith::ConstantIntOp::create(b, test == CmpFPredicate::AlwaysTrue ? 1 : 0, 1);
  case CmpFPredicate::ORD:
  case CmpFPredicate::UNO: {
    Value either =
        arith::OrIOp::create(b, is(CmpFPredicate::UNE, x, x), is(CmpFPredicate::UNE, y, y));
    return test == CmpFPredicate::UNO ? either : negation(either);
  }
  case CmpFPredicate::UEQ:
    return negation(is(CmpFPredicate::ONE, x, y));
  case CmpFPredicate::UGT:
    return negation(is(CmpFPredicate::OLE, x, y));
  case CmpFPredicate::UGE:
    return negation(is(CmpFPredicate::OLT, x, y));
  case CmpFPredicate::ULT:
    return negation(is(CmpFPredicate::OGE, x, y));
  case CmpFPredicate::ULE:
    return negation(is(CmpFPredicate::OGT, x, y));
  default:
    return is(test, x, y);
  }
}

Value RegionWriter::apply(const Term *x, ArrayRef<Value> operands) {
  Operation *op = x->op;
  Value first = operands.front(), last = operands.back();
  if (isa<arith::IndexCastOp, arith::ExtSIOp, arith::TruncIOp>(op))
    return first;
  if (isa<arith::CmpIOp, arith::CmpFOp>(op))
    return compare(op, first, last);
  if (isa<math::AbsIOp>(op))
    return arith::MaxSIOp::create(b, first, arith::SubIOp::create(b, integer(0), first));
  if (isa<math::RsqrtOp>(op))
    return arith::DivFOp::create(b, number(1), math::SqrtOp::create(b, first));
  if (isa<arith::RemSIOp>(op))
    return truncatedRemainder(first, last);
  if (isa<arith::DivSIOp>(op))
    return arith::FloorDivSIOp::create(
        b, arith::SubIOp::create(b, first, truncatedRemainder(first, last)), last);
  if (!isa<arith::MaximumFOp, arith::MinimumFOp>(op))
    return b.create(b.getLoc(), op->getName().getIdentifier(), operands, typeFor(x->type))
        ->getResult(0);
  Value result = isa<arith::MaximumFOp>(op) ? Value(arith::MaxNumFOp::create(b, first, last))
                                            : arith::MinNumFOp::create(b, first, last);
  for (auto [term, side] : llvm::zip(x->operands, operands))
    if (std::isnan(term->real().value_or(NAN)))
      result = arith::SelectOp::create(b, arith::CmpFOp::create(b, CmpFPredicate::UNE, side, side),
                                       side, result);
  return result;
}

Value RegionWriter::valueOf(const Term *x) {
  if (x->array && x->isRead()) {
    Element earliest = arraysOf(*x->array).front();
    return lookup(earliest.value, llvm::map_to_vector(earliest.at, [&](AffineExpr index) {
                    return indexOf(heads.split(index));
                  }));
  }
  auto operands = llvm::map_to_vector(x->operands, [&](Term *each) { return values[each]; });
  switch (x->kind) {
  case Term::Constant:
    return x->real()    ? number(x->real().value_or(0))
           : x->truth() ? arith::ConstantOp::create(b, x->constant)
                        : integer(cast<IntegerAttr>(x->constant).getValue().getSExtValue());
  case Term::Index:
    return indexOf(heads.split(x->index));
  case Term::Scalar:
  case Term::Gather:
    return lookup(x->value, operands);
  case Term::Scale:
    return x->factor == 1 ? operands[0] : arith::MulFOp::create(b, operands[0], number(x->factor));
  case Term::Add:
    return arith::AddFOp::create(b, operands[0], operands[1]);
  case Term::Select:
    return select(x, operands);
  default:
    return wrapped(x, apply(x, operands));
  }
}

void RegionWriter::write(Term *root, Term *given) {
  Block *block = b.createBlock(&owner->getRegion(0));
  if (given)
    values[given] = block->addArgument(real, b.getLoc());
  for (Place place : {kFlatHead, kDepth, kQuery, kKey})
    places[place] = block->addArgument(b.getI64Type(), b.getLoc());
  for (Term *x : inOrder(root, given))
    if (x != given) {
      Value value = valueOf(x);
      values[x] = value;
    }
  YieldOp::create(b, values[root]);
  for (Operation &op : llvm::make_early_inc_range(llvm::reverse(*block)))
    if (isOpTriviallyDead(&op))
      op.erase();
}

} // namespace

WhereMaskOp buildPredicate(ImplicitLocOpBuilder &b, const Recipe &recipe, const Heads &heads) {
  auto op = WhereMaskOp::create(b);
  RegionWriter(op, heads, b.getF32Type()).write(recipe.predicate, nullptr);
  return op;
}

ScoreOp buildScore(ImplicitLocOpBuilder &b, const Recipe &recipe, const Heads &heads) {
  auto op = ScoreOp::create(b);
  RegionWriter(op, heads, sumTypeOf(heads.element)).write(recipe.score, recipe.given);
  return op;
}

} // namespace raddle::raising

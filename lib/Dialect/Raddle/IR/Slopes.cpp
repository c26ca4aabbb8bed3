#include "Dialect/Raddle/IR/Slopes.h"

#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/Builders.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace mlir::arith;

namespace raddle {
namespace {

/// Carries slopes forwards through a block. A slope of 0 is null, so that it costs nothing.
class Slopes : ImplicitLocOpBuilder {
public:
  explicit Slopes(Value variable)
      : ImplicitLocOpBuilder(variable.getLoc(), variable.getContext()), real(variable.getType()) {
    auto ops = llvm::to_vector(llvm::make_pointer_range(*variable.getParentBlock()));
    setInsertionPointToEnd(variable.getParentBlock());
    slopes[variable] = one = number(1);
    for (Operation *op : ops)
      if (llvm::any_of(op->getOperands(), [&](Value x) { return slopes.lookup(x); }))
        slopes[op->getResult(0)] = slopeOf(op);
  }

  Value unlessOne(Value value) {
    return slopes.lookup(value) == one ? nullptr : orZero(slopes.lookup(value));
  }

private:
  template <typename Op, typename... Args> Value make(Args... args) {
    return Op::create(*this, args...);
  }
  Value number(double x) { return make<ConstantOp>(TypedAttr(getFloatAttr(real, x))); }
  Value orZero(Value slope) { return slope ? slope : number(0); }
  Value plus(Value a, Value b) { return a && b ? make<AddFOp>(a, b) : a ? a : b; }
  Value negated(Value a) { return a ? make<NegFOp>(a) : nullptr; }
  Value times(Value slope, Value factor) {
    return !slope ? nullptr : slope == one ? factor : make<MulFOp>(slope, factor);
  }
  Value either(Value condition, Value a, Value b) {
    return a == b ? a : make<SelectOp>(condition, orZero(a), orZero(b));
  }
  /// For a factor that may be infinite. Where the operand is flat, as `max(s, 0)` is below 0, so is
  /// the result.
  Value timesSteep(Value slope, Value factor) {
    if (!slope || slope == one)
      return times(slope, factor);
    return either(make<CmpFOp>(CmpFPredicate::OEQ, slope, number(0)), nullptr,
                  times(slope, factor));
  }
  Value slopeOf(Operation *op);

  Type real;
  Value one;
  DenseMap<Value, Value> slopes;
};

Value Slopes::slopeOf(Operation *op) {
  Value result = op->getResult(0), a = op->getOperand(0), b = op->getOperands().back();
  Value da = slopes.lookup(a), db = slopes.lookup(b);
  auto inverseOf = [&](Value x) { return make<DivFOp>(one, x); };
  return llvm::TypeSwitch<Operation *, Value>(op)
      .Case([&](AddFOp) { return plus(da, db); })
      .Case([&](SubFOp) { return plus(da, negated(db)); })
      .Case([&](NegFOp) { return negated(da); })
      .Case([&](MulFOp) {
        Value first = times(da, b);
        return plus(first, times(db, a));
      })
      .Case([&](DivFOp) { return timesSteep(plus(da, negated(times(db, result))), inverseOf(b)); })
      .Case<MinNumFOp, MaxNumFOp>(
          [&](auto) { return either(make<CmpFOp>(CmpFPredicate::OEQ, result, a), da, db); })
      .Case([&](SelectOp select) { return either(a, slopes.lookup(select.getTrueValue()), db); })
      .Case([&](math::AbsFOp) {
        Value negative = make<CmpFOp>(CmpFPredicate::OLT, a, number(0));
        return either(negative, negated(da), da);
      })
      .Case([&](math::ExpOp) { return times(da, result); })
      .Case(
          [&](math::Exp2Op) { return times(da, make<MulFOp>(result, number(std::numbers::ln2))); })
      .Case([&](math::LogOp) { return timesSteep(da, inverseOf(a)); })
      .Case([&](math::SqrtOp) { return timesSteep(da, make<DivFOp>(number(0.5), result)); })
      .Case(
          [&](math::TanhOp) { return times(da, make<SubFOp>(one, make<MulFOp>(result, result))); })
      .Case([&](math::ErfOp) {
        Value bell = make<math::ExpOp>(make<NegFOp>(make<MulFOp>(a, a)));
        return times(da, make<MulFOp>(bell, number(2 * std::numbers::inv_sqrtpi)));
      })
      // Comparisons, roundings and conversions to integers are flat between their steps.
      .Default(Value());
}

} // namespace

Value addSlope(Value value, Value variable) { return Slopes(variable).unlessOne(value); }

} // namespace raddle

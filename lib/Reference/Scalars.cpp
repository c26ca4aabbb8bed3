// Arithmetic on scalars. Floats are never rounded, and a division by 0 divides by 1.
#include "Reference/Ops.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "llvm/ADT/TypeSwitch.h"

#include <cmath>
#include <numbers>

using namespace mlir;
using namespace mlir::arith;

namespace raddle::reference {

static unsigned widthOf(Value value) {
  Type type = getElementTypeOrSelf(value);
  return type.isIndex() ? 64 : type.getIntOrFloatBitWidth();
}

static APInt bitsOf(Operation *op, ArrayRef<Scalar> in, size_t operand) {
  return APInt(64, in[operand].integer, /*isSigned=*/true).trunc(widthOf(op->getOperand(operand)));
}

static std::optional<Position> computeInteger(Operation *op, ArrayRef<Scalar> in) {
  APInt first = bitsOf(op, in, 0), last = bitsOf(op, in, in.size() - 1);
  Position a = first.getSExtValue(), b = last.getSExtValue(), divisor = b == 0 ? 1 : b;
  Position ua = first.getZExtValue(), ub = last.getZExtValue(), most = ub == 0 ? 1 : ub;
  // In a formula, a float stops at this magnitude before it becomes an integer.
  double limit = isa<WhereMaskOp, ScoreOp, ActivationOp>(op->getParentOp()) ? 0x1p30 : 0x1p62;
  return llvm::TypeSwitch<Operation *, std::optional<Position>>(op)
      .Case([&](AddIOp) { return a + b; })
      .Case([&](SubIOp) { return a - b; })
      .Case([&](MulIOp) { return a * b; })
      .Case([&](FloorDivSIOp) { return floorDiv(a, divisor); })
      .Case([&](CeilDivSIOp) { return -floorDiv(-a, divisor); })
      .Case([&](DivSIOp) { return a / divisor; })
      .Case([&](RemSIOp) { return a % divisor; })
      .Case([&](DivUIOp) { return ua / most; })
      .Case([&](RemUIOp) { return ua % most; })
      .Case([&](ModOp) { return a - floorDiv(a, divisor) * divisor; })
      .Case([&](MinSIOp) { return std::min(a, b); })
      .Case([&](MaxSIOp) { return std::max(a, b); })
      .Case([&](AndIOp) { return a & b; })
      .Case([&](OrIOp) { return a | b; })
      .Case([&](XOrIOp) { return a ^ b; })
      .Case([&](ExtUIOp) { return ua; })
      .Case<ExtSIOp, TruncIOp, IndexCastOp>([&](auto) { return a; })
      .Case([&](FPToSIOp) {
        return static_cast<int64_t>(std::fmin(std::fmax(in[0].real, -limit), limit));
      })
      .Case([&](CmpIOp test) { return applyCmpPredicate(test.getPredicate(), first, last); })
      .Case([&](CmpFOp test) {
        return applyCmpPredicate(test.getPredicate(), APFloat(in[0].real), APFloat(in[1].real));
      })
      .Default(std::nullopt);
}

static std::optional<double> computeReal(Operation *op, ArrayRef<Scalar> in) {
  double a = in[0].real, b = in.back().real;
  return llvm::TypeSwitch<Operation *, std::optional<double>>(op)
      .Case([&](SIToFPOp) { return static_cast<double>(bitsOf(op, in, 0).getSExtValue()); })
      .Case([&](UIToFPOp) { return static_cast<double>(bitsOf(op, in, 0).getZExtValue()); })
      .Case<ExtFOp, TruncFOp, DetachOp>([&](auto) { return a; })
      .Case([&](AddFOp) { return a + b; })
      .Case([&](SubFOp) { return a - b; })
      .Case([&](MulFOp) { return a * b; })
      .Case([&](DivFOp) { return a / b; })
      .Case([&](NegFOp) { return -a; })
      .Case([&](MinNumFOp) { return std::fmin(a, b); })
      .Case([&](MaxNumFOp) { return std::fmax(a, b); })
      .Case([&](MinimumFOp) { return std::isunordered(a, b) ? a + b : std::min(a, b); })
      .Case([&](MaximumFOp) { return std::isunordered(a, b) ? a + b : std::max(a, b); })
      .Case([&](math::AbsFOp) { return std::abs(a); })
      .Case([&](math::CeilOp) { return std::ceil(a); })
      .Case([&](math::ErfOp) { return std::erf(a); })
      .Case([&](math::ExpOp) { return std::exp(a); })
      .Case([&](math::Exp2Op) { return std::exp2(a); })
      .Case([&](math::FloorOp) { return std::floor(a); })
      .Case([&](math::FmaOp) { return a * in[1].real + b; })
      .Case([&](math::LogOp) { return std::log(a); })
      .Case([&](math::Log2Op) { return std::log2(a); })
      .Case([&](math::RsqrtOp) { return 1 / std::sqrt(a); })
      .Case([&](math::SqrtOp) { return std::sqrt(a); })
      .Case([&](math::TanhOp) { return std::tanh(a); })
      .Default(std::nullopt);
}

double slopeOf(Operation *op, ArrayRef<Scalar> in, double result) {
  if (isa<SelectOp>(op))
    return in[in[0].integer != 0 ? 1 : 2].slope;
  double a = in[0].real, b = in.back().real;
  using Partials = std::array<double, 2>;
  Partials partials = llvm::TypeSwitch<Operation *, Partials>(op)
                          .Case([&](AddFOp) { return Partials{1, 1}; })
                          .Case([&](SubFOp) { return Partials{1, -1}; })
                          .Case([&](MulFOp) { return Partials{b, a}; })
                          .Case([&](DivFOp) { return Partials{1 / b, -a / (b * b)}; })
                          .Case([&](NegFOp) { return Partials{-1}; })
                          .Case<MinNumFOp, MaxNumFOp>(
                              [&](auto) { return result == a ? Partials{1} : Partials{0, 1}; })
                          .Case([&](math::AbsFOp) { return Partials{a < 0 ? -1.0 : 1.0}; })
                          .Case([&](math::ErfOp) {
                            return Partials{2 * std::numbers::inv_sqrtpi * std::exp(-a * a)};
                          })
                          .Case([&](math::ExpOp) { return Partials{result}; })
                          .Case([&](math::Exp2Op) { return Partials{result * std::numbers::ln2}; })
                          .Case([&](math::LogOp) { return Partials{1 / a}; })
                          .Case([&](math::SqrtOp) { return Partials{0.5 / result}; })
                          .Case([&](math::TanhOp) { return Partials{std::pow(std::cosh(a), -2)}; })
                          .Default(Partials());
  double slope = 0;
  for (auto [operand, partial] : llvm::zip(in, partials))
    slope += operand.slope == 0 || partial == 0 ? 0 : operand.slope * partial;
  return slope;
}

std::optional<Scalar> compute(Operation *op, ArrayRef<Scalar> in) {
  if (auto constant = dyn_cast<ConstantOp>(op)) {
    Attribute value = constant.getValue();
    if (auto all = dyn_cast<SplatElementsAttr>(value))
      value = all.getSplatValue<Attribute>();
    if (auto real = dyn_cast<FloatAttr>(value))
      return Scalar{0, real.getValueAsDouble()};
    auto integer = dyn_cast<IntegerAttr>(value);
    if (!integer)
      return std::nullopt;
    return Scalar{integer.getValue().getSExtValue() & (widthOf(constant) == 1 ? 1 : -1), 0};
  }
  if (in.empty() || op->getNumResults() != 1)
    return std::nullopt;
  if (isa<SelectOp>(op))
    return in[in[0].integer != 0 ? 1 : 2];
  if (getElementTypeOrSelf(op->getResult(0)).isFloat()) {
    std::optional<double> real = computeReal(op, in);
    return real ? std::optional(Scalar{0, *real}) : std::nullopt;
  }
  std::optional<Position> integer = computeInteger(op, in);
  if (!integer)
    return std::nullopt;
  unsigned width = widthOf(op->getResult(0));
  auto bits = static_cast<uint64_t>(*integer);
  return Scalar{width == 1 ? static_cast<int64_t>(bits & 1) : llvm::SignExtend64(bits, width), 0};
}

} // namespace raddle::reference

#include "Conversion/ScalarsToLLVM/WideMath.h"

#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/IR/TypeUtilities.h"
#include "llvm/ADT/TypeSwitch.h"

#include <numbers>

using namespace mlir;
using namespace std::numbers;

namespace raddle {
namespace {

constexpr int64_t kFractionBits = 52, kBias = 1023;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Type integersLike(Emitter &b, Value x, unsigned bits) {
  auto vector = dyn_cast<VectorType>(x.getType());
  return vector ? Type(vector.clone(b.getIntegerType(bits))) : b.getIntegerType(bits);
}

/// `coefficients` starts with the constant term.
Value polynomial(Emitter &b, Value x, ArrayRef<double> coefficients) {
  Value sum = b.constant(x.getType(), coefficients.back());
  for (double coefficient : llvm::reverse(coefficients.drop_back()))
    sum = b.fma(sum, x, b.constant(x.getType(), coefficient));
  return sum;
}

/// `terms` terms of a power series that starts with 1. `ratio(n)` is coefficient `n` over the last.
Value series(Emitter &b, Value x, int terms, function_ref<double(double)> ratio) {
  SmallVector<double> coefficients = {1};
  for (int n = 1; n < terms; ++n)
    coefficients.push_back(coefficients.back() * ratio(n));
  return polynomial(b, x, coefficients);
}

/// `exp(x) - 1`, for `|x|` up to `ln 2 / 2`.
Value smallExpm1(Emitter &b, Value x) {
  return b.mul(x, series(b, x, 13, [](double n) { return 1 / (n + 1); }));
}

Value exp(Emitter &b, Value given) {
  constexpr double kRestOfLn2 = 2.3190468138462996e-17;
  Value x = b.clamp(given, -750.0, 710.0), n = b.make<math::FloorOp>(b.add(b.mul(x, log2e), 0.5));
  for (double part : {ln2, kRestOfLn2})
    x = b.fma(n, b.constant(x.getType(), -part), x);
  // In two factors, since 2^n itself may be out of range.
  Value power = b.wide(b.make<arith::FPToSIOp>(integersLike(b, x, 32), n));
  Value half = b.shiftRight(b.add(power, 2 * kBias), 1), result = b.add(smallExpm1(b, x), 1.0);
  for (Value exponent : {half, b.sub(b.add(power, 2 * kBias), half)})
    result = b.mul(result, b.bitcast(b.shiftLeft(exponent, kFractionBits), x.getType()));
  return result;
}

Value log(Emitter &b, Value x) {
  // x is m * 2^e, with m within a factor of sqrt(2) of 1; and log(m) = 2 atanh((m - 1) / (m + 1)).
  constexpr int64_t kSubnormalShift = 54;
  Value tiny = b.lt(x, std::numeric_limits<double>::min());
  Value bits = b.bitcast(b.select(tiny, b.mul(x, 0x1p54), x), integersLike(b, x, 64));
  Value e = b.make<arith::ShRSIOp>(b.sub(bits, std::bit_cast<int64_t>(sqrt2 / 2)),
                                   b.constant(bits.getType(), kFractionBits));
  Value m = b.bitcast(b.sub(bits, b.shiftLeft(e, kFractionBits)), x.getType());
  Value s = b.div(b.sub(m, 1.0), b.add(m, 1.0));
  Value atanh =
      b.mul(s, series(b, b.mul(s, s), 12, [](double n) { return (2 * n - 1) / (2 * n + 1); }));
  e = b.make<arith::SIToFPOp>(x.getType(), b.narrow(b.select(tiny, b.sub(e, kSubnormalShift), e)));
  Value result = b.select(b.eq(x, kInfinity), x, b.add(b.mul(e, ln2), b.mul(atanh, 2.0)));
  return b.select(b.lt(x, 0.0), std::numeric_limits<double>::quiet_NaN(),
                  b.select(b.eq(x, 0.0), -kInfinity, result));
}

Value tanh(Emitter &b, Value given) {
  Value x = b.mul(b.clamp(given, -20.0, 20.0), 2.0);
  Value expm1 =
      b.select(b.lt(b.make<math::AbsFOp>(x), ln2 / 2), smallExpm1(b, x), b.sub(exp(b, x), 1.0));
  return b.div(expm1, b.add(expm1, 2.0));
}

/// By the series whose terms are all positive (Abramowitz and Stegun, 7.1.6).
Value erf(Emitter &b, Value given) {
  Value x = b.clamp(given, -6.0, 6.0), square = b.mul(x, x);
  Value sum = series(b, square, 104, [](double n) { return 2 / (2 * n + 1); });
  return b.clamp(b.mul(b.mul(b.mul(x, 2 * inv_sqrtpi), sum), exp(b, b.sub(0.0, square))), -1.0,
                 1.0);
}

} // namespace

Value singleExp2(Emitter &b, Value x) {
  // These keep NaN.
  x = b.select(b.lt(x, -127.0), -127.0, x);
  x = b.select(b.gt(x, 128.0), 128.0, x);
  Value whole = b.make<math::FloorOp>(x);
  // From 0 to 1 this is within 1e-7 of 2^x, and it is exact at both ends.
  Value sum = polynomial(b, b.sub(x, whole),
                         {1, 0.69315171, 0.24015927, 0.055818677, 0.0089909956, 0.0018793186});
  // Adding 2^23 leaves an integer in a float's lowest bits, from where it moves to the exponent.
  Value biased = b.add(whole, 0x1p23 + 127);
  Value power = b.shiftLeft(b.bitcast(biased, integersLike(b, x, 32)), 23);
  return b.mul(sum, b.bitcast(power, x.getType()));
}

void expandWideMath(Operation *op) {
  if (op->getNumOperands() != 1 || !getElementTypeOrSelf(op->getOperand(0)).isF64())
    return;
  Emitter b(op->getLoc(), op);
  Value x = op->getOperand(0);
  Value result = llvm::TypeSwitch<Operation *, Value>(op)
                     .Case([&](math::ExpOp) { return exp(b, x); })
                     .Case([&](math::Exp2Op) { return exp(b, b.mul(x, ln2)); })
                     .Case([&](math::LogOp) { return log(b, x); })
                     .Case([&](math::Log2Op) { return b.mul(log(b, x), log2e); })
                     .Case([&](math::TanhOp) { return tanh(b, x); })
                     .Case([&](math::ErfOp) { return erf(b, x); })
                     .Default(Value());
  if (!result)
    return;
  op->getResult(0).replaceAllUsesWith(b.select(b.ne(x, x), x, result));
  op->erase();
}

} // namespace raddle

#include "Conversion/Support/Codes.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <bit>
#include <cmath>

using namespace mlir;
using raddle::tile::CodeFormat;

namespace raddle {
namespace {

/// Of an f32.
constexpr int kFractionBits = 23, kBias = 127;
constexpr int64_t kInfinity = 0x7F800000, kQuietNaN = 0x7FC00000;
/// In both kinds of FP8.
constexpr int64_t kNaNCode = 0x7F;

struct SmallFloat {
  int signBit() const { return exponentBits + fractionBits; }
  int bias() const { return (1 << (exponentBits - 1)) - 1; }
  /// The bits of an f32's fraction that it lacks.
  int dropped() const { return kFractionBits - fractionBits; }
  /// The distance between two subnormal numbers.
  double step() const { return std::ldexp(1.0, 1 - bias() - fractionBits); }

  int exponentBits, fractionBits;
};

SmallFloat smallFloatOf(CodeFormat format) {
  switch (format) {
  case CodeFormat::E4M3:
    return {4, 3};
  case CodeFormat::E5M2:
    return {5, 2};
  case CodeFormat::E2M1:
    return {2, 1};
  case CodeFormat::Int8:
  case CodeFormat::UInt4:
    break;
  }
  llvm_unreachable("integers have no exponent");
}

Type like(Value value, Type element) {
  auto vector = dyn_cast<VectorType>(value.getType());
  return vector ? vector.clone(element) : element;
}

Value bitsOf(Emitter &b, Value x) { return b.make<arith::BitcastOp>(like(x, b.getI32Type()), x); }
Value floatOf(Emitter &b, Value x) { return b.make<arith::BitcastOp>(like(x, b.getF32Type()), x); }
Value countOf(Emitter &b, Value n) { return b.make<arith::SIToFPOp>(like(n, b.getF32Type()), n); }

/// `x / step`, rounded to the nearest even integer by an addition that leaves no finer bits.
Value stepsIn(Emitter &b, Value x, double step) {
  auto large = static_cast<float>(std::ldexp(1.5 * step, kFractionBits));
  return b.sub(bitsOf(b, b.add(x, static_cast<double>(large))), std::bit_cast<int32_t>(large));
}

} // namespace

double largestCode(CodeFormat format) {
  switch (format) {
  case CodeFormat::E4M3:
    return 448;
  case CodeFormat::E5M2:
    return 57344;
  case CodeFormat::Int8:
    return 127;
  case CodeFormat::E2M1:
    return 6;
  case CodeFormat::UInt4:
    return 15;
  }
  llvm_unreachable("all formats are listed");
}

Value decode(Emitter &b, CodeFormat format, Value code) {
  if (format == CodeFormat::UInt4)
    return countOf(b, b.bitAnd(code, 0xF));
  if (format == CodeFormat::Int8)
    return countOf(b, b.sub(b.bitXor(b.bitAnd(code, 0xFF), 0x80), 0x80));
  SmallFloat own = smallFloatOf(format);
  Value magnitude = b.bitAnd(code, (1 << own.signBit()) - 1),
        moved = b.shiftLeft(magnitude, own.dropped());
  Value bits = b.select(b.lt(magnitude, 1 << own.fractionBits),
                        bitsOf(b, b.mul(countOf(b, magnitude), own.step())),
                        b.add(moved, (kBias - own.bias()) << kFractionBits));
  if (format == CodeFormat::E4M3)
    bits = b.select(b.eq(magnitude, kNaNCode), kQuietNaN, bits);
  else if (format == CodeFormat::E5M2)
    bits = b.select(b.lt(magnitude, 0x7C), bits, b.bitOr(moved, kInfinity));
  return floatOf(b, b.bitOr(bits, b.shiftLeft(b.shiftRight(code, own.signBit()), 31)));
}

Value encode(Emitter &b, CodeFormat format, Value number) {
  double most = largestCode(format);
  Value isNumber = b.eq(number, number);
  if (format == CodeFormat::Int8)
    return b.select(isNumber, stepsIn(b, b.clamp(number, -most, most), 1), 0);
  SmallFloat own = smallFloatOf(format);
  Value magnitude = b.min(b.make<math::AbsFOp>(number), most), bits = bitsOf(b, magnitude);
  Value isOdd = b.bitAnd(b.shiftRight(bits, own.dropped()), 1);
  Value rounded =
      b.shiftRight(b.add(b.add(bits, isOdd), (1 << (own.dropped() - 1)) - 1), own.dropped());
  Value code =
      b.select(b.lt(magnitude, std::ldexp(1.0, 1 - own.bias())), stepsIn(b, magnitude, own.step()),
               b.sub(rounded, (kBias - own.bias()) << own.fractionBits));
  Value sign = b.bitAnd(b.shiftRight(bitsOf(b, number), 24), 0x80);
  return b.select(isNumber, b.bitOr(code, sign), kNaNCode);
}

Value decodeExponent(Emitter &b, Value byte) {
  // Bytes 0 and 255 would be 0 and infinity. The maximum makes one 2^-127, and the product the
  // other NaN.
  Value power = floatOf(b, b.max(b.shiftLeft(byte, kFractionBits), 1 << (kFractionBits - 1)));
  return b.fma(power, b.f32(0), power);
}

Value encodeExponent(Emitter &b, Value power) {
  return b.shiftRight(bitsOf(b, power), kFractionBits);
}

Value roundUpToPowerOfTwo(Emitter &b, Value number) {
  auto real = cast<FloatType>(number.getType());
  int64_t fraction = (int64_t{1} << (real.getFPMantissaWidth() - 1)) - 1;
  Value bits = b.make<arith::BitcastOp>(b.getIntegerType(real.getWidth()), number);
  return b.make<arith::BitcastOp>(real, b.bitAnd(b.add(bits, fraction), ~fraction));
}

} // namespace raddle

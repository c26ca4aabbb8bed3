#include "Conversion/RaddleToTile/Attention/Dropout.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

Dropout::Dropout(Host &b, ValueRange originals) {
  if (originals.empty())
    return;
  Value p = b.viewOf(originals[0]);
  seed = b.viewOf(originals[1]);
  b.make<RequireOp>(b.bitAnd(b.le(b.constant(p.getType(), 0), p), b.le(p, 1.0)),
                    "dropout must be from 0 to 1", ValueRange());
  b.requireSize(seed, 0, b.i64(1), "the seed of dropout has {} entries, expected {}");
  Value scaled = b.make<arith::FPToSIOp>(b.getI64Type(), b.mul(b.clamp(p, 0.0, 1.0), 0x1p32));
  threshold = b.named("threshold", b.narrow(b.min(scaled, UINT32_MAX)));
  boost = b.named("boost", b.select(b.lt(p, 1.0), b.div(1.0, b.sub(1.0, p)), 0.0));
}

Value Dropout::readSeed(TileBuilder &b) const { return b.readIndex(seed, b.i32(0)); }

Value Dropout::keeps(TileBuilder &b, Value readSeed, const Variables &pair) const {
  constexpr auto kFirst = int32_t{0x7feb352d}, kSecond = static_cast<int32_t>(0x846ca68bU);
  auto fold = [&](Value x, int64_t bits) { return b.bitXor(x, b.shiftRight(x, bits)); };
  auto mix = [&](Value x) {
    return fold(b.mul(fold(b.mul(fold(x, 16), kFirst), 15), kSecond), 16);
  };
  Value high = b.narrow(b.shiftRight(readSeed, 32)), row = mix(b.narrow(readSeed));
  for (Formula::Variable each : {Formula::kB, Formula::kH, Formula::kQuery})
    row = mix(b.bitXor(row, pair[each]));
  // All but the last five steps follow only the row, or only the key.
  Value key = mix(b.bitXor(high, pair[Formula::kJ])), odd = b.bitOr(mix(b.bitXor(row, high)), 1);
  Value hash = b.mul(fold(b.mul(b.bitXor(row, key), odd), 16), kFirst);
  return b.make<arith::CmpIOp>(arith::CmpIPredicate::uge, hash, threshold);
}

} // namespace raddle

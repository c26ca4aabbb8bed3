#include "Conversion/RaddleToTile/Attention/Joined.h"

#include "mlir/Dialect/Math/IR/Math.h"

#include <numbers>

using namespace mlir;

namespace raddle {

using Elements = TileBuilder::Elements;

Joined Joined::start(TileBuilder &b, int64_t rows, int64_t columns, Type real) {
  return {b.splat(rows, columns, 0, real), b.splat(rows, 1, lowestOf(real), real),
          b.splat(rows, 1, 0, real)};
}

Joined Joined::with(TileBuilder &b, const Joined &next) const {
  Value top =
      b.named("top", b.map({shift, next.shift}, [&](Elements x) { return b.max(x[0], x[1]); }));
  auto weightOf = [&](Value own) {
    return b.map({own, top},
                 [&](Elements x) -> Value { return b.make<math::Exp2Op>(b.sub(x[0], x[1])); });
  };
  Value decay = b.named("decay", weightOf(shift)), weight = b.named("weight", weightOf(next.shift));
  auto add = [&](Value earlier, Value own) {
    return b.map({own, weight, earlier, decay},
                 [&](Elements x) { return b.fma(x[0], x[1], b.mul(x[2], x[3])); });
  };
  return {b.named("joined", add(sums, next.sums)), top, add(total, next.total)};
}

std::pair<Value, Value> Joined::finish(TileBuilder &b) const {
  Value inverse = b.named("inverse", b.map(total, [&](Elements x) {
    return b.select(b.eq(x[0], 0.0), 0.0, b.div(1.0, x[0]));
  }));
  return {b.named("mean", b.times(sums, inverse)),
          b.named("log_sum", b.map({shift, total}, [&](Elements x) {
            return b.mul(b.add(x[0], b.make<math::Log2Op>(x[1]).getResult()), std::numbers::ln2);
          }))};
}

} // namespace raddle

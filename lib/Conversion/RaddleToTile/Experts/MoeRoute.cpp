// The routing op. A work item is one token, and each of its choices is a scan for the best key
// below the last. A key is a positive i64 that orders by merit, then by the lower index.
#include "Conversion/RaddleToTile/Host.h"
#include "Conversion/RaddleToTile/Order.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <limits>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

constexpr int64_t kIndexBits = 17, kIndexMask = (1 << kIndexBits) - 1;

struct RouteArguments {
  Value logits, bias, scale, weights, ids;
};

class TokenRouter : RouteArguments {
public:
  TokenRouter(TileBuilder &builder, MoeRouteOp op, const RouteArguments &arguments, Value token)
      : RouteArguments(arguments), b(builder), op(op), token(token),
        experts(op.getLogits().getType().getDimSize(1)) {}

  void route();

private:
  using OfIndex = function_ref<Value(Value index)>;

  Value keyOf(Value real, Value index);
  Value indexOf(Value key) { return b.narrow(b.sub(kIndexMask, b.bitAnd(key, kIndexMask))); }

  /// Joins 0 and the values at the indices below `count`.
  Value join(Combiner combiner, int64_t count, OfIndex valueAt);
  Value bestBelow(Value last, int64_t count, OfIndex keyAt);

  Value logit(Value expert);
  Value score(Value expert);
  Value merit(Value expert);
  Value meritOfGroup(Value group, int64_t size);
  void measureSoftmax();
  /// An i64 with a bit for each group.
  Value keptGroups(int64_t groups);

  TileBuilder &b;
  MoeRouteOp op;
  Value token, top, total;
  int64_t experts;
};

Value TokenRouter::keyOf(Value real, Value index) {
  return b.bitOr(b.shiftLeft(b.sub(b.wide(orderOf(b, real)), INT32_MIN), kIndexBits),
                 b.wide(b.sub(kIndexMask, index)));
}

Value TokenRouter::join(Combiner combiner, int64_t count, OfIndex valueAt) {
  auto [steps, each] = cutForScan(count);
  return b.scan(b.i32(steps), [&](Value step) -> Values {
    Value joined;
    for (int64_t i = 0; i < each; ++i) {
      Value index = b.add(b.mul(step, each), i);
      Value value = b.select(b.lt(index, count), valueAt(index), 0);
      joined = !joined                     ? value
               : combiner == Combiner::Sum ? b.add(joined, value)
                                           : b.max(joined, value);
    }
    return {b.soFar(combiner, joined)};
  })[0];
}

Value TokenRouter::bestBelow(Value last, int64_t count, OfIndex keyAt) {
  return join(Combiner::Max, count, [&](Value index) {
    Value key = keyAt(index);
    return b.select(b.lt(key, last), key, 0);
  });
}

Value TokenRouter::logit(Value expert) {
  return b.cast(b.make<ReadOp>(logits, Values{token, expert}), b.getF32Type());
}

Value TokenRouter::score(Value expert) {
  if (op.getSigmoid())
    return b.div(1.0, b.add(b.make<math::ExpOp>(b.sub(0.0, logit(expert))), 1.0));
  return b.div(b.make<math::ExpOp>(b.sub(logit(expert), top)).getResult(), total);
}

Value TokenRouter::merit(Value expert) {
  if (bias)
    return b.add(score(expert), b.cast(b.make<ReadOp>(bias, expert), b.getF32Type()));
  return op.getGroups() ? score(expert) : logit(expert);
}

Value TokenRouter::meritOfGroup(Value group, int64_t size) {
  Value first = b.mul(group, size), none = b.i32(INT32_MIN);
  if (size == 1)
    return merit(first);
  Values best = b.stream(b.i32(size), {none, none}, [&](Value i, ValueRange two) -> Values {
    Value order = orderOf(b, merit(b.add(first, i)));
    return {b.max(two[0], order), b.max(two[1], b.min(two[0], order))};
  });
  if (op.getByBest())
    return floatOf(b, best[0]);
  return b.add(floatOf(b, best[0]), floatOf(b, best[1]));
}

void TokenRouter::measureSoftmax() {
  Value best = join(Combiner::Max, experts, [&](Value e) { return keyOf(logit(e), e); });
  // A finite top gives a row of -inf scores of 0.
  top = b.named("top", b.max(floatOf(b, b.narrow(b.add(b.shiftRight(best, kIndexBits), INT32_MIN))),
                             std::numeric_limits<float>::lowest()));
  total = join(Combiner::Sum, experts,
               [&](Value e) -> Value { return b.make<math::ExpOp>(b.sub(logit(e), top)); });
  total = b.named("total", b.select(b.eq(total, 0.0), 1.0, total));
}

Value TokenRouter::keptGroups(int64_t groups) {
  auto keepNext = [&](Value, ValueRange state) -> Values {
    Value key = bestBelow(state[0], groups,
                          [&](Value g) { return keyOf(meritOfGroup(g, experts / groups), g); });
    return {key, b.bitOr(state[1], b.shiftLeft(b.i64(1), b.wide(indexOf(key))))};
  };
  return b.named(
      "kept", b.stream(b.i32(op.getKeep().value_or(1)), {b.i64(INT64_MAX), b.i64(0)}, keepNext)[1]);
}

void TokenRouter::route() {
  if (!op.getSigmoid())
    measureSoftmax();
  int64_t groups = op.getGroups().value_or(1), count = op.getIds().getType().getDimSize(1);
  Value kept = groups > 1 ? keptGroups(groups) : nullptr;
  auto keyAt = [&](Value e) {
    Value key = keyOf(merit(e), e);
    if (!kept)
      return key;
    Value group = b.wide(b.min(b.div(e, experts / groups), groups - 1));
    return b.select(b.eq(b.bitAnd(b.shiftRight(kept, group), 1), 0), 0, key);
  };
  auto columns = static_cast<int64_t>(llvm::alignTo(count, 8));
  Value choices = b.iota(1, columns, b.i32(0));
  auto chooseNext = [&](Value before, ValueRange state) -> Values {
    Value key = bestBelow(state[0], experts, keyAt), id = b.named("id", indexOf(key));
    return {key, b.map({choices, state[1]},
                       [&](Elements x) { return b.select(b.gt(x[0], before), id, x[1]); })};
  };
  // The first choice stands before the loop, which can then reuse its keys.
  Value best = join(Combiner::Max, experts, keyAt);
  Value first = b.make<SplatOp>(b.tileType(1, columns, b.getI32Type()), indexOf(best));
  Value chosen = b.stream(b.i32(count - 1), {best, first}, chooseNext)[1];

  Value scores = b.map({choices, chosen},
                       [&](Elements x) { return b.select(b.lt(x[0], count), score(x[1]), 0.0); });
  if (op.getNormalize())
    scores = b.map({scores, b.reduce(Combiner::Sum, scores, 1)},
                   [&](Elements x) { return b.select(b.eq(x[1], 0.0), 0.0, b.div(x[0], x[1])); });
  if (scale)
    scores = b.map(scores, [&](Elements x) { return b.mul(x[0], scale); });
  b.storeTile(scores, weights, {token, b.i32(0)});
  b.storeTile(chosen, ids, {token, b.i32(0)});
}

} // namespace

void lower(MoeRouteOp op, Host &host) {
  if (op.getIds().getType().getDimSize(1) == 0)
    return;
  RouteArguments all = {host.viewOf(op.getLogits()), host.viewOf(op.getBias()),
                        host.viewOf(op.getScale()), host.viewOf(op.getWeights()),
                        host.viewOf(op.getIds())};
  host.launch("route_kernel", nullptr, host.size(all.logits, 0),
              {{"logits", &all.logits},
               {"bias", &all.bias},
               {"scale", &all.scale},
               {"weights", &all.weights},
               {"ids", &all.ids}},
              [&](TileBuilder &b) {
                b.forWork([&](Value token) { TokenRouter(b, op, all, token).route(); });
              });
}

} // namespace raddle

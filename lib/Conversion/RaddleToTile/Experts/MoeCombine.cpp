// The weighted sum of a token's rows. A work item is a run of one token's channels, folded into a
// tile. So places and weights are scalars, and the rows of several choices are read at once.
#include "Conversion/RaddleToTile/Experts/EarlyWeights.h"
#include "Conversion/RaddleToTile/Host.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

/// The choices of one step. Half as many leave registers for twice the channels.
constexpr int64_t kMostInStep = 8, kColumns = 16;
/// A result of up to `kFewElements` takes as long as one warp does, so its items are narrower.
constexpr int64_t kFewColumns = 8, kFewElements = 1 << 19;

class CombineKernel {
public:
  CombineKernel(Host &host, MoeCombineOp op, bool few)
      : rows(host.viewOf(op.getRows())), places(host.viewOf(op.getPlaces())),
        weights(host.viewOf(op.getWeights())), out(host.viewOf(op)), type(op.getType()),
        top(op.getPlaces().getType().getDimSize(0)),
        inStep(std::clamp<int64_t>(top, 1, kMostInStep)),
        columns(few                        ? kFewColumns
                : 2 * inStep > kMostInStep ? kColumns
                                           : 2 * kColumns),
        across(llvm::divideCeilSigned(type.getDimSize(1), kWarpRows * columns)),
        partlyWeighed(weighingMatmulOf(op) != nullptr) {}

  void launch(Host &host);

private:
  Value addChoices(TileBuilder &b, Value token, Value channels, Value first, Value sums) const;
  void computeItem(TileBuilder &b, Value item) const;

  Value rows, places, weights, out;
  RankedTensorType type;
  int64_t top, inStep, columns, across;
  bool partlyWeighed;
};

Value CombineKernel::addChoices(TileBuilder &b, Value token, Value channels, Value first,
                                Value sums) const {
  Type real = sumType(rows);
  SmallVector<std::pair<Value, Value>> chosen;
  for (int64_t i = 0; i < inStep; ++i) {
    Value choice = b.add(first, i), given = b.make<ReadOp>(places, Values{choice, token});
    Value place = b.named("place", b.select(b.lt(choice, top), given, -1));
    Value weight = weights ? b.make<ReadOp>(weights, Values{token, choice}).getValue() : b.f32(1);
    if (partlyWeighed)
      weight = lateFactor(b, b.cast(weight, real));
    weight = b.select(b.within(place, b.dim(rows, 0)), b.cast(weight, real), 0.0);
    chosen.emplace_back(place, b.named("weight", weight));
  }
  return b.map({channels, sums}, [&](Elements x) {
    Value sum = x[1];
    for (auto [place, weight] : chosen)
      sum = b.fma(b.cast(b.make<ReadOp>(rows, Values{place, x[0]}), real), weight, sum);
    return sum;
  });
}

void CombineKernel::computeItem(TileBuilder &b, Value item) const {
  Value token = b.named("token", b.div(item, across));
  Value lines = b.iota(kWarpRows, 1, b.mul(b.rem(item, across), kWarpRows));
  Value channels = b.map({lines, b.iota(1, columns, b.i32(0))},
                         [&](Elements x) { return b.add(b.mul(x[0], columns), x[1]); });
  auto step = [&](Value number, ValueRange sums) -> Values {
    return {addChoices(b, token, b.named("channels", channels), b.mul(number, inStep), sums[0])};
  };
  Values sums = {b.splat(kWarpRows, columns, 0, sumType(rows))};
  sums = top == inStep ? step(b.i32(0), sums)
                       : b.stream(b.i32(llvm::divideCeilSigned(top, inStep)), sums, step);
  b.map({channels, sums[0]}, [&](Elements x) {
    b.make<WriteOp>(b.cast(x[1], type.getElementType()), out, Values{token, x[0]});
    return x[1];
  });
}

void CombineKernel::launch(Host &host) {
  if (across == 0)
    return;
  host.launch("combine_kernel", host.claiming(), host.mul(host.size(out, 0), across),
              {{"rows", &rows}, {"places", &places}, {"weights", &weights}, {"out", &out}},
              [&](TileBuilder &b) { b.forWork([&](Value item) { computeItem(b, item); }); });
}

} // namespace

void lower(MoeCombineOp op, Host &host) {
  Value weights = host.viewOf(op.getWeights()), places = host.viewOf(op.getPlaces());
  host.requireSize(weights, 0, host.size(places, 1), "weights has {} tokens, but ids has {}");
  host.requireSize(weights, 1, host.size(places, 0), "weights has {} choices, but ids has {}");
  int64_t fewTokens = kFewElements / std::max<int64_t>(op.getType().getDimSize(1), 1);
  host.when(
      host.le(host.size(host.viewOf(op), 0), fewTokens),
      [&] { CombineKernel(host, op, /*few=*/true).launch(host); },
      [&] { CombineKernel(host, op, /*few=*/false).launch(host); });
}

} // namespace raddle

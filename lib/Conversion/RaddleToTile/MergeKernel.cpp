// The merge kernel: the mean of a row's parts, weighted by their sums of exponentials. Channels are
// a tile's rows and parts its columns, so that all of a row's parts are loaded at once.
#include "Conversion/RaddleToTile/Kernels.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <limits>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

/// The parts of one step.
constexpr int64_t kParts = 32;

ArgumentList MergeArguments::list() {
  return {{"part_out", &partOut}, {"part_lse", &partLse}, {"out", &out}, {"lse", &lse}};
}

/// Joins the parts from `first` on to the running `acc`, `top` and `total`.
static Values joinParts(TileBuilder &b, const MergeArguments &in, Values at, Value first,
                        Value channel, ValueRange state) {
  Value acc = b.named("acc", state[0]), top = b.named("top", state[1]),
        total = b.named("total", state[2]);
  auto times = [&](Elements x) { return b.mul(x[0], x[1]); };
  auto expOfDifference = [&](Elements x) -> Value {
    return b.make<math::ExpOp>(b.sub(x[0], x[1]));
  };
  at.push_back(first);
  Value logs = b.loadTile(in.partLse, at, 1, kParts), count = b.dim(in.partLse, 3);
  at.push_back(channel);
  Value means = b.named("means", b.make<LoadOp>(b.tileType(kMergeChannels, kParts, b.getF32Type()),
                                                in.partOut, at,
                                                /*column=*/false, /*transposed=*/true));
  logs = b.named("logs", b.map({logs, b.iota(1, kParts, first)}, [&](Elements x) {
    return b.select(b.lt(x[1], count), x[0], -std::numeric_limits<double>::infinity());
  }));
  Value newTop = b.named("new_top", b.reduce(Combiner::Max, logs, 1, top));
  Value weights = b.named("weights", b.map({logs, newTop}, expOfDifference));
  Value decay = b.named("decay", b.map({top, newTop}, expOfDifference));
  Value weighted = b.named("weighted", b.map({means, weights}, times));
  acc = b.reduce(Combiner::Sum, weighted, 1, b.map({acc, decay}, times));
  return {acc, newTop, b.reduce(Combiner::Sum, weights, 1, b.map({total, decay}, times))};
}

void buildMerge(TileBuilder &b, const MergeArguments &in) {
  auto type = cast<ViewType>(in.out.getType());
  int64_t chunks = llvm::divideCeilSigned(type.getShape().back(), kMergeChannels);
  b.forWork([&](Value item) {
    Value channel = b.named("channel", b.mul(b.rem(item, chunks), kMergeChannels));
    Value flatRow = b.div(item, chunks), length = b.dim(in.out, 2),
          flatHead = b.div(flatRow, length);
    Value heads = b.dim(in.out, 1);
    Values at = {b.named("batch", b.div(flatHead, heads)), b.named("head", b.rem(flatHead, heads)),
                 b.named("row", b.rem(flatRow, length))};
    Values state = {b.splat(kMergeChannels, 1, 0),
                    b.splat(1, 1, std::numeric_limits<float>::lowest()), b.splat(1, 1, 0)};
    state = b.stream(b.ceilDiv(b.dim(in.partLse, 3), kParts), state,
                     [&](Value step, ValueRange carried) {
                       return joinParts(b, in, at, b.mul(step, kParts), channel, carried);
                     });
    if (in.lse) {
      b.when(b.eq(channel, 0), [&] {
        Value logarithm = b.map({state[1], state[2]}, [&](Elements x) {
          return b.add(x[0], b.make<math::LogOp>(x[1]).getResult());
        });
        b.make<StoreOp>(logarithm, in.lse, at);
      });
    }
    Value mean = b.named("mean", b.map({state[0], state[2]}, [&](Elements x) {
      return b.select(b.eq(x[1], 0.0), 0.0, b.div(x[0], x[1]));
    }));
    at.push_back(channel);
    b.make<StoreOp>(b.convert(mean, type.getElementType()), in.out, at, /*column=*/true);
  });
}

} // namespace raddle

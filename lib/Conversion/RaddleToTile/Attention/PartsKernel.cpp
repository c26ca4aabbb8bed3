// The split route's merge: the mean of a row's parts, weighted by their sums of exponentials.
// Channels are a tile's rows and parts its columns, so that all of a row's parts are loaded at
// once.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "Conversion/RaddleToTile/Attention/Softmax.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <limits>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

/// The parts of one step. With many KV heads, a few partitions of each fill the GPU. The
/// number sets the order of additions, so with `invariant` it must be the same on every GPU.
static int64_t partsInStep(const AttentionProblem &problem) {
  constexpr int64_t kFew = 16;
  bool few =
      !problem.invariant && problem.kvHeads > problem.given.split->multiprocessors / (kFew + 1);
  return few ? kFew : 2 * kFew;
}

ArgumentList PartsArguments::list() {
  return {{"part_out", &partOut}, {"part_lse", &partLse},    {"out", &out},
          {"lse", &lse},          {"parts", &parts},         {"sinks", &sinks},
          {"queue", &work.queue}, {"entries", &work.entries}};
}

/// The words of query number `query`, by MergeField.
static Values locate(TileBuilder &b, const PartsArguments &in, int64_t fold, Value query) {
  auto even = [&]() -> Values {
    Value length = b.dim(in.out, kRow);
    return {b.div(query, length), b.rem(query, length), b.mul(b.mul(query, fold), in.parts),
            in.parts, b.i32(0)};
  };
  return readEntry(b, in.work, query, kFirstPart + 1,
                   in.parts ? function_ref<Values()>(even) : nullptr);
}

/// Joins `stepParts` parts from `first` on, of one row's `means` and `logs`, to the running `acc`,
/// `top` and `total`.
static Values joinParts(TileBuilder &b, Value allMeans, Value allLogs, Value kvHead, Value first,
                        int64_t stepParts, Value channel, ValueRange state) {
  Value acc = b.named("acc", state[0]), top = b.named("top", state[1]),
        total = b.named("total", state[2]);
  auto times = [&](Elements x) { return b.mul(x[0], x[1]); };
  auto expOfDifference = [&](Elements x) -> Value {
    return b.make<math::ExpOp>(b.sub(x[0], x[1]));
  };
  Value logs = b.loadTile(allLogs, {kvHead, first}, 1, stepParts), count = b.dim(allLogs, 1);
  Value means =
      b.named("means", b.make<LoadOp>(b.tileType(kMergeChannels, stepParts, sumType(allMeans)),
                                      allMeans, Values{kvHead, first, channel},
                                      /*column=*/false, /*transposed=*/true));
  logs = b.named("logs", b.map({logs, b.iota(1, stepParts, first)}, [&](Elements x) {
    return b.select(b.within(x[1], count), x[0], -std::numeric_limits<double>::infinity());
  }));
  Value newTop = b.named("new_top", b.reduce(Combiner::Max, logs, 1, top));
  Value weights = b.named("weights", b.map({logs, newTop}, expOfDifference));
  Value decay = b.named("decay", b.map({top, newTop}, expOfDifference));
  Value weighted = b.named("weighted", b.map({means, weights}, times));
  acc = b.reduce(Combiner::Sum, weighted, 1, b.map({acc, decay}, times));
  return {acc, newTop, b.reduce(Combiner::Sum, weights, 1, b.map({total, decay}, times))};
}

void buildPartsMerge(TileBuilder &b, const AttentionProblem &problem, const PartsArguments &in) {
  int64_t chunks = llvm::divideCeilSigned(problem.valueDim, kMergeChannels);
  int64_t heads = std::max<int64_t>(problem.queryHeads, 1), fold = problem.headsPerKVHead(),
          stepParts = partsInStep(problem);
  b.forWork(
      [&](Value item) {
        Value channel = b.named("channel", b.mul(b.rem(item, chunks), kMergeChannels));
        Value head = b.named("head", b.rem(b.div(item, chunks), heads));
        Values query = locate(b, in, fold, b.div(item, chunks * heads));
        Value begin = b.add(query[kFirstPartial], b.mul(b.rem(head, fold), query[kParts])),
              end = b.add(begin, query[kParts]);
        Value means = b.slice(in.partOut, 1, begin, end), logs = b.slice(in.partLse, 1, begin, end);
        // An invariant partition keeps its column, and so its place in the order of additions.
        Value before = b.rem(query[kFirstPart], stepParts);
        Type real = sumType(in.out);
        Values state = {b.splat(kMergeChannels, 1, 0, real), b.splat(1, 1, lowestOf(real), real),
                        b.splat(1, 1, 0, real)};
        state = b.stream(b.ceilDiv(b.add(before, query[kParts]), stepParts), state,
                         [&](Value step, ValueRange carried) {
                           return joinParts(b, means, logs, b.div(head, fold),
                                            b.sub(b.mul(step, stepParts), before), stepParts,
                                            channel, carried);
                         });
        Values at = {query[kOutBatch], head, query[kOutRow], channel};
        Value logarithm = b.map({state[1], state[2]}, [&](Elements x) {
          return b.add(x[0], b.make<math::LogOp>(x[1]).getResult());
        });
        Value mean = b.named("mean", b.map({state[0], state[2]}, [&](Elements x) {
          return b.select(b.eq(x[1], 0.0), 0.0, b.div(x[0], x[1]));
        }));
        if (in.sinks)
          addSinks(b, in.sinks, b.iota(1, 1, head), mean, logarithm);
        // It lies outside `lse` for all but the first channels.
        if (in.lse)
          b.storeTile(logarithm, in.lse, at);
        b.storeTile(mean, in.out, at, /*column=*/true);
      },
      in.work.queue);
}

} // namespace raddle

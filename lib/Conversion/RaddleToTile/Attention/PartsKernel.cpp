// The split route's merge: the mean of a row's parts, weighted by their sums of exponentials.
#include "Conversion/RaddleToTile/Attention/AttentionKernels.h"
#include "Conversion/RaddleToTile/Attention/Softmax.h"
#include "mlir/Dialect/Math/IR/Math.h"

#include <limits>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

/// The channels of a work item of each kind.
constexpr int64_t kMergeChannels = 64, kManyHeadsChannels = 32;

int64_t mergeItemsPerQuery(const AttentionProblem &problem, MergeKind kind) {
  if (kind == MergeKind::OneHead)
    return problem.queryHeads * llvm::divideCeilSigned(problem.valueDim, kMergeChannels);
  return problem.kvHeads * llvm::divideCeilSigned(problem.headsPerKVHead(), kWarpRows) *
         llvm::divideCeilSigned(problem.valueDim, kManyHeadsChannels);
}

/// The parts of one step. With many KV heads, a few partitions of each fill the GPU. The
/// number sets the order of additions, so with `invariant` it must be the same on every GPU.
static int64_t partsInStep(const AttentionProblem &problem) {
  constexpr int64_t kFew = 16;
  bool few =
      !problem.invariant && problem.kvHeads > problem.given.split->multiprocessors / (kFew + 1);
  return few ? kFew : 2 * kFew;
}

ArgumentList PartsArguments::list() {
  return {{"part_out", &partOut}, {"part_lse", &partLse},     {"out", &out},
          {"lse", &lse},          {"parts", &parts},          {"sinks", &sinks},
          {"queue", &work.queue}, {"entries", &work.entries}, {"part_rest", &partRest}};
}

/// The words of query number `query`, by MergeField. Each sequence has `length` queries.
static Values locate(TileBuilder &b, const PartsArguments &in, int64_t fold, Value query,
                     Value length) {
  auto even = [&]() -> Values {
    return {b.div(query, length), b.rem(query, length), b.mul(b.mul(query, fold), in.parts),
            in.parts, b.i32(0)};
  };
  return readEntry(b, in.work, query, kFirstPart + 1,
                   in.parts ? function_ref<Values()>(even) : nullptr);
}

/// The weight of a part, or of the running sums, beside the heaviest part. `rests` is empty, or has
/// the `Partials::rest` of both.
static Value weightOf(TileBuilder &b, Value log, Value top, Values rests) {
  rests.insert(rests.begin(), {log, top});
  return b.map(rests, [&](Elements x) -> Value {
    Value below = b.sub(x[0], x[1]);
    return b.make<math::ExpOp>(x.size() == 2 ? below : b.add(below, b.sub(x[2], x[3])));
  });
}

/// `rest` where `log` is the top, and elsewhere less than any rest.
static Value restAtTop(TileBuilder &b, Value log, Value top, Value rest) {
  return b.map({log, top, rest}, [&](Elements x) {
    return b.select(b.eq(x[0], x[1]), x[2], lowestOf(x[2].getType()));
  });
}

/// The running `acc`, `top` and `total`, and perhaps the top's rest.
static Values startMerge(TileBuilder &b, const PartsArguments &in, int64_t rows, int64_t columns,
                         int64_t heads) {
  Type real = sumType(in.out);
  Values state = {b.splat(rows, columns, 0, real), b.splat(heads, 1, lowestOf(real), real),
                  b.splat(heads, 1, 0, real)};
  if (in.partRest)
    state.push_back(state.back());
  return state;
}

/// Joins `stepParts` parts from `first` on, of one row's `means`, `logs` and `rests`, to the state.
static Values joinParts(TileBuilder &b, Value allMeans, Value allLogs, Value allRests, Value kvHead,
                        Value first, int64_t stepParts, Value channel, ValueRange state) {
  Value acc = b.named("acc", state[0]), top = b.named("top", state[1]),
        total = b.named("total", state[2]);
  Value logs = b.loadTile(allLogs, {kvHead, first}, 1, stepParts), count = b.dim(allLogs, 1);
  Value means =
      b.named("means", b.make<LoadOp>(b.tileType(kMergeChannels, stepParts, sumType(allMeans)),
                                      allMeans, Values{kvHead, first, channel},
                                      /*column=*/false, /*transposed=*/true));
  logs = b.named("logs", b.map({logs, b.iota(1, stepParts, first)}, [&](Elements x) {
    return b.select(b.within(x[1], count), x[0], -std::numeric_limits<double>::infinity());
  }));
  Value newTop = b.named("new_top", b.reduce(Combiner::Max, logs, 1, top));
  Values ofParts, ofSums;
  if (allRests) {
    Value rests = b.loadTile(allRests, {kvHead, first}, 1, stepParts);
    Value newRest = b.reduce(Combiner::Max, restAtTop(b, logs, newTop, rests), 1,
                             restAtTop(b, top, newTop, state[3]));
    ofParts = {rests, newRest};
    ofSums = {state[3], newRest};
  }
  Value weights = b.named("weights", weightOf(b, logs, newTop, ofParts));
  Value decay = b.named("decay", weightOf(b, top, newTop, ofSums));
  Value weighted = b.named("weighted", b.times(means, weights));
  acc = b.reduce(Combiner::Sum, weighted, 1, b.times(acc, decay));
  Values next = {acc, newTop, b.reduce(Combiner::Sum, weights, 1, b.times(total, decay))};
  if (allRests)
    next.push_back(ofSums[1]);
  return next;
}

/// The mean and its logarithm, from the running `acc`, `top` and `total`.
static std::pair<Value, Value> finishMerge(TileBuilder &b, ValueRange state) {
  Value logarithm = b.map({state[1], state[2]}, [&](Elements x) {
    return b.add(x[0], b.make<math::LogOp>(x[1]).getResult());
  });
  Value mean = b.named("mean", b.map({state[0], state[2]}, [&](Elements x) {
    return b.select(b.eq(x[1], 0.0), 0.0, b.div(x[0], x[1]));
  }));
  return {mean, logarithm};
}

/// The same for `invariant(all)`, from the parts' sums, shifts and totals.
static std::pair<Value, Value> joinOneHeadInOrder(TileBuilder &b, Value sums, Value shifts,
                                                  Value totals, Value kvHead, Value channel) {
  // The loads of this many parts are in flight together.
  constexpr int64_t kStepParts = 8;
  Type real = sumType(sums);
  Value parts = b.dim(shifts, 1);
  Joined start = Joined::start(b, 1, 1, real);
  start.sums = b.splat(kMergeChannels, 1, 0, real);
  auto step = [&](Value index, ValueRange carried) {
    SmallVector<Joined> loaded;
    for (int64_t i = 0; i < kStepParts; ++i) {
      Value part = b.add(b.mul(index, kStepParts), i), exists = b.lt(part, parts);
      loaded.push_back({b.make<LoadOp>(b.tileType(kMergeChannels, 1, real), sums,
                                       Values{kvHead, part, channel}, /*column=*/true,
                                       /*transposed=*/false),
                        b.map(b.loadTile(shifts, {kvHead, part}, 1, 1),
                              [&](Elements x) {
                                return b.select(exists, x[0],
                                                -std::numeric_limits<double>::infinity());
                              }),
                        b.loadTile(totals, {kvHead, part}, 1, 1)});
    }
    Joined joined = Joined::from(carried);
    for (const Joined &next : loaded)
      joined = joined.with(b, next);
    return joined.tiles();
  };
  return Joined::from(b.stream(b.ceilDiv(parts, kStepParts), start.tiles(), step)).finish(b);
}

/// Channels are a tile's rows and parts its columns, so that all of a row's parts are loaded at
/// once.
static void mergeOneHead(TileBuilder &b, const AttentionProblem &problem,
                         const PartsArguments &in) {
  int64_t chunks = llvm::divideCeilSigned(problem.valueDim, kMergeChannels);
  int64_t heads = std::max<int64_t>(problem.queryHeads, 1), fold = problem.headsPerKVHead(),
          stepParts = partsInStep(problem);
  b.forWork(
      [&](Value item) {
        Value channel = b.named("channel", b.mul(b.rem(item, chunks), kMergeChannels));
        Value head = b.named("head", b.rem(b.div(item, chunks), heads));
        Values query = locate(b, in, fold, b.div(item, chunks * heads), b.dim(in.out, kRow));
        Value begin = b.add(query[kFirstPartial], b.mul(b.rem(head, fold), query[kParts])),
              end = b.add(begin, query[kParts]);
        Value means = b.slice(in.partOut, 1, begin, end), logs = b.slice(in.partLse, 1, begin, end);
        Value rests = in.partRest ? b.slice(in.partRest, 1, begin, end) : nullptr;
        auto inSteps = [&] {
          // An invariant partition keeps its column, and so its place in the order of additions.
          Value before = b.rem(query[kFirstPart], stepParts);
          return finishMerge(b, b.stream(b.ceilDiv(b.add(before, query[kParts]), stepParts),
                                         startMerge(b, in, kMergeChannels, 1, 1),
                                         [&](Value step, ValueRange carried) {
                                           return joinParts(b, means, logs, rests,
                                                            b.div(head, fold),
                                                            b.sub(b.mul(step, stepParts), before),
                                                            stepParts, channel, carried);
                                         }));
        };
        auto [mean, logarithm] = problem.allQueries ? joinOneHeadInOrder(b, means, logs, rests,
                                                                         b.div(head, fold), channel)
                                                    : inSteps();
        Values at = {query[kOutBatch], head, query[kOutRow], channel};
        if (in.sinks)
          addSinks(b, in.sinks, b.iota(1, 1, head), mean, logarithm);
        // It lies outside `lse` for all but the first channels.
        if (in.lse)
          b.storeTile(logarithm, in.lse, at);
        b.storeTile(mean, in.out, at, /*column=*/true);
      },
      in.work.queue);
}

/// What some heads of one query have stored for some of their parts. A part past the last has no
/// keys.
struct LoadedParts {
  Values means, logs, rests;
};

/// Joins them to the state of `startMerge`.
static Values joinManyHeads(TileBuilder &b, const LoadedParts &parts, ValueRange carried) {
  const auto &[means, logs, rests] = parts;
  auto largest = [&](Elements x) { return b.max(x[0], x[1]); };
  Value top = carried[1];
  for (Value log : logs)
    top = b.map({top, log}, largest);
  Value rest = rests.empty() ? nullptr : restAtTop(b, carried[1], top, carried[3]);
  for (auto [log, own] : llvm::zip(logs, rests))
    rest = b.map({rest, restAtTop(b, log, top, own)}, largest);
  Value decay = weightOf(b, carried[1], top, rest ? Values{carried[3], rest} : Values());
  Values next = {b.times(carried[0], decay), top, b.times(carried[2], decay)};
  for (size_t i = 0; i < means.size(); ++i) {
    Value weight = weightOf(b, logs[i], top, rest ? Values{rests[i], rest} : Values());
    next[0] =
        b.map({means[i], weight, next[0]}, [&](Elements x) { return b.fma(x[0], x[1], x[2]); });
    next[2] = b.plus(next[2], weight);
  }
  if (rest)
    next.push_back(rest);
  return next;
}

static Values joinInOrder(TileBuilder &b, const LoadedParts &parts, ValueRange carried) {
  Joined joined = Joined::from(carried);
  for (auto [sums, shift, total] : llvm::zip(parts.means, parts.logs, parts.rests))
    joined = joined.with(b, {sums, shift, total});
  return joined.tiles();
}

static void mergeManyHeads(TileBuilder &b, const AttentionProblem &problem,
                           const PartsArguments &in) {
  // The loads of this many parts are in flight together.
  constexpr int64_t kPartsInStep = 4;
  int64_t fold = problem.headsPerKVHead();
  auto work = [&](Value item) {
    auto next = [&](int64_t count) { return b.takeCoordinate(item, count); };
    Value channel =
        b.named("channel", b.mul(next(llvm::divideCeilSigned(problem.valueDim, kManyHeadsChannels)),
                                 kManyHeadsChannels));
    Value row = b.named("row", b.mul(next(llvm::divideCeilSigned(fold, kWarpRows)), kWarpRows));
    Value kvHead = b.named("kv_head", next(std::max<int64_t>(problem.kvHeads, 1)));
    Values query = locate(b, in, fold, item, b.dim(in.out, 1));
    Value parts = query[kParts], end = b.add(query[kFirstPartial], b.mul(parts, fold));
    Values state = problem.allQueries
                       ? Joined::start(b, kWarpRows, kManyHeadsChannels, sumType(in.out)).tiles()
                       : startMerge(b, in, kWarpRows, kManyHeadsChannels, kWarpRows);
    state = b.stream(b.ceilDiv(parts, kPartsInStep), state, [&](Value step, ValueRange carried) {
      LoadedParts loaded;
      for (int64_t i = 0; i < kPartsInStep; ++i) {
        Value part = b.add(b.mul(step, kPartsInStep), i), exists = b.lt(part, parts);
        Value begin = b.select(exists, b.add(query[kFirstPartial], part), end);
        auto load = [&](Value view, Value first, int64_t columns) {
          return b.loadTile(b.slice(view, 1, begin, end, parts), {kvHead, row, first}, kWarpRows,
                            columns);
        };
        loaded.means.push_back(load(in.partOut, channel, kManyHeadsChannels));
        loaded.logs.push_back(b.map(load(in.partLse, b.i32(0), 1), [&](Elements x) {
          return b.select(exists, x[0], -std::numeric_limits<double>::infinity());
        }));
        if (in.partRest)
          loaded.rests.push_back(load(in.partRest, b.i32(0), 1));
      }
      return (problem.allQueries ? joinInOrder : joinManyHeads)(b, loaded, carried);
    });
    Value firstHead = b.mul(kvHead, fold), head = b.add(firstHead, row);
    auto [mean, logarithm] =
        problem.allQueries ? Joined::from(state).finish(b) : finishMerge(b, state);
    if (in.sinks)
      addSinks(b, in.sinks, b.iota(kWarpRows, 1, head), mean, logarithm);
    // `lse` has no place for any but the first channels.
    for (auto [tile, view] : {std::pair(mean, in.out), std::pair(logarithm, in.lse)})
      if (view)
        b.storeTile(tile,
                    b.rows(view, Values{query[kOutBatch], query[kOutRow]}, firstHead,
                           b.add(firstHead, fold), nullptr),
                    {head, channel});
  };
  b.forWork(work, in.work.queue);
}

void buildPartsMerge(TileBuilder &b, const AttentionProblem &problem, MergeKind kind,
                     const PartsArguments &in) {
  (kind == MergeKind::OneHead ? mergeOneHead : mergeManyHeads)(b, problem, in);
}

} // namespace raddle

// How much scratch one call of attention takes, and how it keeps within a cap. The arithmetic is
// that of Work.h.
#pragma once

#include "raddle/Routing/Work.h"
#include "llvm/Support/MathExtras.h"

namespace raddle {

/// Without a cap, the composed route keeps this many bytes of scores, or those of one tile.
inline constexpr int64_t kComposedBytes = int64_t{1} << 30;

template <typename M> struct Scratch {
  using Value = M::Value;

  /// Starts with the block maps, and with the tiled route's list.
  Scratch(M &m, const AttentionProblem &problem, const Cases &cases, const CallSizes<Value> &call)
      : bytes(m.i64(0)), largest(m.i64(0)) {
    for (bool split : {false, true}) {
      if (!problem.maps(cases, split) || (split ? !cases.split : !cases.tiled))
        continue;
      auto [rows, steps] = countMap(m, problem, cases, split, call);
      take(m, m.mul(rows, m.add(steps, 1)), 4);
      take(m, m.mul(rows, steps), problem.lacksBounds ? 4 : 0);
    }
    if (cases.tiled && problem.ragged) {
      Value entries = countTiledEntries(m, problem, cases, call);
      takeList(m, m.min(entries, 1), entries);
    }
  }

  void take(M &m, Value count, int64_t bytesEach) {
    Value own = m.mul(count, bytesEach);
    largest = m.max(largest, own);
    bytes =
        m.add(bytes, m.mul(m.ceilDiv(own, RADDLE_WORKSPACE_ALIGNMENT), RADDLE_WORKSPACE_ALIGNMENT));
  }

  void takeList(M &m, Value planned, Value entries) {
    take(m, planned, 4 * kQueueWords);
    take(m, m.mul(planned, entries), 4 * kEntryWords);
  }

  Value bytes, largest;
};

/// The bytes of the counter from which a GPU's blocks claim the work of a route.
inline int64_t counterBytes(const AttentionProblem &problem, const Cases &cases, bool split) {
  bool queued = split ? problem.mayPlan() : problem.ragged && !cases.composed;
  return !queued && (split ? cases.split->tiling : *cases.tiled).claim ? RADDLE_WORKSPACE_ALIGNMENT
                                                                       : 0;
}

template <typename M>
Scratch<M> tiledScratch(M &m, const AttentionProblem &problem, const Cases &cases,
                        const CallSizes<typename M::Value> &call) {
  Scratch<M> scratch(m, problem, cases, call);
  scratch.bytes = m.add(scratch.bytes, counterBytes(problem, cases, /*split=*/false));
  return scratch;
}

template <typename M>
Scratch<M> splitScratch(M &m, const AttentionProblem &problem, const Cases &cases,
                        const CallSizes<typename M::Value> &call,
                        const SplitWork<typename M::Value> &work) {
  Scratch<M> scratch(m, problem, cases, call);
  scratch.bytes = m.add(scratch.bytes, counterBytes(problem, cases, /*split=*/true));
  scratch.takeList(m, work.planned, work.entries);
  scratch.takeList(m, work.planned, work.merges);
  auto rows = m.mul(work.partials, problem.kvHeads);
  scratch.take(m, rows, problem.sumBytes());
  scratch.take(m, rows, problem.valueDim * problem.sumBytes());
  return scratch;
}

/// With the most partitions that fit the cap; with one if none do, unless their number is fixed.
template <typename M>
SplitWork<typename M::Value> fitSplitWork(M &m, const AttentionProblem &problem, const Cases &cases,
                                          const CallSizes<typename M::Value> &call) {
  SplitWork<typename M::Value> whole = countSplitWork(m, problem, cases, call);
  if (!problem.maxScratchBytes || problem.invariant || problem.partitions)
    return whole;
  auto most = m.i64(1);
  for (auto step = static_cast<int64_t>(llvm::PowerOf2Ceil(fillingEntries(problem, *cases.split)));
       step != 0; step /= 2) {
    auto more = m.add(most, step);
    auto bytes =
        splitScratch(m, problem, cases, call, countSplitWork(m, problem, cases, call, more)).bytes;
    most = m.select(m.lt(m.i64(*problem.maxScratchBytes), bytes), most, more);
  }
  return countSplitWork(m, problem, cases, call, most);
}

/// A tile is some rows of one head, and a block is the tiles whose scores are in memory together.
template <typename Value> struct ComposedWork {
  Value tiles, blockTiles;
  /// The scores of one tile.
  Value rows, columns;
};

/// With the fewest blocks that fit the cap, all of about one size; with single tiles if none do.
template <typename M>
ComposedWork<typename M::Value> fitComposedWork(M &m, const AttentionProblem &problem,
                                                const Cases &cases,
                                                const CallSizes<typename M::Value> &call) {
  const Tiling &tiling = *cases.tiled;
  ComposedWork<typename M::Value> work;
  work.tiles = m.mul(problem.ragged ? countTiledEntries(m, problem, cases, call)
                                    : m.mul(call.sequences, m.ceilDiv(call.queries, tiling.rows)),
                     problem.queryHeads);
  work.rows = m.min(call.queries, tiling.rows);
  // The first block of keys may start early, with a page.
  work.columns =
      reachOf(m, problem, call, m.add(work.rows, problem.pageSize > 1 ? tiling.keys : 0));
  auto room = m.i64(kComposedBytes);
  if (problem.maxScratchBytes) {
    auto cap =
        m.i64(*problem.maxScratchBytes / RADDLE_WORKSPACE_ALIGNMENT * RADDLE_WORKSPACE_ALIGNMENT);
    room = m.min(room, m.sub(cap, m.min(cap, tiledScratch(m, problem, cases, call).bytes)));
  }
  auto tileBytes = m.max(m.mul(m.mul(work.rows, work.columns), problem.sumBytes()), 1);
  auto blocks = m.ceilDiv(work.tiles, m.min(m.max(m.div(room, tileBytes), 1), RADDLE_MAX_AXIS));
  work.blockTiles = m.ceilDiv(work.tiles, m.max(blocks, 1));
  return work;
}

template <typename M>
Scratch<M> composedScratch(M &m, const AttentionProblem &problem, const Cases &cases,
                           const CallSizes<typename M::Value> &call,
                           const ComposedWork<typename M::Value> &work) {
  Scratch<M> scratch = tiledScratch(m, problem, cases, call);
  scratch.take(m, m.mul(m.mul(work.blockTiles, work.rows), work.columns), problem.sumBytes());
  return scratch;
}

} // namespace raddle

// How much work one call of attention has. The router reckons it with numbers, and the
// host function with IR, so each formula takes its arithmetic as `m`: Numbers, or an Emitter.
#pragma once

#include "raddle-c/module_format.h"
#include "raddle/Routing/Router.h"

#include <algorithm>

namespace raddle {

/// Arithmetic on sizes, none of them negative. Sums and products stop at 2^62.
struct Numbers {
  using Value = int64_t;
  static constexpr int64_t kMost = int64_t{1} << 62;

  static Value i64(Value a) { return a; }
  static Value add(Value a, Value b) { return a > kMost - b ? kMost : a + b; }
  static Value sub(Value a, Value b) { return a - b; }
  static Value mul(Value a, Value b) { return b != 0 && a > kMost / b ? kMost : a * b; }
  static Value div(Value a, Value b) { return a / b; }
  static Value ceilDiv(Value a, Value b) { return (a + b - 1) / b; }
  static Value shiftRight(Value a, Value b) { return a >> b; }
  static Value min(Value a, Value b) { return std::min(a, b); }
  static Value max(Value a, Value b) { return std::max(a, b); }
  static Value lt(Value a, Value b) { return a < b ? 1 : 0; }
  static Value select(Value condition, Value a, Value b) { return condition != 0 ? a : b; }
};

/// With fewer steps of keys, launching the merge costs more than partitions save.
inline constexpr int64_t kLeastStepsToSplit = 5;
/// Starting a work item takes as long as this many keys, and starting the merge as this many rows.
inline constexpr int64_t kItemKeys = 128, kMergeRows = 512;
/// Planning on the device takes a few microseconds. That pays if a sequence can have more keys than
/// this, and is about 1% of a batch whose keys and values can take this many bytes.
inline constexpr int64_t kMostUnplannedKeys = 8192, kLeastPlannedBytes = int64_t{1} << 30;
/// A block reads codes or a latent cache no faster than its share of the memory's speed, so others
/// cannot make up for one that idles. Planning then pays from this many bytes.
inline constexpr int64_t kLeastPlannedSlowBytes = int64_t{1} << 27;

/// With no more keys than this, a bias gets no block map: its two launches would cost more than it
/// can save. A bias that differs by head is seldom a mask, so it needs more keys to get one.
inline constexpr int64_t kMostUnmappedKeys = 256, kMostUnmappedHeadKeys = 1024;

/// The partitions of `invariant`: 16 of this many positions, then 8 of each power of two above.
inline constexpr int64_t kInvariantWidth = 1024, kInvariantsPerWidth = 8;
/// Under `invariant(all)`, the partial results of a call take at most this much scratch.
inline constexpr int64_t kMostInvariantBytes = int64_t{32} << 20;

/// The positions in each of the first invariant partitions.
inline int64_t invariantWidthOf(const AttentionProblem &problem) {
  return problem.allQueries ? kInvariantWidth / 2 : kInvariantWidth;
}

/// The partial rows of one KV head that `invariant(all)` has room for.
inline int64_t mostInvariantPartials(const AttentionProblem &problem) {
  return std::min(kMostInvariantBytes, problem.maxScratchBytes.value_or(INT64_MAX) / 2) /
         std::max<int64_t>(problem.kvHeads, 1) / (problem.valueDim + 2) / problem.sumBytes();
}

/// The `i32`s in a queue, and in an entry of a list of work.
inline constexpr int64_t kQueueWords = 3, kEntryWords = 8;

/// The invariant partition that holds a position, which is an i64 below 2^30.
template <typename M>
M::Value invariantPartOf(M &m, typename M::Value position, int64_t width = kInvariantWidth) {
  auto unit = m.div(position, width), doublings = m.i64(0);
  for (int64_t bit = 16; bit != 0; bit /= 2) {
    auto more = m.add(doublings, bit);
    doublings = m.select(m.lt(m.shiftRight(unit, more), kInvariantsPerWidth), doublings, more);
  }
  return m.add(m.mul(doublings, kInvariantsPerWidth), m.shiftRight(unit, doublings));
}

/// A call's sizes, as i64. With ragged queries, `queries` counts those of all sequences.
template <typename Value> struct CallSizes {
  Value sequences, queries, capacity;
};

/// The queries of all sequences. A call with more than 2^30 is refused for its number of items.
template <typename M>
M::Value countTokens(M &m, bool ragged, const CallSizes<typename M::Value> &call) {
  return ragged ? call.queries : m.min(m.mul(call.sequences, call.queries), RADDLE_MAX_ITEMS + 1);
}

/// Upper bounds where the device plans, and otherwise exact.
template <typename Value> struct SplitWork {
  /// 1 if the device plans, else 0.
  Value planned;
  Value parts;
  /// Each is a block of rows and one part of its keys, for every KV head.
  Value entries;
  /// The partial rows of one KV head, and the queries that they are merged for.
  Value partials, merges;
};

/// Rows before the first ragged sequence and after the last count as two more sequences.
template <typename M>
M::Value listedSequences(M &m, const AttentionProblem &problem, typename M::Value sequences) {
  return m.add(sequences, problem.ragged ? 2 : 0);
}

/// The most keys from the first to the last that `queries` adjacent rows see.
template <typename M>
M::Value reachOf(M &m, const AttentionProblem &problem, const CallSizes<typename M::Value> &call,
                 typename M::Value queries) {
  std::optional<int64_t> window = problem.window();
  return window ? m.min(call.capacity, m.add(queries, *window)) : call.capacity;
}

/// How long a call that is not ragged should take, in the units of `#raddle.split`. Each route
/// takes whole waves of work items, and no less time than memory does.
template <typename M> class Estimate {
public:
  using Value = M::Value;

  Estimate(M &m, const AttentionProblem &problem, const Split &split, const CallSizes<Value> &call)
      : m(m), problem(problem), split(split), sequences(call.sequences),
        queries(m.min(call.queries, kMany)),
        keys(m.min(reachOf(m, problem, call, queries), 64 * kMany)) {}

  Value tiled(const Tiling &tiling) const {
    Value items = m.mul(heads(problem.queryHeads), m.ceilDiv(queries, tiling.rows));
    return timeOf(tiling.resident > 1 ? m.ceilDiv(items, tiling.resident) : items, keys, 100);
  }

  Value unpartitioned() const { return timeOf(splitItems(), keys, split.times.cost); }

  /// With as many partitions as fill the target.
  Value partitioned() const {
    Value parts = m.max(m.div(m.i64(split.fill), m.max(splitItems(), 1)), 1);
    Value rows = m.add(m.mul(heads(problem.queryHeads), queries), kMergeRows);
    return m.add(timeOf(m.mul(splitItems(), parts), m.div(keys, parts), split.times.cost),
                 m.mul(rows, split.times.merge));
  }

private:
  /// With more than this of anything the waves are many, and nothing overflows.
  static constexpr int64_t kMany = 1 << 14;

  Value heads(int64_t each) const { return m.min(m.mul(sequences, each), kMany); }

  Value splitItems() const {
    Value rows = m.mul(queries, std::min(problem.headsPerKVHead(), kMany));
    return m.mul(heads(problem.kvHeads), m.ceilDiv(rows, split.tiling.rows));
  }

  Value timeOf(Value items, Value steps, int64_t each) const {
    Value time = m.mul(m.mul(m.ceilDiv(items, split.fill), m.add(steps, kItemKeys)), each);
    // A block runs faster when it has its multiprocessor to itself.
    if (split.fill > split.multiprocessors)
      time = m.select(m.lt(m.i64(split.multiprocessors), items), time, m.div(m.mul(time, 7), 10));
    return m.max(time,
                 m.div(m.mul(m.mul(heads(problem.kvHeads), keys), split.times.read), split.fill));
  }

  M &m;
  const AttentionProblem &problem;
  const Split &split;
  Value sequences, queries, keys;
};

/// Sequences of up to this many queries take the split route.
template <typename M>
M::Value fewQueries(M &m, const AttentionProblem &problem, const Cases &cases,
                    const CallSizes<typename M::Value> &call) {
  if (!cases.tiled || !cases.split)
    return cases.split ? call.queries : m.i64(0);
  auto few = m.min(call.queries, cases.split->queries);
  if (problem.weighsRoutes(*cases.split)) {
    Estimate<M> time(m, problem, *cases.split, call);
    auto faster =
        m.select(m.lt(time.tiled(*cases.tiled), m.min(time.unpartitioned(), time.partitioned())),
                 few, call.queries);
    // A mask makes a prompt's items uneven. The tiled route balances them, and best if it claims
    // them.
    auto least = cases.tiled->claim ? m.mul(call.queries, 2) : m.add(call.queries, 1);
    return m.select(m.lt(call.capacity, least), few, faster);
  }
  if (!problem.raggedKeys || problem.invariant)
    return few;
  // Whole prompts, which have no more keys than queries, are not worth two launches for the short
  // ones.
  auto needed = m.max(call.capacity, m.mul(m.max(call.sequences, 1), cases.tiled->rows));
  return m.select(m.lt(call.queries, needed), few, m.i64(0));
}

/// The work items of a call on the tiled route, in tiles of `rows` rows; at most, if it is ragged.
template <typename M>
M::Value countTiledItems(M &m, const AttentionProblem &problem, int64_t rows,
                         const CallSizes<typename M::Value> &call) {
  auto blocks = problem.ragged ? m.add(m.div(call.queries, rows), call.sequences)
                               : m.mul(call.sequences, m.ceilDiv(call.queries, rows));
  return m.mul(m.min(blocks, RADDLE_MAX_ITEMS), problem.queryHeads);
}

/// 1 if a call on the tiled route takes the plan for short sequences, else 0.
template <typename M>
M::Value takesShortPlan(M &m, const AttentionProblem &problem, const Cases &cases,
                        const CallSizes<typename M::Value> &call) {
  auto zero = m.i64(0);
  if (!cases.shortSequences)
    return zero;
  const ShortSequences &brief = *cases.shortSequences;
  auto items = countTiledItems(m, problem, brief.tiling.rows, call);
  auto fewKeys = m.select(m.lt(m.i64(brief.items / 2), items), m.i64(brief.fewKeys),
                          m.i64(brief.fewestKeys()));
  auto most = m.select(m.lt(items, brief.items), fewKeys, m.i64(brief.keys));
  return m.select(m.lt(most, m.max(call.capacity, 1)), zero, m.i64(1));
}

/// 1 if a call on the tiled route should end sooner with its tall tiles, else 0.
template <typename M>
M::Value takesTallPlan(M &m, const AttentionProblem &problem, const Cases &cases,
                       const CallSizes<typename M::Value> &call) {
  if (!cases.tall)
    return m.i64(0);
  int64_t fill = cases.tall->fill;
  auto timeOf = [&](int64_t rows, int64_t cost) {
    auto items = countTiledItems(m, problem, rows, call);
    // Whole prompts lose less by the rows that tall tiles pad than they gain by shorter steps.
    if (problem.ragged && problem.raggedKeys)
      items = m.select(m.lt(call.queries, call.capacity), items,
                       m.div(m.mul(call.queries, problem.queryHeads), rows));
    items = m.min(items, RADDLE_MAX_ITEMS);
    // Uneven items make no waves, but the longest takes about twice the mean.
    auto places = problem.uneven() || problem.ragged ? m.max(m.add(items, fill / 2), 2 * fill)
                                                     : m.mul(m.ceilDiv(items, fill), fill);
    return m.mul(places, rows * cost);
  };
  return m.select(
      m.lt(timeOf(cases.tall->tiling.rows, cases.tall->cost), timeOf(cases.tiled->rows, 100)),
      m.i64(1), m.i64(0));
}

/// Where the device chooses between the tiled route's plans, each takes its items from a queue.
/// This is 0 for a call of one wave that cannot take tall tiles, which needs neither, and else 1.
template <typename M>
M::Value takesQueues(M &m, const AttentionProblem &problem, const Cases &cases,
                     const CallSizes<typename M::Value> &call) {
  auto items = countTiledItems(m, problem, cases.tiled->rows, call);
  return m.select(m.lt(m.i64(cases.tall->fill), items), m.i64(1),
                  takesTallPlan(m, problem, cases, call));
}

/// The most blocks of ragged rows that take the tiled route.
template <typename M>
M::Value countTiledEntries(M &m, const AttentionProblem &problem, const Cases &cases,
                           const CallSizes<typename M::Value> &call) {
  auto longOnes = m.div(call.queries, m.add(fewQueries(m, problem, cases, call), 1));
  auto entries = m.add(m.div(call.queries, cases.tiled->rows),
                       m.min(longOnes, listedSequences(m, problem, call.sequences)));
  return m.select(m.lt(longOnes, 1), m.i64(0), entries);
}

/// A block map has a row for each block of queries, and for each head if its predicate needs that.
template <typename Value> struct MapSize {
  Value rows, steps;
};

inline int64_t mapHeads(const AttentionProblem &problem, bool split) {
  return std::max<int64_t>(!problem.mapsByHead() ? 1
                           : split               ? problem.kvHeads
                                                 : problem.queryHeads,
                           1);
}

/// It has no rows if no sequence of the call can take the route.
template <typename M>
MapSize<typename M::Value> countMap(M &m, const AttentionProblem &problem, const Cases &cases,
                                    bool split, const CallSizes<typename M::Value> &call) {
  const Tiling &tiling = split ? cases.split->tiling : *cases.tiled;
  auto rows = m.mul(call.queries, split ? problem.headsPerKVHead() : 1), zero = m.i64(0);
  auto blocks = problem.ragged ? m.add(m.div(rows, tiling.rows), call.sequences)
                               : m.mul(m.ceilDiv(rows, tiling.rows), call.sequences);
  auto few = fewQueries(m, problem, cases, call);
  auto hasLong = m.lt(few, call.queries);
  if (split)
    blocks =
        problem.ragged ? m.select(m.lt(few, 1), zero, blocks) : m.select(hasLong, zero, blocks);
  else
    blocks = m.mul(m.select(hasLong, blocks, zero),
                   m.sub(m.i64(1), takesShortPlan(m, problem, cases, call)));
  if (problem.mapsBias())
    blocks = m.select(
        m.lt(m.i64(problem.biasByHead ? kMostUnmappedHeadKeys : kMostUnmappedKeys), call.capacity),
        blocks, zero);
  // The first block may start early, with a page. A further word may say if the row hides anything.
  int64_t more = !split && problem.choosesOnDevice(cases) ? 2 : 1;
  return {m.mul(blocks, mapHeads(problem, split)),
          m.add(m.ceilDiv(reachOf(m, problem, call, m.i64(tiling.rows)), tiling.keys), more)};
}

/// How many entries fill the target.
inline int64_t fillingEntries(const AttentionProblem &problem, const Split &split) {
  int64_t each = std::max<int64_t>(problem.kvHeads, 1) * valueChunks(problem, split.tiling.width);
  return std::max<int64_t>(split.fill / each, 1);
}

template <typename M>
SplitWork<typename M::Value>
countSplitWork(M &m, const AttentionProblem &problem, const Cases &cases,
               const CallSizes<typename M::Value> &call,
               std::optional<typename M::Value> mostParts = std::nullopt) {
  const Split &split = *cases.split;
  int64_t fold = problem.headsPerKVHead(), tile = split.tiling.rows,
          filling = fillingEntries(problem, split);
  auto sequences = listedSequences(m, problem, call.sequences);
  auto longest = problem.ragged ? fewQueries(m, problem, cases, call) : call.queries;
  auto tokens = m.mul(sequences, longest),
       blocks = m.mul(sequences, m.ceilDiv(m.mul(longest, fold), tile));
  if (problem.ragged) {
    tokens = m.min(tokens, call.queries);
    blocks = m.min(blocks, m.add(m.min(sequences, tokens), m.div(m.mul(tokens, fold), tile)));
  }
  auto reach = reachOf(m, problem, call, longest);
  auto steps = m.ceilDiv(reach, split.tiling.keys), zero = m.i64(0), one = m.i64(1);

  SplitWork<typename M::Value> work = {problem.alwaysPlans() ? one : zero, one, zero, zero, zero};
  if (problem.mayPlan() && !problem.ragged) {
    // One sequence is balanced as it is, but may leave most of its invariant partitions empty.
    auto helps = problem.invariant ? one : m.min(m.div(sequences, 2), 1);
    auto bytes =
        m.mul(m.min(m.mul(sequences, reach), kLeastPlannedBytes),
              std::min(kLeastPlannedBytes, Numbers::mul(problem.kvHeads, problem.keyBytes())));
    auto longOnes = m.lt(m.i64(kMostUnplannedKeys), problem.invariant ? call.capacity : reach);
    bool slow = !problem.invariant && (split.tiling.halves || problem.hasViews());
    auto small = m.lt(bytes, slow ? kLeastPlannedSlowBytes : kLeastPlannedBytes);
    work.planned =
        problem.keepsWork ? helps : m.select(longOnes, helps, m.select(small, zero, helps));
  }
  if (mostParts && !problem.ragged)
    work.planned = m.select(m.lt(*mostParts, 2), zero, work.planned);
  auto isPlanned = m.lt(zero, work.planned);
  if (problem.partitions) {
    work.parts = m.i64(*problem.partitions);
  } else if (problem.invariant) {
    int64_t width = invariantWidthOf(problem);
    auto all = m.add(invariantPartOf(m, m.sub(m.max(call.capacity, 1), 1), width), 1);
    auto unplanned = all;
    // An item can then take all of its partitions in turn, as it does in a batch of many waves.
    if (problem.allQueries) {
      auto fits = m.lt(m.mul(m.mul(tokens, fold), all), mostInvariantPartials(problem) + 1);
      unplanned = m.select(fits, m.select(m.lt(blocks, 4 * filling), all, one), one);
    }
    work.parts = m.select(isPlanned, m.min(all, m.add(m.div(reach, width), 2)), unplanned);
  } else {
    auto wanted = m.max(m.div(m.i64(filling), m.select(isPlanned, one, m.max(blocks, 1))), 1);
    if (problem.weighsRoutes(split)) {
      Estimate<M> time(m, problem, split, call);
      wanted = m.select(m.lt(time.partitioned(), time.unpartitioned()), wanted,
                        m.select(isPlanned, wanted, one));
    }
    work.parts = m.select(m.lt(steps, kLeastStepsToSplit), one, m.min(wanted, steps));
  }
  if (mostParts)
    work.parts = m.min(work.parts, *mostParts);
  work.entries = m.mul(blocks, work.parts);
  work.merges = m.select(m.lt(work.parts, 2), zero, tokens);
  work.partials = m.mul(m.mul(work.merges, fold), work.parts);
  auto lower = [&](auto &bound, auto to) { bound = m.select(isPlanned, m.min(bound, to), bound); };
  if (problem.balances()) {
    // Cuts add at most `filling` entries, each to a block that already had one.
    lower(work.entries, m.add(blocks, filling));
    lower(work.partials, m.mul(m.min(m.mul(longest, fold), tile), 2 * filling));
    lower(work.merges, m.div(work.partials, 2 * fold));
  } else if (problem.allQueries) {
    // A partition of a sequence has at least `fold` rows, and fills all of its blocks but one.
    int64_t most = mostInvariantPartials(problem);
    lower(work.entries, m.add(blocks, most / tile + most / fold + 2));
    lower(work.partials, m.i64(most));
    lower(work.merges, m.div(work.partials, 2 * fold));
  }
  return work;
}

} // namespace raddle

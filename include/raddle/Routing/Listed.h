// The work and the scratch of attention over listed keys. The arithmetic is that of Work.h.
#pragma once

#include "raddle/Routing/Scratch.h"

namespace raddle {

/// The words that stand for each sorted list: its length, and the rows of its query's sequence.
enum ListField : uint8_t { kListLength, kListBatch, kListFirstRow, kListRows, kListFields };

/// How the listed route cuts a problem that has a `list`.
struct Listing {
  Listing(const AttentionProblem &problem, const Cases &cases)
      : tiling(cases.split ? cases.split->tiling : *cases.tiled), list(*problem.list),
        groups(std::max<int64_t>({list.heads, problem.kvHeads, 1})),
        fold(std::max<int64_t>(problem.queryHeads / groups, 1)),
        rowBlocks(Numbers::ceilDiv(problem.queryHeads / groups, tiling.rows)),
        unit(list.block % tiling.keys == 0 ? tiling.keys : 1),
        keepsPlaces(gathers() && problem.pageSize),
        keepsNumbers(!keepsPlaces || problem.predicate || problem.changesScores) {}

  /// Whether a step takes single keys. Otherwise it takes adjacent ones.
  bool gathers() const { return unit == 1; }

  Tiling tiling;
  KeyList list;
  /// The query heads come in `groups` of `fold`, which share a list and a KV head.
  int64_t groups, fold, rowBlocks;
  /// The keys that an entry of a sorted list stands for.
  int64_t unit;
  /// Whether such an entry has its key's place in the pool, and whether it has its own number.
  bool keepsPlaces, keepsNumbers;
};

template <typename Value> struct ListedWork {
  Value lists, length;
  Value parts;
  /// The attention kernel's, and the partial rows of one KV head.
  Value items, partials;
};

template <typename M>
Scratch<M> listedScratch(M &m, const AttentionProblem &problem, const Listing &listing,
                         const CallSizes<typename M::Value> &call,
                         const ListedWork<typename M::Value> &work) {
  Scratch<M> scratch(m);
  scratch.takeTables(m, problem, call);
  scratch.take(m, m.i64(listing.tiling.claim ? 1 : 0), 4);
  scratch.take(m, work.lists, int64_t{4} * kListFields);
  for (bool kept : {listing.keepsPlaces, listing.keepsNumbers})
    scratch.take(m, m.mul(work.lists, work.length), kept ? 4 : 0);
  scratch.takePartials(m, problem, work.partials);
  return scratch;
}

/// For lists of `entries`, with as many partitions as fill the target and fit the cap.
template <typename M>
ListedWork<typename M::Value>
countListedWork(M &m, const AttentionProblem &problem, const Cases &cases,
                const CallSizes<typename M::Value> &call, typename M::Value entries) {
  Listing listing(problem, cases);
  auto tokens = countTokens(m, problem.ragged, call), zero = m.i64(0), one = m.i64(1);
  auto whole = m.mul(tokens, listing.groups * listing.rowBlocks *
                                 valueChunks(problem, listing.tiling.width));
  ListedWork<typename M::Value> work = {m.mul(tokens, listing.list.heads),
                                        m.min(m.mul(entries, listing.list.block / listing.unit),
                                              m.ceilDiv(call.capacity, listing.unit)),
                                        m.i64(problem.partitions.value_or(1)), zero, zero};
  if (cases.split && !problem.partitions && !problem.invariant) {
    auto steps = m.ceilDiv(m.mul(work.length, listing.unit), listing.tiling.keys);
    auto wanted = m.min(m.div(m.i64(cases.split->fill), m.max(whole, 1)), steps);
    if (problem.maxScratchBytes) {
      // The arrays of partial results are each rounded up.
      int64_t logs = problem.changesScores ? 2 : 1;
      auto cap = m.i64(*problem.maxScratchBytes),
           taken = m.add(listedScratch(m, problem, listing, call, work).bytes,
                         (1 + logs) * RADDLE_WORKSPACE_ALIGNMENT);
      auto each =
          m.mul(tokens, problem.queryHeads * (problem.valueDim + logs) * problem.sumBytes());
      wanted = m.min(wanted, m.div(m.sub(cap, m.min(cap, taken)), m.max(each, 1)));
    }
    work.parts = m.select(m.lt(steps, kLeastStepsToSplit), one, m.max(wanted, 1));
  }
  work.items = m.mul(whole, work.parts);
  work.partials = m.select(m.lt(work.parts, 2), zero,
                           m.mul(m.mul(tokens, problem.headsPerKVHead()), work.parts));
  return work;
}

} // namespace raddle

// The kernels of an attention op. Each is given its arguments by name, and written on tiles.
// Arguments that an op does not need are null.
#pragma once

#include "Conversion/RaddleToTile/Attention/BlockMap.h"
#include "raddle/Routing/Router.h"

namespace raddle {

/// Work that the planning kernel lists: a queue, and `[entries,kEntryWords]`. Both are empty in a
/// call that it does not plan.
struct WorkList {
  mlir::Value queue, entries;
};

/// The first `count` words of an entry. In a call that is not planned, `otherwise` gives them.
Values readEntry(TileBuilder &b, const WorkList &list, mlir::Value entry, int64_t count,
                 llvm::function_ref<Values()> otherwise);

/// The words of an entry for the attention kernel, which is a work item for each head.
enum EntryField : uint8_t {
  /// Negative for rows outside every sequence.
  kSequence,
  kFirstRow,
  kQueries,
  /// This entry's place in a run of `kCount` blocks (tiled), or of `kCount` parts of each block.
  kIndex,
  kCount,
  /// The blocks after the run, counted back from the last row (tiled), or the number of its first
  /// invariant partition.
  kSkipped,
  /// `group` (tiled), or the first of the sequence's partial rows.
  kBase
};

/// The words of an entry for the merge, which is one query.
enum MergeField : uint8_t { kOutBatch, kOutRow, kFirstPartial, kParts, kFirstPart };

struct AttentionArguments : SequenceArguments {
  ArgumentList list();

  /// `lse` is `[B,Hq,Lq,1]`.
  mlir::Value q, k, v, out, lse, table;
  /// A key's weight is `exp2(prescale * q.k * rate - shift)`. The rate is positive, so that it
  /// commutes with a row's maximum and keeps -inf; a scale that is not goes in `prescale`, which
  /// only edge blocks apply. `exactRate` is the rate rounded up to a power of two. Rows with a
  /// large shift use it, so that their largest exponent is exactly 0; a float has by then lost the
  /// differences between scores that the rate would weigh.
  mlir::Value prescale, rate, exactRate;
  /// With a softcap, a score function or a bias, `q.k` is first multiplied by `factor`. With a
  /// softcap, its tanh is then multiplied by `softcap`, unless `rate` can do that.
  mlir::Value factor, softcap, sinks;
  Values maskTables, scoreTables;
  /// The route's block map.
  BlockMap map;
  /// A work item is one of `blocks` blocks of rows of a head. Under a mask, `group` heads at a time
  /// have their items sorted.
  mlir::Value blocks, group;
  /// On the split route, the rows are those of all the query heads that share a KV head, and an
  /// item has one of `parts` runs of keys. One part writes to `out` and `lse`. Several write
  /// partial rows, a row's parts next to each other, to `partOut` `[Hkv,partials,Dv]` and `partLse`
  /// `[Hkv,partials,1]`.
  mlir::Value parts, partOut, partLse;
  /// It takes the place of `blocks`, `group` and `parts`.
  WorkList work;
  /// On the composed route: `[tiles,rows,keys]`, the products of q and k for the tiles from
  /// `firstTile` on. A kernel without `out` writes them, and one with it reads them.
  mlir::Value products, firstTile;
};

void buildAttention(TileBuilder &b, AttentionOp op, PlanAttr plan,
                    const AttentionArguments &arguments);

/// Turns a row's mean and logarithm into those with the sink of its head. `heads` is a tile.
void addSinks(TileBuilder &b, mlir::Value sinks, mlir::Value heads, mlir::Value &mean,
              mlir::Value &logarithm);

/// The heads, of `heads`, whose `keys` keys each fit the L2 together.
mlir::Value headGroup(TileBuilder &b, const AttentionProblem &problem, mlir::Value keys,
                      mlir::Value heads);

struct PlanArguments : SequenceArguments {
  ArgumentList list();

  mlir::Value qOffsets, sequences, queries;
  /// With both routes, a sequence of up to this many queries takes the split one.
  mlir::Value fewQueries;
  /// The most that a sequence may have.
  mlir::Value parts;
  WorkList tiled, split, merges;
};

/// The kernel, of one work item, that lists the work of the others.
void buildPlan(TileBuilder &b, AttentionOp op, const PlanArguments &arguments);

struct PartsArguments {
  ArgumentList list();

  /// `partLse` is `[Hkv,partials]` here.
  mlir::Value partOut, partLse, out, lse, parts, sinks;
  WorkList work;
};

/// A work item of the merge has this many channels of one row.
inline constexpr int64_t kMergeChannels = 64;

inline int64_t mergeItemsPerQuery(const AttentionProblem &problem) {
  return problem.queryHeads * llvm::divideCeilSigned(problem.valueDim, kMergeChannels);
}

/// The kernel that merges the split route's parts.
void buildPartsMerge(TileBuilder &b, const AttentionProblem &problem,
                     const PartsArguments &arguments);

} // namespace raddle

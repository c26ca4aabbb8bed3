// What the attention kernel is given, and what its five parts share.
#pragma once

#include "Conversion/RaddleToTile/Attention/BlockMap.h"
#include "Conversion/RaddleToTile/Attention/Dropout.h"
#include "Conversion/RaddleToTile/Attention/WorkList.h"
#include "Conversion/RaddleToTile/Lists/Sorting.h"
#include "Conversion/RaddleToTile/Quantized/Stored.h"
#include "raddle/Routing/Router.h"

namespace raddle {

/// The launches that run the attention kernel.
enum class KernelKind : uint8_t {
  /// A work item is a block of one head's queries, and all the keys that they see.
  Tiled,
  /// A work item is a block of the queries of all heads that share a KV head, and one partition of
  /// the keys.
  Split,
  /// The composed route's first launch, which has the items of `Tiled` and only stores `q.k`.
  Products,
  /// The composed route's second launch, which reads those products.
  Composed,
  /// A work item is the heads of one query that share a list and a KV head, and one partition of
  /// that list.
  Listed
};

/// Whether a tile's rows belong to several heads, so that they are no matrix of an array.
inline bool foldsHeads(KernelKind kind) {
  return kind == KernelKind::Split || kind == KernelKind::Listed;
}

/// A key's weight is `exp2(prescale * score * rate - shift)`.
struct Scaling {
  /// Sets the first three members, for scores that are still to be multiplied by `scale`.
  void split(TileBuilder &b, mlir::Value scale);
  /// For products `q.k` that are still to be multiplied by `more`, too.
  void multiply(TileBuilder &b, mlir::Value more);

  /// The rate is positive, so that it commutes with a row's maximum and keeps -inf. A scale that is
  /// not positive goes in `prescale`, which only edge blocks apply.
  mlir::Value prescale, rate;
  /// The rate, rounded up to a power of two. Rows with a large shift use it, so that their largest
  /// exponent is exactly 0. A float has by then lost the differences that the rate would weigh.
  mlir::Value exactRate;
  /// With a softcap, a score function or a bias, `q.k` is first multiplied by `factor`. With a
  /// softcap, its tanh is then multiplied by `softcap`, unless `rate` can do that.
  mlir::Value factor, softcap;
};

/// How the host deals out work, where the device does not list it.
struct EvenWork {
  /// The blocks of rows of one head.
  mlir::Value blocks;
  /// On the tiled route with uneven work: how many heads have their items sorted together.
  mlir::Value group;
  /// On the split and listed routes: the partitions of each sequence's keys, or of each list.
  mlir::Value partitions;
};

/// Where the split route puts the results of a sequence that has several partitions. They are
/// `[Hkv,partials,Dv]` and `[Hkv,partials,1]`, and a row's partitions are next to each other.
struct Partials {
  mlir::Value out, lse;
  /// What the rounding of `lse` lost. It is kept only beside a bias or a score function, which can
  /// make a row's scores so large that their logarithm forgets how many there are.
  /// Under `invariant(all)`, the three are the sums, the shift and the total of Joined.h.
  mlir::Value rest;
};

/// The composed route's `[tiles,rows,keys]`: `q.k` for the tiles from `firstTile` on.
struct Products {
  mlir::Value array, firstTile;
};

/// Arguments that an op or a launch does not need are null.
struct AttentionArguments : SequenceArguments {
  ArgumentList list();

  Stored q, k, v;
  /// On the listed route, a plain q as `[B,Lq,Hq,D]`, if the heads of one query fill whole tiles.
  mlir::Value queryHeads;
  /// `lse` is `[B,Hq,Lq,1]`.
  mlir::Value out, lse, pageTable, sinks;
  Scaling scaling;
  Values maskTables, scoreTables;
  /// If the plan brings arrays ahead: whether TMA can read the mask's, and the score's.
  mlir::Value maskAligned, scoreAligned;
  BlockMap map;
  EvenWork even;
  WorkList work;
  Partials partials;
  Products products;
  SortedLists lists;
  Dropout dropout;
};

/// One attention kernel under construction.
struct Kernel {
  Kernel(TileBuilder &builder, KernelKind kind, AttentionOp op, PlanAttr plan,
         const AttentionArguments &arguments);

  /// Whether a step's keys are single ones from a list.
  bool gathers() const { return listing && listing->gathers(); }
  /// Whether q and the softmax weights each reach the dots as a pair of E4M3 codes.
  bool pairsCodes() const { return fp8 && problem.suitsCodePairs; }

  TileBuilder &b;
  KernelKind kind;
  AttentionOp op;
  AttentionProblem problem;
  const AttentionArguments &in;
  /// A step meets `rows` queries with `keys` keys. A tile of q or k has `depth` channels, and a
  /// tile of v has `width`. The values are `chunks` such tiles, each for an item of its own, or
  /// with `halves` two for one item.
  int64_t rows, keys, depth, width, chunks;
  /// The type of scores and sums.
  mlir::Type real;
  /// The plan's flags.
  bool fp8, shared, parts, halves, paired, lazy, guess, overlap, prefetch;
  /// On the listed route.
  std::optional<Listing> listing;
  /// That of `in`, with the scales of q and k that hold throughout the item.
  Scaling scaling;
};

} // namespace raddle

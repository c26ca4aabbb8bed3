// The router: one pure function from a problem and a target to a plan.
#pragma once

#include "raddle/Routing/ElementType.h"
#include "raddle/Routing/Storage.h"
#include "raddle/Routing/Target.h"

#include <algorithm>
#include <optional>
#include <string>
#include <vector>

namespace raddle {

/// How the attention kernel is cut and scheduled; see `#raddle.plan`.
struct Tiling {
  int64_t rows = 0;
  int64_t keys = 0;
  int64_t stages = 1;
  bool prefetch = false;
  bool overlap = false;
  bool hold = false;
  bool turns = false;
  bool claim = false;
  bool once = false;
  int64_t depth = 0, width = 0;
  int64_t ahead = 0, resident = 1;
  bool fp8 = false;
  bool shared = false, parts = false, halves = false;
  bool paired = false, lazy = false, guess = false, stagger = false;
};

/// For the choice between routes; see `#raddle.split`.
struct Times {
  int64_t cost = 0, merge = 0, read = 0;
};

/// How few queries are computed; see `#raddle.split`.
struct Split {
  Tiling tiling;
  int64_t queries = 0;
  int64_t fill = 0;
  Times times;
  int64_t multiprocessors = kMultiprocessors;
  int64_t share = 0;
};

/// How short sequences are computed; see `#raddle.short`.
struct ShortSequences {
  /// The most keys of a call whose items each have a multiprocessor to themselves.
  int64_t fewestKeys() const { return 4 * std::clamp<int64_t>(fewKeys, 0, RADDLE_MAX_AXIS); }

  Tiling tiling;
  int64_t keys = 0, items = 0, fewKeys = 0;
};

/// Tiles for calls with many rows; see `#raddle.tall`.
struct TallTiles {
  Tiling tiling;
  int64_t cost = 0, fill = 0;
};

/// The kernels of an op. With both, a sequence's number of queries chooses at each call.
struct Cases {
  std::optional<Tiling> tiled;
  std::optional<Split> split;
  /// Whether `tiled`, which is then alone, has its scores in memory.
  bool composed = false;
  /// These take the place of `tiled` in some calls.
  std::optional<ShortSequences> shortSequences = std::nullopt;
  std::optional<TallTiles> tall = std::nullopt;
};

/// The type of q's values, which the dots take, and the types that k and v are stored in.
struct AttentionTypes {
  ElementType q, k, v;
};

/// A `raddle.mask.select`: each row has `heads` lists, of `entries` blocks of keys.
struct KeyList {
  int64_t heads = 1, block = 1;
  std::optional<int64_t> entries;
};

/// What is known of one attention op before it is called.
struct AttentionProblem {
  /// 1 where there are no heads.
  int64_t headsPerKVHead() const;
  /// The most keys that one row can see, if the mask limits them.
  std::optional<int64_t> window() const;
  /// Whether a route takes its blocks of keys from a block map. Invariant blocks must all be taken.
  bool maps(const Cases &cases, bool split) const {
    return !cases.composed && !list && !allQueries &&
           (split ? predicate && !invariant : predicate || mapsBias());
  }
  /// Whether the device can find out if the predicate hides anything.
  bool judgesPredicate() const { return predicate && !ragged && !maxScratchBytes; }
  /// Whether it does, and takes tall tiles if not.
  bool choosesOnDevice(const Cases &cases) const { return cases.tall && judgesPredicate(); }
  /// Whether the tiled route looks for blocks that the bias hides.
  bool mapsBias() const { return plainBias && !predicate && !maxScratchBytes && !allQueries; }
  /// Whether a block map has rows for each head.
  bool mapsByHead() const { return mapsBias() ? biasByHead : predicateByHead; }
  /// Whether the blocks of queries on the tiled route may differ in their numbers of keys.
  bool uneven() const { return masked || mapsBias(); }
  /// Whether q, k or v is quantised, or in parts.
  bool hasViews() const {
    return std::max({queryStorage, keyStorage, valueStorage}) != Storage::Plain;
  }
  /// The type of the dots' operands, which picks the router's table.
  ElementType computed() const;
  /// Of a score, or of any other sum.
  int64_t sumBytes() const { return infoOf(infoOf(computed()).sum).bytes(); }
  /// Of one key and its value, in one head. A value that is part of its key counts for nothing.
  int64_t keyBytes() const;
  /// Whether bf16 queries meet the codes of k as f16.
  bool narrowsQueries() const {
    return computed() == ElementType::BF16 && queryStorage == Storage::Plain &&
           keyStorage == Storage::Codes && headDim <= 256;
  }
  /// Whether the device may choose each sequence's partitions, from its length.
  bool balances() const { return (cached || ragged) && !invariant && !partitions; }
  /// Whether each call of more than a few queries takes the route that should be faster.
  bool weighsRoutes(const Split &split) const {
    return split.times.cost != 0 && !ragged && !invariant;
  }
  /// Whether a kernel lists the split route's work at every call, and whether it ever does.
  bool alwaysPlans() const { return ragged; }
  bool mayPlan() const { return ragged || balances() || (invariant && (cached || window())); }

  /// The width of q. Unless it is 0 or agrees with `types`, all arrays are floats of this width.
  int64_t elementBytes = 0;
  int64_t queryHeads = 0, kvHeads = 0;
  int64_t headDim = 0, valueDim = 0;
  /// The slots that a sequence can have are its capacity.
  std::optional<int64_t> batch, queries, capacity;
  /// Whether the queries are ragged. Then `queries` counts those of all sequences.
  bool ragged = false;
  /// Whether the keys are ragged. Then `capacity` counts those of all sequences.
  bool raggedKeys = false;
  bool masked = false;
  /// The mask's band and its smallest chunk, and whether it has a predicate beyond them.
  std::optional<int64_t> left, right, chunk;
  bool predicate = false, predicateByHead = false;
  /// Whether bounds cannot tell what the predicate does in a block.
  bool lacksBounds = false;
  /// Whether the predicate reads a table of blocks. Tiles then start where those blocks do.
  bool blockwise = false;
  bool changesScores = false;
  /// Whether the device says which slots exist.
  bool cached = false;
  std::optional<int64_t> pageSize;

  /// Those of q, k and v whose last axis has a stride, and those whose layout rules out wide loads.
  /// They only add reasons. The compiler leaves them empty, and names such arrays as slow paths.
  std::vector<std::string> strided, misaligned;

  // What the user chose.
  bool invariant = false;
  std::optional<std::string> route;
  std::optional<int64_t> partitions, maxScratchBytes;
  Cases given;

  std::optional<AttentionTypes> types = std::nullopt;
  /// The bytes of an element of each bias or mask array that the tiled route reads as tiles.
  std::vector<int64_t> arrayBytes = {};
  /// Whether there is a bias by key, and no score function, so that a low bias hides its key.
  bool plainBias = false, biasByHead = false;
  Storage queryStorage = Storage::Plain, keyStorage = Storage::Plain, valueStorage = Storage::Plain;
  /// Whether both dots could take E4M3 codes as they are.
  bool suitsFp8 = false;
  /// Whether k or v has a scale for each token.
  bool scalesKeys = false;

  /// Whether v is the first channels of k, and whether k is a concat whose first part has them all.
  bool sharesKeys = false, sharesFirstPart = false;
  /// Whether q and k could be loaded a part at a time.
  bool suitsParts = false;
  /// The channels of k's first part, or of all of k, and whether they are quantised.
  int64_t firstPart = 0;
  bool firstPartHasCodes = false;
  /// The list whose keys alone are read, and those that become tables.
  std::optional<KeyList> list = std::nullopt;
  std::vector<KeyList> listTables = {};
  /// Whether the dots could take k and v as E4M3 codes, beside a bf16 q as the sum of two.
  bool suitsCodePairs = false;
  /// Whether `invariant` holds for any number of queries, on the tiled and the split route alike.
  bool allQueries = false;
  /// Whether the lists of work lie in an argument, which many calls share.
  bool keepsWork = false;
  bool drops = false;
  /// Whether the predicate is more than a table of blocks.
  bool pairwise = false;
};

/// The figures are for the problem's sizes, and mean nothing unless `sized`.
struct AttentionPlan {
  std::string route;
  Cases cases;
  bool sized = false;
  int64_t partitions = 1;
  /// The workspace that the op takes.
  int64_t scratchBytes = 0;
  /// The bytes of the largest array that it writes to memory, its results aside.
  int64_t maxIntermediate = 0;
  /// Whether a cap on scratch changed the choice.
  bool capped = false;
  std::vector<std::string> reasons;
};

/// Up to this many queries always take the split route, as do as many as fit one of its tiles.
inline constexpr int64_t kFewQueries = 16;

/// Uneven work is sorted within groups of heads whose keys and values take this many bytes, so
/// that the items in flight share them through the L2.
inline constexpr int64_t kHeadGroupBytes = int64_t{24} << 20;

/// The columns of a tile that holds `dim` channels; the rest are zeros.
int64_t paddedChannels(int64_t dim);

/// The channels of one tile of a head of `dim`, for a tiling's `depth` or `width`.
int64_t tileChannels(int64_t dim, int64_t most);
/// The channels of the values that each half of an item has. They are whole panels on a GPU.
int64_t halfChannels(int64_t dim);
/// The work items that share a block of rows, each with some of the values' channels.
int64_t valueChunks(const AttentionProblem &problem, int64_t width);

/// Returns the plan, or why the target has none.
llvm::Expected<AttentionPlan> routeAttention(const AttentionProblem &problem, Target target);
llvm::Expected<AttentionPlan> routeAttention(const AttentionProblem &problem,
                                             const TargetInfo &target);

} // namespace raddle

// One tile of pairs of a query and a key: their softmax weights, and the gradients of their scores.
// By keys, the tile is transposed: its rows are keys.
#pragma once

#include "Conversion/RaddleToTile/Gradient/Blocks.h"

namespace raddle::gradient {

/// What the tiles of one sequence share, in a kernel.
struct Kernel {
  Kernel(TileBuilder &builder, AttentionGradOp op, const Arguments &in, Side side, SweepAttr sweep,
         const Rows &rows);

  TileBuilder &b;
  AttentionGradOp op;
  const Arguments &in;
  SweepAttr sweep;
  Cut cut;
  Sequence sequence;
  /// The score function and the bias.
  Formula changes;
  mlir::Type real, element;
  /// That of dropout, once it is read.
  mlir::Value seed;
};

/// Some rows of q, `d_out`, k or v, of one head.
struct Strip {
  /// From `query` on. The rows of other sequences read as 0.
  static Strip ofQueries(const Kernel &kernel, mlir::Value array, mlir::Value head,
                         mlir::Value query);
  /// From `slot` on. The slots that no row sees read as 0.
  static Strip ofKeys(const Kernel &kernel, mlir::Value array, mlir::Value head, mlir::Value slot);
  /// Those of a block, in a gradient. Other sequences' rows cannot be stored.
  static Strip ofBlock(TileBuilder &b, const Arguments &in, const Cut &cut, mlir::Value array,
                       mlir::Value head, const Block &block);

  Values at(mlir::Value channel) const;
  int64_t channels() const;
  mlir::Value load(TileBuilder &b, mlir::Value channel, int64_t columns) const;

  mlir::Value view;
  Values row;
  int64_t height;
};

/// The products of each row of `own` with each of `met`, which it loads some channels at a time.
mlir::Value multiplyInParts(const Kernel &kernel, const Strip &own, const Strip &met,
                            mlir::Value start = nullptr);

/// What a tile's products `q.k` give.
struct Weights {
  /// The softmax weights after dropout, for a dot. It is null unless it was asked for.
  mlir::Value kept;
  /// The weights, perhaps times the slope of each score.
  mlir::Value sloped;
};

class Pairs {
public:
  using Value = mlir::Value;

  /// `entry` is that of a block map, or null if the predicate may cut any block.
  Pairs(const Kernel &kernel, Value head, Value query, Value slot, Value entry = nullptr)
      : b(kernel.b), kernel(kernel), head(head), query(query), slot(slot), entry(entry) {}

  /// The same queries, and their terms, with other keys.
  Pairs movedTo(Value otherSlot, Value otherEntry) const {
    Pairs moved = *this;
    moved.slot = otherSlot;
    moved.entry = otherEntry;
    return moved;
  }

  /// Starts to read the queries' terms.
  void loadTerms();
  /// The scores, which are -inf where they are hidden.
  Value scoresOf(Value products) const;
  /// With `bySlope`, `differentiate` gives the gradient of `scale * q.k`, and else that of the
  /// bias.
  Weights weigh(Value products, bool wantsKept, bool bySlope) const;
  /// A term in every row, for a dot by keys to start with.
  Value startAt(RowTerm term) const;
  /// `products` are those of `d_out` and v.
  Value differentiate(const Weights &weights, Value products) const;

private:
  using Body = llvm::function_ref<Value(mlir::ValueRange, const Variables &, Value slot)>;

  Value mapPairs(Values inputs, Body body) const;
  bool hasDelta() const { return kernel.cut.byKeys() && startsWithDelta(kernel.op); }
  Value termOf(RowTerm term) const;
  Value capped(Value products) const;
  /// The value of `target`, a part of the score's formula, for an element of `capped`.
  Value changed(Value target, Value element, Variables variables) const;
  Value weightsOf(Value capped) const;
  /// Puts `fill` where a pair is hidden in the first tile, and 0 in the others where that one has
  /// 0.
  Values hide(Values tiles, double fill) const;

  TileBuilder &b;
  const Kernel &kernel;
  Value head, query, slot, entry;
  /// By keys, a tile with a row for each term. By queries, a column for each.
  Values terms;
};

} // namespace raddle::gradient

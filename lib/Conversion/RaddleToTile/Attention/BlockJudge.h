// What a mask's predicate does in one block of queries and keys.
#pragma once

#include "Conversion/RaddleToTile/Attention/BlockMap.h"

namespace raddle {

/// A block's code, as bits: whether the predicate may see a pair, and then the bits of a map's
/// entry.
inline constexpr int32_t kSees = 1, kHides = 2 * kCutPairwise, kHidesBlocks = 2 * kCutBlockwise;

class BlockJudge {
public:
  using Value = mlir::Value;

  /// For blocks with the queries of `span`. `tables` are those of the sequence's mask.
  BlockJudge(TileBuilder &builder, const Sequence &sequence, const Span &span,
             mlir::ValueRange tables)
      : b(builder), sequence(sequence), span(span), emitter(b, sequence.mask, tables) {}

  /// The code of the slots from `begin` up to `end`, for some query heads together. Bounds alone
  /// give it, unless it may be found `slowly`, by scans.
  Value codeOf(Value firstHead, int64_t heads, Value begin, Value end, bool slowly);

private:
  /// The bounds of an integer that follows only the queries or only the keys, from all its values.
  Bounds measure(Value value, Value queryHead, Value begin, Value end);
  Bounds boundsOf(Value predicate, Value queryHead, Value begin, Value end,
                  llvm::function_ref<Bounds(Value)> measure = nullptr);
  Value codeFrom(Bounds seen);
  /// These two give `kSees` and `kHides` for the pairwise half of the predicate.
  Value codeByValues(Value queryHead, Value begin, Value end);
  Value codeByPairs(Value queryHead, Value begin, Value end);

  TileBuilder &b;
  const Sequence &sequence;
  Span span;
  FormulaEmitter emitter;
};

} // namespace raddle

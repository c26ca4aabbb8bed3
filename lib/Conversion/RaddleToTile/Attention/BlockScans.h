// What the kernels of a block map learn by looking at single pairs of a query and a key.
#pragma once

#include "Conversion/RaddleToTile/Attention/Sequence.h"

namespace raddle {

/// The queries of `span`, and the slots from `begin` up to `end`.
struct PairBlock {
  const Sequence &sequence;
  const Span &span;
  mlir::Value head, begin, end;
};

/// The union of the two low bits of what `bitsOf` gives for each pair. `bitsOf` evaluates `target`.
mlir::Value scanPairs(TileBuilder &b, const PairBlock &block, const Formula &formula,
                      mlir::Value target, llvm::function_ref<mlir::Value(Variables)> bitsOf);

/// A bias as a mask. -inf hides a key. A finite -1e38 or less, such as the lowest bf16, makes a key
/// faint: it gets no weight beside an ordinary key, but a row of faint keys has their mean.
class BiasScan {
public:
  static constexpr int32_t kOrdinary = 1, kFaint = 2;

  BiasScan(TileBuilder &builder, AttentionOp op, mlir::ValueRange tables);

  /// `kOrdinary` if the block has such a key; else `kFaint` if it has one of those; else 0.
  mlir::Value classify(const PairBlock &block) const;
  /// Whether each query of the span that sees a key is sure to see an ordinary one, so that blocks
  /// of faint keys can be skipped. It tries only the keys that usual masks keep.
  mlir::Value outweighsFaintKeys(const Sequence &sequence, const Span &span,
                                 mlir::Value head) const;

private:
  mlir::Value biasAt(Variables variables) const;

  TileBuilder &b;
  Formula formula;
  Values tables;
};

} // namespace raddle

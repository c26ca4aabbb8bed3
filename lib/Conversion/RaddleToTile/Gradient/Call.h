// What the kernels of `raddle.attention_grad` are given.
#pragma once

#include "Conversion/RaddleToTile/Attention/Batch.h"
#include "Conversion/RaddleToTile/Attention/Dropout.h"

namespace raddle::gradient {

/// The rows of `Arguments::terms`. A pair's weight is `exp2(score * log2(e) + shift)`. With a score
/// function or a bias it is `exp2((score + shift) * log2(e) + rest)`, which stays exact however
/// large the scores are. `delta` is `d_lse`, less the sum of `out * d_out`.
/// Where a dot `startsWithShift`, `start` is that shift in the units of `q.k`.
enum RowTerm : uint8_t { kShift, kDelta, kRest, kStart = kRest };

/// Arguments that an op or a launch does not need are null.
struct Arguments : SequenceArguments {
  ArgumentList list();

  /// Each is `[B,H,L,D]`, and a ragged one is one batch.
  mlir::Value q, k, v, dOut, qOffsets;
  /// `[Hq,terms,rows]`. Each sequence's rows are padded to whole steps of the sweep by keys, with
  /// a shift of -inf.
  mlir::Value terms;
  /// `q.k` is multiplied by `factor`. With a softcap, its tanh is then multiplied by `softcap`.
  mlir::Value scale, factor, softcap;
  Dropout dropout;
  Values maskTables, scoreTables;
};

/// The op, as the host sees it.
struct Call {
  /// Emits the checks of sizes.
  Call(AttentionGradOp op, Host &host);

  /// As `Host::scratch`, and counts the bytes.
  mlir::Value scratch(llvm::StringRef name, llvm::ArrayRef<int64_t> shape, mlir::Type element,
                      const Values &sizes, bool aligned = false);
  /// The view of a gradient as `[B,H,L,D]`, or null if it is not wanted.
  mlir::Value gradientOf(llvm::StringRef name) const;

  AttentionGradOp op;
  Host &host;
  Batch batch;
  Arguments in;
  Scratch<Emitter> taken;
};

/// How many tiles cover a view of four axes, and the indices of one such tile's first element.
mlir::Value countTiles(Host &b, mlir::Value view, int64_t rows, int64_t columns);
Values placeOfTile(TileBuilder &b, mlir::Value view, int64_t rows, int64_t columns,
                   mlir::Value number);

int64_t queryHeadsOf(AttentionGradOp op);
int64_t kvHeadsOf(AttentionGradOp op);
/// The query heads of each KV head; 1 where there are no heads.
int64_t foldOf(AttentionGradOp op);
/// Whether the op has a score function or a bias.
inline bool changesScores(AttentionGradOp op) { return op.getScore() || op.getBias(); }
/// By keys, a term takes many registers just when the fewest are free. So it may be what a dot adds
/// its products to instead. Dots of wider types than 16 bits would lose their last bits beside it.
bool startsWithDelta(AttentionGradOp op);
bool startsWithShift(AttentionGradOp op);
/// The rows of `Arguments::terms` come in blocks of this many.
inline int64_t termRowsOf(AttentionGradOp op) { return op.getPlanAttr().getByKeys().getMet(); }

} // namespace raddle::gradient

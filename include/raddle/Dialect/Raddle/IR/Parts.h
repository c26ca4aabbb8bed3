// What lies behind an array that may be a `raddle.quantized`, a `raddle.concat` or a
// `raddle.channels`.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"
#include "raddle/Routing/Storage.h"

namespace raddle {

inline int64_t bitsOf(Format format) {
  switch (format) {
  case Format::E4M3:
  case Format::E5M2:
  case Format::Int8:
    return 8;
  case Format::E2M1:
  case Format::UInt4:
    return 4;
  }
  llvm_unreachable("all formats are listed");
}

/// Whether `op` is one of those three, whose result stands for other arrays and has no memory.
inline bool standsForParts(mlir::Operation *op) {
  return llvm::isa_and_nonnull<QuantizedOp, ConcatOp, ChannelsOp>(op);
}

inline bool isPlain(mlir::Value array) { return !standsForParts(array.getDefiningOp()); }

/// What `array` is the first channels of, or else `array` itself. Of a concat, that is the first
/// part alone if it has them all.
mlir::Value sourceOf(mlir::Value array);

/// The operands of a concat, or else `array` alone.
llvm::SmallVector<mlir::Value> partsOf(mlir::Value array);

/// The arrays in memory that a read of `array` touches, and those that a write changes.
llvm::SmallVector<mlir::Value> arraysReadIn(mlir::Value array);
llvm::SmallVector<mlir::Value> arraysWrittenIn(mlir::Value array);

/// The ops that write to `cache`, directly or through a view.
llvm::SmallVector<mlir::Operation *> writersOf(mlir::Value cache);

/// How the attention kernel reads q, k or v.
Storage storageOfHeads(mlir::Value array);

/// How a matmul reads its weights.
Storage storageOfWeights(GroupedMatmulOp op);
/// The most bits of a code if every part of them comes in tiles of codes, else 0.
int64_t codeBitsOfWeights(GroupedMatmulOp op);
/// Whether the op can take a plan with `dealt`.
bool suitsDealing(GroupedMatmulOp op);

/// Whether the op's operands are all E4M3, with scales that can be applied after its dots.
bool suitsFp8(AttentionOp op);
bool suitsFp8(GroupedMatmulOp op);
bool suitsFp8(TopKeysOp op);
/// Whether that holds of k and v, and q is plain bf16, which two E4M3 codes can stand for.
bool suitsCodePairs(AttentionOp op);

/// Whether q and k can be loaded a part at a time; see `parts` in `#raddle.plan`.
bool suitsParts(AttentionOp op);

} // namespace raddle

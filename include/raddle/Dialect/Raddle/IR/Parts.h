// What lies behind an array that may be a `raddle.quantized` or a `raddle.concat`.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"
#include "raddle/Routing/Storage.h"

namespace raddle {

inline int64_t bitsOf(Format format) {
  return format == Format::E2M1 || format == Format::UInt4 ? 4 : 8;
}

/// Whether `array` has memory of its own, as opposed to being one of those two views.
inline bool isPlain(mlir::Value array) {
  return !llvm::isa_and_nonnull<QuantizedOp, ConcatOp>(array.getDefiningOp());
}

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

/// Whether the op's operands are all E4M3, with scales that can be applied after its dots.
bool suitsFp8(AttentionOp op);
bool suitsFp8(GroupedMatmulOp op);

} // namespace raddle

// What the verifiers share.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

inline constexpr int64_t kAnySize = mlir::ShapedType::kDynamic;

/// Whether two sizes are known to differ before the call.
inline bool differ(int64_t a, int64_t b) { return a != kAnySize && b != kAnySize && a != b; }

/// Whether `array` has 3 or 4 axes of floats, with a static head count and head dim.
inline bool holdsHeads(mlir::Value array) {
  auto type = llvm::dyn_cast<mlir::RankedTensorType>(array.getType());
  return type && (type.getRank() == 3 || type.getRank() == 4) && isReal(type.getElementType()) &&
         sizesOf(array)[kHead] != kAnySize && sizesOf(array)[kChannel] >= 1;
}

/// Whether `array` is a tensor of `i32` or `i64` that can have this shape.
inline bool holdsIndices(mlir::Value array, llvm::ArrayRef<int64_t> shape) {
  auto type = llvm::dyn_cast<mlir::RankedTensorType>(array.getType());
  return type && llvm::equal(type.getShape(), shape, std::not_fn(differ)) &&
         (type.getElementType().isSignlessInteger(32) ||
          type.getElementType().isSignlessInteger(64));
}

inline bool isOffsets(mlir::Value array) {
  return holdsIndices(array, kAnySize) &&
         llvm::cast<mlir::ShapedType>(array.getType()).getDimSize(0) != 0;
}

/// The batch size that an array of offsets gives.
inline int64_t sequencesOf(mlir::Value offsets) {
  int64_t size = llvm::cast<mlir::ShapedType>(offsets.getType()).getDimSize(0);
  return size == kAnySize ? size : size - 1;
}

inline int64_t batchOf(mlir::Value q, mlir::Value offsets) {
  if (!offsets)
    return sizesOf(q)[kBatch];
  return isOffsets(offsets) ? sequencesOf(offsets) : kAnySize;
}

/// Declares `effect` on each of the op's caches.
inline void addCacheEffects(mlir::Operation *op, mlir::MemoryEffects::Effect *effect,
                            llvm::SmallVectorImpl<mlir::MemoryEffects::EffectInstance> &effects) {
  for (mlir::OpOperand &operand : op->getOpOperands())
    if (llvm::isa<CacheType>(operand.get().getType()))
      effects.emplace_back(effect, &operand);
}

} // namespace raddle

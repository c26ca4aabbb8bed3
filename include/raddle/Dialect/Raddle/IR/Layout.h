// The strides of a cache, and the axes of the dialect's arrays.
#pragma once

#include "mlir/IR/BuiltinTypes.h"
#include "raddle/Routing/ElementType.h"

#include <array>

namespace raddle {

enum Axis : uint8_t { kBatch, kHead, kRow, kChannel };

/// The four sizes of an array. A ragged one, `[total,H,D]`, is one batch of `total` rows.
std::array<int64_t, 4> sizesOf(mlir::Value array);

inline bool isRagged(mlir::Value array) {
  return llvm::cast<mlir::ShapedType>(array.getType()).getRank() == 3;
}

/// Nothing if no array can hold `element`.
inline std::optional<ElementType> elementTypeOf(mlir::Type element) {
  auto real = llvm::dyn_cast<mlir::FloatType>(element);
  for (const ElementInfo &info : kElementTypes)
    if (info.format
            ? real && &real.getFloatSemantics() == &llvm::APFloat::EnumToSemantics(*info.format)
        : info.type == ElementType::U8
            ? element.isUnsignedInteger(8)
            : element.isSignlessInteger(info.type == ElementType::Bool ? 1 : info.bits))
      return info.type;
  return std::nullopt;
}

inline bool isByte(mlir::Type element) {
  std::optional<ElementType> type = elementTypeOf(element);
  return type && infoOf(*type).isByte();
}

inline bool isReal(mlir::Type element) {
  return element.isF16() || element.isBF16() || element.isF32() || element.isF64();
}

/// The type in which floats of `element` are summed: f64 for that, and otherwise f32.
inline mlir::Type sumTypeOf(mlir::Type element) {
  std::optional<ElementType> type = elementTypeOf(element);
  if (type && infoOf(*type).sum == ElementType::F64)
    return mlir::Float64Type::get(element.getContext());
  return mlir::Float32Type::get(element.getContext());
}

/// A constant times powers of a cache's sizes, or a run-time value.
struct Stride {
  enum Symbol : uint8_t { kKVHeads, kCapacity, kPageSize, kHeadDim, kSymbols };

  bool isDynamic() const { return mlir::ShapedType::isDynamic(factor); }
  /// Moves each size that is static in `shape` into the factor, which stops at 2^63 - 1.
  Stride fold(llvm::ArrayRef<int64_t> shape) const;
  bool operator==(const Stride &) const = default;

  int64_t factor = 1;
  std::array<int, kSymbols> powers = {};
};

llvm::hash_code hash_value(const Stride &stride); // NOLINT(readability-identifier-naming): LLVM's.

} // namespace raddle

// The types of arrays' elements. Types of one width differ, so code asks this table what a type
// means, and uses a width only for sizes. `elementTypeOf` in Layout.h finds an MLIR type's row.
#pragma once

#include "raddle-c/module_format.h"
#include "llvm/ADT/APFloat.h"
#include "llvm/ADT/StringRef.h"

#include <dlpack/dlpack.h>
#include <optional>

namespace raddle {

enum class ElementType : uint8_t { Bool, I32, I64, F16, BF16, F32, F64, I8, U8, E4M3, E5M2, E8M0 };

struct ElementInfo {
  constexpr int64_t bytes() const { return bits / 8; }
  /// Whether it is a type of codes or of their scales, which kernels see as plain bytes.
  constexpr bool isByte() const { return bits == 8 && type != ElementType::Bool; }

  ElementType type;
  /// As MLIR spells it.
  llvm::StringRef name;
  /// In memory, where a boolean takes a byte.
  int64_t bits;
  int64_t dlpackCode;
  /// The type that it widens to, to be summed.
  ElementType sum;
  /// The format of a float. Integers have none.
  std::optional<llvm::APFloat::Semantics> format = std::nullopt;
  /// The terms that one wgmma adds. It is 0 for types whose dots do without wgmma.
  int64_t wgmmaDepth = 0;
};

/// In the order of `ElementType`.
inline constexpr ElementInfo kElementTypes[] = {
    {ElementType::Bool, "i1", 8, RADDLE_BOOL, ElementType::I32},
    {ElementType::I32, "i32", 32, kDLInt, ElementType::I32},
    {ElementType::I64, "i64", 64, kDLInt, ElementType::I64},
    {ElementType::F16, "f16", 16, kDLFloat, ElementType::F32, llvm::APFloat::S_IEEEhalf, 16},
    {ElementType::BF16, "bf16", 16, kDLBfloat, ElementType::F32, llvm::APFloat::S_BFloat, 16},
    {ElementType::F32, "f32", 32, kDLFloat, ElementType::F32, llvm::APFloat::S_IEEEsingle},
    {ElementType::F64, "f64", 64, kDLFloat, ElementType::F64, llvm::APFloat::S_IEEEdouble},
    {ElementType::I8, "i8", 8, kDLInt, ElementType::F32},
    {ElementType::U8, "ui8", 8, kDLUInt, ElementType::F32},
    {ElementType::E4M3, "f8E4M3FN", 8, RADDLE_FLOAT8_E4M3FN, ElementType::F32,
     llvm::APFloat::S_Float8E4M3FN, 32},
    {ElementType::E5M2, "f8E5M2", 8, RADDLE_FLOAT8_E5M2, ElementType::F32,
     llvm::APFloat::S_Float8E5M2},
    {ElementType::E8M0, "f8E8M0FNU", 8, RADDLE_FLOAT8_E8M0FNU, ElementType::F32,
     llvm::APFloat::S_Float8E8M0FNU},
};

constexpr const ElementInfo &infoOf(ElementType type) {
  return kElementTypes[static_cast<size_t>(type)];
}

constexpr std::optional<ElementType> elementTypeOf(DLDataType type) {
  for (const ElementInfo &info : kElementTypes)
    if (type.code == info.dlpackCode && type.bits == info.bits && type.lanes == 1)
      return info.type;
  return std::nullopt;
}

/// For a problem that gives only a width. The two floats of 16 bits get the same plans.
constexpr ElementType floatOfBytes(int64_t bytes) {
  return bytes == 8 ? ElementType::F64 : bytes == 4 ? ElementType::F32 : ElementType::F16;
}

} // namespace raddle

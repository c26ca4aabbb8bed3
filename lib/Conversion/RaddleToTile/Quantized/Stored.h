// An operand as kernels see it: a plain array, codes with their scales, or several of those.
#pragma once

#include "Conversion/RaddleToTile/Host.h"

namespace raddle {

inline tile::CodeFormat codeFormatOf(Format format) {
  return static_cast<tile::CodeFormat>(format);
}

/// One array of values. Indices `at` are those of a value, and give 0 outside the array.
struct Part {
  using Value = mlir::Value;

  int64_t rank() const { return std::ssize(block); }
  /// Whether the scale, the zero or the factor can change along `axis`.
  bool changesAlong(int64_t axis) const;
  /// The same for one of those, which may be null.
  static bool changesAlong(Value numbers, int64_t axis);

  /// The value at a place, in `real`. If `element` is given, it is what `array` holds there.
  Value valueAt(TileBuilder &b, const Values &at, mlir::Type real, Value element = nullptr) const;
  /// These give an f32.
  Value scaleAt(TileBuilder &b, const Values &at) const { return scaleOf(b, scaleBitsAt(b, at)); }
  Value factorAt(TileBuilder &b, const Values &at) const;
  Value scaleTimesFactorAt(TileBuilder &b, const Values &at) const {
    return b.mul(scaleAt(b, at), factorAt(b, at));
  }
  /// The two halves of `scaleAt`. Nothing waits for memory until the second.
  Value scaleBitsAt(TileBuilder &b, const Values &at) const;
  Value scaleOf(TileBuilder &b, Value bits) const;
  /// An i32.
  Value zeroAt(TileBuilder &b, const Values &at) const;

  /// The values themselves, unless there is a `format`.
  Value array;
  std::optional<tile::CodeFormat> format;
  /// Each is a view, an f32 or null.
  Value scales, zeros, factor;
  /// What `scales` holds, which for bytes its view does not say.
  mlir::Type scaleType;
  std::optional<ScaleRule> scaling;
  llvm::SmallVector<int64_t> block;
  /// The axis along which two codes share a byte, or -1.
  int64_t packed = -1;
  /// Its place along the axis that joins the parts, which is the last if there is one part.
  int64_t begin = 0, size = 0;
};

struct Stored {
  using Value = mlir::Value;

  Stored() = default;
  /// Checks the sizes of the parts, and of their scales.
  Stored(Host &host, Value original);

  /// Every array of it, as `rtile.permute` makes it.
  Stored permuted(Host &host, llvm::ArrayRef<int64_t> axes) const;
  ArgumentList list(llvm::StringRef name);

  explicit operator bool() const { return !parts.empty(); }
  bool isPlain() const { return parts.size() == 1 && !parts[0].format; }
  /// The first part's array. It has the sizes of the whole, unless an axis is joined or packed.
  Value first() const { return parts[0].array; }

  /// What `valueIn` gives for the part that has a place, and that part's own indices. Else 0.
  Value select(TileBuilder &b, const Values &at, mlir::Type real,
               llvm::function_ref<Value(size_t part, const Values &at)> valueIn) const;
  Value valueAt(TileBuilder &b, const Values &at) const;
  /// The values from `at` on, along the last two axes, in the type of their sums.
  Value loadValues(TileBuilder &b, const Values &at, int64_t rows, int64_t columns) const;

  llvm::SmallVector<Part, 1> parts;
  int64_t axis = 0;
  /// The type of the values.
  mlir::Type element;
};

/// A part with the view `array` of codes, and the graph's `scales`, whose sizes are checked.
Part quantizedPart(Host &host, Format format, mlir::Value array, mlir::Value scales,
                   std::optional<llvm::ArrayRef<int64_t>> block, int64_t packed = -1);

} // namespace raddle

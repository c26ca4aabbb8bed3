// Row-major arrays in this process's memory.
#pragma once

#include "raddle-c/runtime.h"
#include "raddle/Reference/Interpreter.h"
#include "raddle/Routing/ElementType.h"

namespace raddle {

struct HostArray {
  /// Every bit is set, so floats start as NaN.
  static llvm::Expected<HostArray> create(DLDataType type, llvm::ArrayRef<int64_t> shape);

  int64_t elementBytes() const { return type.bits / 8; }
  int64_t size() const { return std::ssize(bytes) / elementBytes(); }
  /// Null for a type that no program takes, such as the bytes of a workspace.
  const ElementInfo *element() const;
  /// FP8 counts as its bytes.
  bool holdsIntegers() const { return !element() || !element()->format || element()->isByte(); }

  /// Rounds to nearest.
  void setReal(int64_t index, double value);
  void setInteger(int64_t index, int64_t value);

  /// The strides that `layout` asks for, with its free axes outermost.
  std::vector<int64_t> stridesFor(const RaddleStride *layout) const;
  /// Copies each row to its place in `strided`, or from there.
  void scatter(HostArray &strided, llvm::ArrayRef<int64_t> strides) const;
  void gather(const HostArray &strided, llvm::ArrayRef<int64_t> strides);

  reference::Array widen() const;
  DLTensor describe();

  DLDataType type;
  std::vector<int64_t> shape;
  std::string bytes;
};

/// The elements from an array's first to its last.
int64_t extentOf(llvm::ArrayRef<int64_t> shape, llvm::ArrayRef<int64_t> strides);

/// Such as "2x8x128xbf16".
std::string typeText(const HostArray &array);

} // namespace raddle

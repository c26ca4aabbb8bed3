#include "HostArray.h"

#include "llvm/ADT/APFloat.h"
#include "llvm/Support/CheckedArithmetic.h"

#include <cstring>
#include <unistd.h>

using namespace llvm;

namespace raddle {

const ElementInfo *HostArray::element() const {
  std::optional<ElementType> known = elementTypeOf(type);
  return known ? &infoOf(*known) : nullptr;
}

static const fltSemantics &semanticsOf(const HostArray &reals) {
  return APFloat::EnumToSemantics(*reals.element()->format);
}

Expected<HostArray> HostArray::create(DLDataType type, ArrayRef<int64_t> shape) {
  HostArray array = {type, shape.vec(), {}};
  std::optional<int64_t> bytes = is_contained(shape, 0) ? 0 : array.elementBytes();
  for (int64_t size : shape)
    bytes = bytes && size >= 0 ? checkedMul(*bytes, size) : std::nullopt;
  if (!bytes || *bytes > sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE))
    return createStringError("an array of " + typeText(array) + " does not fit in memory");
  array.bytes.assign(*bytes, '\xFF');
  return array;
}

void HostArray::setInteger(int64_t index, int64_t value) {
  std::memcpy(&bytes[index * elementBytes()], &value, elementBytes());
}

void HostArray::setReal(int64_t index, double value) {
  APFloat number(value);
  bool inexact = false;
  number.convert(semanticsOf(*this), APFloat::rmNearestTiesToEven, &inexact);
  setInteger(index, number.bitcastToAPInt().getSExtValue());
}

std::vector<int64_t> HostArray::stridesFor(const RaddleStride *layout) const {
  std::vector<int64_t> strides(shape.size(), RADDLE_DYNAMIC);
  int64_t rows = shape.size() < 2 ? 0 : shape[shape.size() - 2];
  for (size_t axis = 0; axis < shape.size(); ++axis)
    if (layout[axis].fixed != RADDLE_DYNAMIC)
      strides[axis] =
          checkedMulAdd(layout[axis].per_row, rows, layout[axis].fixed).value_or(INT64_MAX);
  for (size_t axis = shape.size(); axis-- != 0;)
    if (strides[axis] == RADDLE_DYNAMIC)
      strides[axis] = extentOf(shape, strides);
  return strides;
}

int64_t extentOf(ArrayRef<int64_t> shape, ArrayRef<int64_t> strides) {
  int64_t extent = 1;
  for (auto [size, stride] : zip(shape, strides))
    if (size > 1 && stride > 0)
      extent = checkedMulAdd(size - 1, stride, extent).value_or(INT64_MAX);
  return extent;
}

/// Calls `copy` with each row's offset in the array and its offset under `strides`, in bytes.
static void forEachRow(const HostArray &array, ArrayRef<int64_t> strides,
                       function_ref<void(int64_t, int64_t)> copy) {
  for (int64_t first = 0; first < array.size(); first += array.shape.back()) {
    int64_t rest = first, offset = 0;
    for (auto [size, stride] : zip(reverse(array.shape), reverse(strides)))
      offset += std::exchange(rest, rest / size) % size * stride;
    copy(first * array.elementBytes(), offset * array.elementBytes());
  }
}

void HostArray::scatter(HostArray &strided, ArrayRef<int64_t> strides) const {
  forEachRow(*this, strides, [&](int64_t own, int64_t other) {
    std::memcpy(&strided.bytes[other], &bytes[own], shape.back() * elementBytes());
  });
}

void HostArray::gather(const HostArray &strided, ArrayRef<int64_t> strides) {
  forEachRow(*this, strides, [&](int64_t own, int64_t other) {
    std::memcpy(&bytes[own], &strided.bytes[other], shape.back() * elementBytes());
  });
}

reference::Array HostArray::widen() const {
  reference::Array wide = {shape, {}, {}};
  for (int64_t i = 0; i < size(); ++i) {
    uint64_t raw = 0;
    std::memcpy(&raw, &bytes[i * elementBytes()], elementBytes());
    APInt bits(type.bits, raw);
    if (holdsIntegers())
      wide.integers.push_back(bits.getSExtValue());
    else
      wide.reals.push_back(APFloat(semanticsOf(*this), bits).convertToDouble());
  }
  return wide;
}

DLTensor HostArray::describe() {
  return {
      bytes.data(), {kDLCPU, 0}, static_cast<int>(shape.size()), type, shape.data(), nullptr, 0};
}

std::string typeText(const HostArray &array) {
  std::string text;
  for (int64_t size : array.shape)
    text += std::to_string(size) + "x";
  return text + (array.holdsIntegers() && !(array.element() && array.element()->isByte())
                     ? "i" + std::to_string(array.type.bits)
                     : array.element()->name.str());
}

} // namespace raddle

#pragma once

#include "raddle-c/module_format.h"

#include <array>
#include <cstdint>
#include <span>

namespace raddle::runtime {

/// The bytes that a strided array touches.
class Footprint {
public:
  /// Strides are in elements.
  Footprint(int64_t address, int64_t elementBytes, int64_t rank, const int64_t *sizes,
            const int64_t *strides);

  /// All its bytes lie from `begin` up to `end`.
  int64_t begin() const { return first; }
  int64_t end() const { return first + extent(); }

  /// Both may answer yes for layouts too tangled to tell, but never no in error.
  bool mayOverlapItself() const;
  bool mayOverlap(const Footprint &other) const;

private:
  struct Axis {
    int64_t stride, size;
  };
  /// Those of more than one element, by increasing stride in bytes.
  std::span<const Axis> axes() const { return std::span(room).first(count); }
  /// The bytes from first to last, without the axes whose strides `period` divides.
  int64_t extent(int64_t period = 0) const;

  int64_t first, elementBytes;
  bool empty = false;
  std::array<Axis, RADDLE_MAX_RANK> room = {};
  size_t count = 0;
};

} // namespace raddle::runtime

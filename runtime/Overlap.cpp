#include "Overlap.h"

#include <algorithm>
#include <cstdlib>

namespace raddle::runtime {

Footprint::Footprint(int64_t address, int64_t elementBytes, int64_t rank, const int64_t *sizes,
                     const int64_t *strides)
    : first(address), elementBytes(elementBytes) {
  for (int64_t i = 0; i < rank; ++i) {
    empty |= sizes[i] == 0;
    if (sizes[i] <= 1)
      continue;
    first += std::min<int64_t>(strides[i], 0) * elementBytes * (sizes[i] - 1);
    room.at(count++) = {std::abs(strides[i]) * elementBytes, sizes[i]};
  }
  std::ranges::sort(std::span(room).first(count), {}, &Axis::stride);
}

int64_t Footprint::extent(int64_t period) const {
  int64_t bytes = elementBytes;
  for (Axis axis : axes())
    if (period == 0 || axis.stride % period != 0)
      bytes += axis.stride * (axis.size - 1);
  return bytes;
}

bool Footprint::mayOverlapItself() const {
  int64_t bytes = elementBytes;
  for (Axis axis : axes()) {
    if (axis.stride < bytes)
      return !empty;
    bytes += axis.stride * (axis.size - 1);
  }
  return false;
}

bool Footprint::mayOverlap(const Footprint &other) const {
  if (empty || other.empty || first + extent() <= other.first ||
      other.first + other.extent() <= first)
    return false;
  // Slices of one packed buffer interleave, but lie apart modulo one of the strides.
  return std::ranges::none_of(axes(), [&](Axis axis) {
    int64_t period = axis.stride;
    if (period == 0)
      return false;
    int64_t gap = ((other.first - first) % period + period) % period;
    return extent(period) <= gap && gap + other.extent(period) <= period;
  });
}

} // namespace raddle::runtime

#pragma once

#include <cstdint>
#include <vector>

namespace raddle::runtime {

/// The bytes that a strided array touches.
class Footprint {
public:
  /// Strides are in elements.
  Footprint(int64_t address, int64_t elementBytes, int64_t rank, const int64_t *sizes,
            const int64_t *strides);

  /// Both may answer yes for layouts too tangled to tell, but never no in error.
  bool mayOverlapItself() const;
  bool mayOverlap(const Footprint &other) const;

private:
  struct Axis {
    int64_t stride, size;
  };
  /// The bytes from first to last, without the axes whose strides `period` divides.
  int64_t extent(int64_t period = 0) const;

  int64_t first, elementBytes;
  bool empty = false;
  /// Those of more than one element, by increasing stride in bytes.
  std::vector<Axis> axes;
};

} // namespace raddle::runtime

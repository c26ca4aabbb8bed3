// How a kernel gets at the values of an operand.
#pragma once

#include <cstdint>

namespace raddle {

enum class Storage : uint8_t {
  /// A load gives them.
  Plain,
  /// A load gives codes, and the scales apply to whole rows of a tile, or to long runs.
  Codes,
  /// Each is worked out alone. This serves any scales and any parts, slowly.
  Elements
};

/// A sum of FP8 products keeps about 14 bits. So each dot has this depth at most and starts from 0,
/// and the kernel adds its result to the sums in f32.
inline constexpr int64_t kFp8Depth = 128;

} // namespace raddle

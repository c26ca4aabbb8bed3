// Register layouts: which lane of a warp holds which element of a tile.
#pragma once

#include <cstdint>

namespace raddle::nvidia {

/// Four adjacent lanes share a row, so a warp covers 8 rows at a time. Along the row the four take
/// turns, each with `run` adjacent columns. A warp has 16 adjacent rows of a tile, or 32.
struct Layout {
  static constexpr int64_t kLanesAcross = 4, kLanesDown = 8;

  /// Where a thread's first element lies, if it holds `rows` rows. `m` is the arithmetic: an
  /// Emitter, or plain numbers in a test.
  template <typename M> auto firstRow(M &m, typename M::Value thread, int64_t rows) const {
    constexpr int64_t kLanes = kLanesAcross * kLanesDown;
    auto warpsFirst = m.mul(m.div(thread, kLanes), kLanesDown * rows);
    return m.add(warpsFirst, m.div(m.rem(thread, kLanes), kLanesAcross));
  }
  template <typename M> auto firstColumn(M &m, typename M::Value thread) const {
    return m.mul(m.rem(thread, kLanesAcross), run);
  }

  /// How far a thread's `n`th row, or its `n`th column, lies from its first.
  constexpr int64_t rowOffset(int64_t n) const { return kLanesDown * n; }
  constexpr int64_t columnOffset(int64_t n) const {
    return kLanesAcross * run * (n / run) + n % run;
  }

  int64_t run;
};

/// The layout of the sums of wgmma and mma, in which every computed tile is held. Each number is
/// the lane that holds that element:
///
///     column   0  1  2  3  4  5  6  7    8  9 10 11 ...
///     row 0    0  0  1  1  2  2  3  3    0  0  1  1
///     row 1    4  4  5  5  6  6  7  7    4  4  5  5
///     ...
///     row 7   28 28 29 29 30 30 31 31   28 28 29 29
///     row 8    0  0  1  1  2  2  3  3    0  0  1  1
///
/// A run of two 16-bit elements fills one register, so such a tile is a dot's first operand as it
/// stands.
inline constexpr Layout kSums = {.run = 2};

/// The layout in which 16-bit tiles go to and from global memory: a lane's run is one access of 16
/// bytes. `trade` in ConsumerMemory.cpp converts between this and `kSums`.
///
///     column   0..7  8..15  16..23  24..31   32..39 ...
///     row 0     0      1      2       3        0
///     row 1     4      5      6       7        4
inline constexpr Layout kPieces = {.run = 8};

} // namespace raddle::nvidia

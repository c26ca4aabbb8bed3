#include "Conversion/TileToGPU/Registers/Layout.h"

#include <gtest/gtest.h>

#include <set>

using namespace raddle::nvidia;

namespace {

struct Numbers {
  using Value = int64_t;
  static Value add(Value a, Value b) { return a + b; }
  static Value mul(Value a, Value b) { return a * b; }
  static Value div(Value a, Value b) { return a / b; }
  static Value rem(Value a, Value b) { return a % b; }
};

using Place = std::pair<int64_t, int64_t>;

Place placeOf(Layout layout, int64_t thread, int64_t rows, int64_t row, int64_t column) {
  Numbers m;
  return {layout.firstRow(m, thread, rows) + layout.rowOffset(row),
          layout.firstColumn(m, thread) + layout.columnOffset(column)};
}

TEST(Layout, HoldsEachElementOnce) {
  constexpr int64_t kThreads = 128, kColumns = 64;
  for (Layout layout : {kSums, kPieces}) {
    for (int64_t rows : {2, 4}) {
      std::set<Place> places;
      for (int64_t thread = 0; thread < kThreads; ++thread)
        for (int64_t i = 0; i < rows * kColumns / 4; ++i)
          places.insert(placeOf(layout, thread, rows, i % rows, i / rows));
      EXPECT_EQ(std::ssize(places), 32 * rows * kColumns);
      EXPECT_EQ(*places.begin(), Place(0, 0));
      EXPECT_EQ(*places.rbegin(), Place(32 * rows - 1, kColumns - 1));
    }
  }
}

// The PTX manual gives element `i` of a 16 x 8 block of mma's sums so.
TEST(Layout, IsThatOfTheTensorCores) {
  for (int64_t lane = 0; lane < 32; ++lane)
    for (int64_t i = 0; i < 4; ++i)
      EXPECT_EQ(placeOf(kSums, lane, 2, i / 2, i % 2),
                Place((lane >> 2) + (i >= 2 ? 8 : 0), lane % 4 * 2 + (i & 1)));
}

} // namespace

#include "Overlap.h"

#include <gtest/gtest.h>

#include <random>
#include <set>

using raddle::runtime::Footprint;

namespace {

struct Layout {
  explicit Layout(std::mt19937 &random) : address(1000 + 2 * static_cast<int64_t>(random() % 40)) {
    for (int axis = 0; axis < 3; ++axis) {
      sizes[axis] = static_cast<int64_t>(random() % 4);
      strides[axis] = static_cast<int64_t>(random() % 25) - 8;
    }
  }

  std::multiset<int64_t> elements() const {
    std::multiset<int64_t> all;
    for (int64_t i = 0; i < sizes[0]; ++i)
      for (int64_t j = 0; j < sizes[1]; ++j)
        for (int64_t k = 0; k < sizes[2]; ++k)
          all.insert(address + 2 * (i * strides[0] + j * strides[1] + k * strides[2]));
    return all;
  }

  Footprint footprint() const { return {address, 2, 3, sizes, strides}; }

  int64_t address, sizes[3] = {}, strides[3] = {};
};

TEST(Footprint, NeverMissesAnOverlap) {
  std::mt19937 random(1);
  int overlaps = 0;
  for (int trial = 0; trial < 50000; ++trial) {
    Layout a(random), b(random);
    std::multiset<int64_t> first = a.elements(), second = b.elements();
    for (int64_t element : first) {
      ASSERT_TRUE(first.count(element) == 1 || a.footprint().mayOverlapItself());
      ASSERT_TRUE(!second.contains(element) || a.footprint().mayOverlap(b.footprint()));
      overlaps += second.contains(element) ? 1 : 0;
    }
  }
  EXPECT_GT(overlaps, 1000);
}

TEST(Footprint, TellsInterleavedSlicesApart) {
  const int64_t sizes[] = {5, 8}, strides[] = {16, 1};
  Footprint left(0, 2, 2, sizes, strides);
  EXPECT_FALSE(left.mayOverlapItself());
  EXPECT_FALSE(left.mayOverlap({16, 2, 2, sizes, strides}));
  EXPECT_TRUE(left.mayOverlap({14, 2, 2, sizes, strides}));
}

} // namespace

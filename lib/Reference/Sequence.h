// What attention, its gradient and `top_keys` share.
#pragma once

#include "Reference/Ops.h"

#include <cmath>
#include <numeric>

namespace raddle::reference {

/// One sequence of a call.
struct Sequence {
  Sequence(const Sequences &in, int64_t b, Environment &values)
      : b(b), heads(values[in.q].shape[1]), firstRow(values.entry(in.qOffsets, b)),
        lq(values.entry(in.qOffsets, b + 1, lengthOf(values[in.q])) - firstRow),
        firstSlot(values.entry(in.kvOffsets, b, values.entry(in.starts, b))),
        lk(std::max<int64_t>(
            values.entry(in.kvOffsets, b + 1, values.entry(in.lengths, b, lengthOf(values[in.k]))) -
                firstSlot,
            0)),
        start(values.entry(in.start, b, lk - lq)), raggedKeys(in.kvOffsets) {}

  Pair pairOf(int64_t h, int64_t i, int64_t j) const {
    return {b, h, start + i, j, i, raggedKeys ? j : firstSlot + j, lk - lq, heads, firstRow};
  }

  int64_t b, heads, firstRow, lq, firstSlot, lk;
  Position start;
  bool raggedKeys;
};

inline int64_t countSequences(const Sequences &in, Environment &values) {
  return in.qOffsets ? values[in.qOffsets].shape[0] - 1 : values[in.q].shape[0];
}

inline double dot(llvm::ArrayRef<double> a, llvm::ArrayRef<double> b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

inline double scaleOf(mlir::Value given, const Array &q, Environment &values) {
  return given ? values[given].reals[0] : 1 / std::sqrt(static_cast<double>(q.shape.back()));
}

/// What the operands of `dropout`, if there are any, multiply a pair's weight by.
inline double keptShareOf(mlir::ValueRange dropout, const Pair &pair, Environment &values) {
  if (dropout.empty())
    return 1;
  auto mix = [](uint32_t x) {
    x = (x ^ x >> 16) * 0x7feb352dU;
    x = (x ^ x >> 15) * 0x846ca68bU;
    return x ^ x >> 16;
  };
  auto word = [](Position x) { return static_cast<uint32_t>(x); };
  double p = values[dropout[0]].reals[0];
  uint32_t low = word(values.entry(dropout[1], 0)), high = word(values.entry(dropout[1], 0) >> 32);
  uint32_t r = mix(mix(mix(mix(low) ^ word(pair.b)) ^ word(pair.h)) ^ word(pair.row));
  uint32_t y = (r ^ mix(high ^ word(pair.j))) * (mix(r ^ high) | 1);
  return (y ^ y >> 16) * 0x7feb352dU < std::floor(p * 0x1p32) ? 0 : 1 / (1 - p);
}

} // namespace raddle::reference

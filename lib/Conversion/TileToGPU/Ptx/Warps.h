// Threads, and the instructions that act on a warp or on a group of warps.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "Dialect/Tile/Transforms/Hardware.h"

namespace raddle::nvidia {

/// A run of the producer's warps that work together.
struct Team {
  int64_t firstWarp, warps;
};
/// The copiers are the rest of the producer's first group, and the wideners all of its second.
inline constexpr Team kCopiers = {1, 3}, kWideners = {4, 4};

inline constexpr unsigned kGlobalSpace = 1, kSharedSpace = 3;

/// Named barriers. At the first two, the consumers and the copiers wait until the rings are set up.
inline constexpr int64_t kStartBarrier = 0, kCopierStartBarrier = 1, kCopierBarrier = 2;
inline constexpr int64_t kFirstTurnBarrier = 3;
/// Halves take no turns. The first waits until what it last handed over is taken, and the second
/// until there is more.
inline constexpr int64_t kTakenBarrier = 3, kHandedBarrier = 4;
/// The consumers meet here before one of them signals.
inline constexpr int64_t kSignalBarrier = 6;
/// A kernel with local arrays has no rings.
inline constexpr int64_t kScanBarrier = 0;

mlir::Value threadIndex(Emitter &b);
mlir::Value blockCount(Emitter &b);
/// True in one lane of the warp.
mlir::Value electOne(Emitter &b);
mlir::Value inEveryLane(Emitter &b, mlir::Value condition);
/// Lane 0's value. It also tells ptxas that the result may live in a uniform register.
mlir::Value uniform(Emitter &b, mlir::Value value);
/// 0, which ptxas takes to differ by lane. What depends on it stays out of the uniform registers.
mlir::Value zeroOfEachLane(Emitter &b);
/// The value of lane `lane`, of 32 or 64 bits.
mlir::Value fromLane(Emitter &b, mlir::Value value, mlir::Value lane);
/// The value of the lane whose number differs from this one's by the bits of `distance`.
mlir::Value exchange(Emitter &b, mlir::Value value, int64_t distance);
/// The greatest of the lanes' signed integers, of 32 or 64 bits.
mlir::Value greatestOfWarp(Emitter &b, mlir::Value value);
/// Picks four of the eight bytes of two i32, each by a hex digit of `selector`. A digit from 8 up
/// gives that byte's sign in every bit.
mlir::Value pickBytes(Emitter &b, mlir::Value low, Term high, Term selector);
/// Four matrices of 8 x 8 units of two bytes, from shared memory. Each lane names one row, and gets
/// one word of each matrix: of a row, or if `transposed` of a column.
Values loadMatrices(Emitter &b, mlir::Value row, bool transposed = false);
/// The inverse of `loadMatrices` without `transposed`. It needs sm_90.
void storeMatrices(Emitter &b, mlir::Value row, mlir::ValueRange words);
/// Orders ordinary writes to shared memory before wgmma's reads, which a barrier alone does not.
void fenceForDots(Emitter &b);
void prefetchToL2(Emitter &b, mlir::Value address);
void synchronize(Emitter &b, Term barrier, int64_t threads);
/// Counts towards a barrier without waiting at it.
void arrive(Emitter &b, Term barrier, int64_t threads);

} // namespace raddle::nvidia

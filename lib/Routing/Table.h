// The router's choices for attention. README.md has the measurement behind each.
#pragma once

#include "raddle/Routing/Router.h"
#include "llvm/ADT/ArrayRef.h"
#include "llvm/Support/MathExtras.h"

namespace raddle {

/// The tilings for head dims up to `widest`.
struct Choice {
  int64_t widest;
  Tiling tiling;
  const char *why;
  /// Decode is bound by memory, which is fastest with few bytes in flight.
  Tiling split;
  Times times = {};
  /// The percent of its time that `tiling` takes with `guess`, or 0 if that does not pay.
  int64_t guessCost = 0;
  /// Small tiles, of which several blocks are resident. They serve sequences of up to `shortKeys`,
  /// and windows of up to `narrowKeys`.
  Tiling small = {};
  int64_t shortKeys = 0, narrowKeys = 0;
  /// For calls that guess, and have the rows to fill it.
  Tiling tall = {};
};

struct Table {
  llvm::ArrayRef<Choice> choices;
  /// For wider heads than those.
  Tiling composed;
  /// The work items that fill the target.
  int64_t fill;
  /// Whether the kernels have a producer, and so persistent blocks.
  bool producer = false;
  /// Whether the consumers compute tiles of k or v, which must then be as tall as those of q.
  bool square = false;
};

/// The shared memory of a tile's row of so many bytes.
inline int64_t inPanels(int64_t bytes) { return static_cast<int64_t>(llvm::alignTo(bytes, 128)); }

Table tableFor(const TargetInfo &target, const AttentionProblem &problem);

} // namespace raddle

// The router's choices for attention. docs/performance.md has the measurement behind each.
#pragma once

#include "raddle/Routing/Router.h"
#include "llvm/ADT/ArrayRef.h"

namespace raddle {

/// The tilings for head dims up to `widest`.
struct Choice {
  int64_t widest;
  Tiling tiling;
  const char *why;
  /// Decode is bound by memory, which is fastest with few bytes in flight.
  Tiling split;
  Times times = {};
  /// For many short sequences, if it has rows.
  Tiling brief = {};
};

struct Table {
  llvm::ArrayRef<Choice> choices;
  /// For wider heads than those.
  Tiling composed;
  /// The work items that fill the target.
  int64_t fill;
  /// Whether the kernels have a producer, and so persistent blocks.
  bool producer = false;
};

Table tableFor(const TargetInfo &target, ElementType computed);

} // namespace raddle

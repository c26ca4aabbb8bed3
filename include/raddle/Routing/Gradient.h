// The router for `raddle.attention_grad`.
#pragma once

#include "raddle/Routing/ElementType.h"
#include "raddle/Routing/Target.h"

namespace raddle {

/// See `#raddle.sweep`.
struct Sweep {
  int64_t own = 0, met = 0, stages = 2, depth = 0, width = 0, fill = 1, ahead = 0;
  bool prefetch = false, turns = false, apart = false, fused = false;
  int64_t last = 1;
};

struct Sweeps {
  Sweep byKeys, byQueries, byPairs;
};

struct GradientProblem {
  ElementType element = ElementType::F32;
  int64_t headDim = 0, valueDim = 0;
  /// Whether a step needs more registers than plain attention's: for a softcap, a score function, a
  /// bias, a mask's predicate or dropout.
  bool heavy = false;
  /// Whether q's gradient is wanted beside that of k, and scratch may hold it in f32.
  bool mayFuse = false;
  /// Whether its shares may be added in any order, and whether a mask makes items uneven.
  bool unordered = false, masked = false;
};

Sweeps routeGradient(const GradientProblem &problem, const TargetInfo &target);

} // namespace raddle

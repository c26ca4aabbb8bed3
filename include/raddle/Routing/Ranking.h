// The router for `raddle.top_keys`.
#pragma once

#include "raddle/Routing/ElementType.h"
#include "raddle/Routing/Storage.h"
#include "raddle/Routing/Target.h"

namespace raddle {

/// See `#raddle.ranking`.
struct Ranking {
  int64_t keys = 0, heads = 0, depth = 0, fill = 0, stages = 2;
  bool fp8 = false, wide = false;
  int64_t resident = 1;
};

struct RankingProblem {
  int64_t heads = 0, headDim = 0;
  /// The type of the values of q and k.
  ElementType element = ElementType::F32;
  Storage queryStorage = Storage::Plain, keyStorage = Storage::Plain;
  /// Whether the dots could take E4M3 codes as they are.
  bool suitsFp8 = false;
};

/// Without a cap, `top_keys` keeps this many bytes of scores, or those of one row.
inline constexpr int64_t kRankedBytes = int64_t{1} << 28;

Ranking routeRanking(const RankingProblem &problem, const TargetInfo &target);

} // namespace raddle

// The router: one pure function from a problem and a target to a plan.
#pragma once

#include "raddle/Routing/Target.h"

#include <optional>
#include <string>
#include <vector>

namespace raddle {

/// How the attention kernel is cut and scheduled; see `#raddle.plan`.
struct Tiling {
  int64_t rows = 0;
  int64_t keys = 0;
  int64_t stages = 1;
  bool prefetch = false;
  bool overlap = false;
  bool hold = false;
  bool turns = false;
  bool claim = false;
};

/// What is static about one attention op.
struct AttentionProblem {
  int64_t elementBytes = 0;
  int64_t headDim = 0;
  int64_t valueDim = 0;
  bool masked = false;
  /// A tiling that the user chose.
  std::optional<Tiling> forced;
};

struct AttentionPlan {
  std::string route;
  Tiling tiling;
  int64_t partitions = 1;
  /// The workspace that the op takes on the target that it was planned for.
  int64_t scratchBytes = 0;
  /// The bytes of the largest array that it writes to memory, its results aside.
  int64_t maxIntermediate = 0;
  std::vector<std::string> reasons;
};

/// Uneven work is sorted within groups of heads whose keys and values take this many bytes, so
/// that the items in flight share them through the L2.
inline constexpr int64_t kHeadGroupBytes = int64_t{24} << 20;

/// The columns of a tile that holds `dim` channels; the rest are zeros.
int64_t paddedChannels(int64_t dim);

/// Returns the plan, or why the target has none.
llvm::Expected<AttentionPlan> routeAttention(const AttentionProblem &problem, Target target);

} // namespace raddle

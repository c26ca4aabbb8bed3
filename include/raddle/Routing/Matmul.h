// The router's function for grouped matmuls.
#pragma once

#include "raddle/Routing/Target.h"

#include <optional>
#include <string>
#include <vector>

namespace raddle {

/// How the grouped matmul's kernel is cut and scheduled; see `#raddle.blocks`.
struct Blocks {
  int64_t rows = 0, columns = 0, depth = 0;
  int64_t stages = 2;
  bool swapped = false;
  bool once = false;
  int64_t upTo = 0;
};

/// The kernels of an op. A call takes the first that is for as many rows as it has, or else the
/// last.
using MatmulCases = std::vector<Blocks>;

constexpr size_t kMostFewPlans = 32;

struct MatmulProblem {
  int64_t elementBytes = 0;
  int64_t experts = 0, columns = 0;
  std::optional<int64_t> rows;
  bool gathers = false, activates = false;
  /// Whether a gate's columns alternate with the others.
  bool interleaved = false;
  MatmulCases given;
};

struct MatmulPlan {
  std::string route;
  MatmulCases cases;
  std::vector<std::string> reasons;
};

/// An expert's blocks of rows are taken in even bands of at most this many, down each column of a
/// band in turn, so that the items in flight share both operands through the L2.
inline constexpr int64_t kMostBandBlocks = 20;

MatmulPlan routeMatmul(const MatmulProblem &problem, Target target);

} // namespace raddle

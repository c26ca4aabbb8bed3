// The router's function for grouped matmuls.
#pragma once

#include "raddle/Routing/ElementType.h"
#include "raddle/Routing/Storage.h"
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
  bool fp8 = false;
  int64_t slice = 0, resident = 1;
  bool dealt = false, staged = false, follows = false;
};

/// The kernels of an op. A call takes the first that is for as many rows as it has, or else the
/// last.
using MatmulCases = std::vector<Blocks>;

constexpr size_t kMostFewPlans = 32;

struct MatmulProblem {
  /// The type of the dot's operands, which picks the router's table.
  ElementType computed() const;

  /// The width of x. Unless it is 0 or agrees with `element`, both arrays are floats of this width.
  int64_t elementBytes = 0;
  int64_t experts = 0, columns = 0;
  std::optional<int64_t> rows;
  bool gathers = false, activates = false;
  /// Whether a gate's columns alternate with the others.
  bool interleaved = false;
  MatmulCases given;
  std::optional<ElementType> element = std::nullopt;
  bool gated = false;
  Storage weights = Storage::Plain;
  /// If every part of the weights comes in tiles of codes, the most bits of one. Otherwise 0.
  int64_t codeBits = 0;
  /// Whether the dots could take E4M3 codes as they are.
  bool suitsFp8 = false;
  /// Whether the weights' codes could be widened in the order of `dealt`.
  bool suitsDealing = false;
  /// K, or 0 if it is not known.
  int64_t depth = 0;
  /// Whether a row's bits must not depend on the other rows, or on their number.
  bool invariant = false;
  /// Whether x is the result of another grouped matmul.
  bool isSecond = false;
  /// Whether each row is multiplied by its weight from the router.
  bool weighs = false;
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
MatmulPlan routeMatmul(const MatmulProblem &problem, const TargetInfo &target);

/// The tiles of a product of two plain arrays, or of batches of them, of any sizes.
Blocks routeProduct(ElementType type, std::optional<int64_t> columns, const TargetInfo &target);

} // namespace raddle

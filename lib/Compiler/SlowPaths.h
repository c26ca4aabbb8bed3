// What makes an op slower than it need be. docs/slow.md lists the names.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"
#include "raddle/Routing/Gradient.h"
#include "raddle/Routing/Matmul.h"
#include "raddle/Routing/Ranking.h"
#include "raddle/Routing/Router.h"

namespace raddle {

struct SlowPath {
  llvm::StringRef name;
  std::string cause, remedy;
};
using SlowPaths = std::vector<SlowPath>;

/// Those that depend on a call's sizes are found only if the op's types have them.
SlowPaths slowPathsOf(AttentionOp op, const AttentionPlan &plan, const TargetInfo &target);
SlowPaths slowPathsOf(AttentionGradOp op, const Sweeps &plan, const TargetInfo &target);
SlowPaths slowPathsOf(TopKeysOp op, const Ranking &plan, const TargetInfo &target);
SlowPaths slowPathsOf(GroupedMatmulOp op, const MatmulPlan &plan, const TargetInfo &target);

} // namespace raddle

#include "mlir/IR/BuiltinOps.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_ROUTE
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

FailureOr<AttentionPlan> planFor(AttentionOp op, Target target) {
  AttentionProblem problem;
  problem.elementBytes = op.getQ().getType().getElementTypeBitWidth() / 8;
  problem.headDim = op.getQ().getType().getDimSize(AttentionOp::kChannel);
  problem.valueDim = op.getV().getType().getDimSize(AttentionOp::kChannel);
  problem.masked = static_cast<bool>(op.getMask());
  if (PlanAttr given = op.getPlanAttr())
    problem.forced =
        Tiling{given.getRows(),    given.getKeys(), given.getStages(), given.getPrefetch(),
               given.getOverlap(), given.getHold(), given.getTurns(),  given.getClaim()};
  llvm::Expected<AttentionPlan> plan = routeAttention(problem, target);
  if (!plan)
    return op.emitError(llvm::toString(plan.takeError()));
  return *plan;
}

namespace {
struct Route final : impl::RouteBase<Route> {
  using Base::Base;

  void runOnOperation() override {
    llvm::Expected<Target> parsed = parseTarget(target);
    if (!parsed) {
      emitError(getOperation().getLoc(), llvm::toString(parsed.takeError()));
      return signalPassFailure();
    }
    getOperation().walk([&](AttentionOp op) {
      std::optional<AttentionPlan> plan = planFor(op, *parsed);
      if (!plan)
        return signalPassFailure();
      const Tiling &t = plan->tiling;
      op.setPlanAttr(PlanAttr::get(&getContext(), t.rows, t.keys, t.stages, t.prefetch, t.overlap,
                                   t.hold, t.turns, t.claim));
    });
  }
};
} // namespace
} // namespace raddle

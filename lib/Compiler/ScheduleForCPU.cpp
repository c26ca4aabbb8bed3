#include "Compiler/Scheduling.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Compiler/Pipelines.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;
using raddle::tile::KernelOp;

namespace raddle {
#define GEN_PASS_DEF_SCHEDULEFORCPU
#include "raddle/Compiler/Passes.h.inc"

namespace {
struct ScheduleForCPU final : impl::ScheduleForCPUBase<ScheduleForCPU> {
  using Base::Base;

  /// Runs `passes` on a copy beside `kernel`. If they fail, gives null and their `reason`.
  OwningOpRef<KernelOp> attempt(OpPassManager &passes, KernelOp kernel, std::string &reason) {
    ScopedDiagnosticHandler errors(&getContext(), [&](Diagnostic &diagnostic) {
      if (diagnostic.getSeverity() != DiagnosticSeverity::Error)
        return failure();
      reason = diagnostic.str();
      return success();
    });
    OwningOpRef<KernelOp> copy = cast<KernelOp>(OpBuilder(kernel).clone(*kernel));
    return succeeded(runPipeline(passes, *copy)) ? std::move(copy) : nullptr;
  }

  void runOnOperation() override {
    if (target != nameOf(Target::Sm90a) && target != nameOf(Target::Sm80)) {
      getOperation().emitError("the target must be sm_90a or sm_80, got '") << target << "'";
      return signalPassFailure();
    }
    OpPassManager sequential(KernelOp::getOperationName()), split(KernelOp::getOperationName());
    scheduleSequentially(sequential, llvm::cantFail(parseTarget(target)));
    split.addPass(tile::createSplitRoles());
    for (KernelOp kernel : llvm::to_vector(getOperation().getOps<KernelOp>())) {
      std::string reason;
      OwningOpRef<KernelOp> scheduled = attempt(sequential, kernel, reason);
      // The roles are split only for that pass's checks: the passes before it move loads past
      // stores, and leave it to refuse the kernels in which that matters.
      if (scheduled && (!tile::hasRings(*scheduled) || attempt(split, *scheduled, reason)))
        kernel.getRegion().takeBody(scheduled->getRegion());
      else
        emitRemark(kernel.getLoc()) << "@" << kernel.getName() << " stays unscheduled: " << reason;
    }
  }
};
} // namespace
} // namespace raddle

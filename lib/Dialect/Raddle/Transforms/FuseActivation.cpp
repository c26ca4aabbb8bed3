#include "mlir/IR/BuiltinOps.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_FUSEACTIVATION
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

namespace {
struct FuseActivation final : impl::FuseActivationBase<FuseActivation> {
  void runOnOperation() override {
    getOperation().walk([](MoeActivateOp activate) {
      // A plan that was written by hand is for the op as it stands.
      auto matmul = activate.getX().getDefiningOp<GroupedMatmulOp>();
      if (!matmul || !matmul->hasOneUse() || matmul.getActivation() || matmul.getPlan())
        return;
      // The activation may be defined between the two.
      matmul->moveBefore(activate);
      matmul.getActivationMutable().assign(activate.getActivation());
      matmul.setGateAttr(activate.getGateAttr());
      matmul.getOut().setType(activate.getType());
      activate.replaceAllUsesWith(matmul.getOut());
      activate.erase();
    });
  }
};
} // namespace
} // namespace raddle

#include "mlir/IR/BuiltinOps.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_FUSEDISPATCH
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

namespace {
struct FuseDispatch final : impl::FuseDispatchBase<FuseDispatch> {
  void runOnOperation() override {
    getOperation().walk([](MoeDispatchOp dispatch) {
      for (OpOperand &use : llvm::make_early_inc_range(dispatch->getUses())) {
        auto matmul = dyn_cast<GroupedMatmulOp>(use.getOwner());
        if (!matmul || &use != &matmul.getXMutable() || matmul.getGather() ||
            matmul.getBias() == dispatch.getRows())
          continue;
        use.set(dispatch.getX());
        matmul.getGatherMutable().assign(dispatch.getTokens());
        matmul.getWeighMutable().assign(dispatch.getWeigh());
      }
      if (dispatch->use_empty())
        dispatch.erase();
    });
  }
};
} // namespace
} // namespace raddle

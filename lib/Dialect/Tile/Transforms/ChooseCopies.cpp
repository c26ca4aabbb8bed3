#include "Dialect/Tile/Transforms/Allocation.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "raddle/Routing/Target.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_CHOOSECOPIES
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

Copier bestCopier(PushOp push) {
  if (push->getParentOfType<ConsumersOp>())
    return Copier::Consumers;
  auto rows = push.getView().getDefiningOp<RowsOp>();
  bool scattered =
      rows && (rows.getFold() || (rows.getTable() && !tmaTakesPages(rows.getPageSize())));
  return scattered || cast<ViewType>(rootView(push.getView()).getType()).isStrided()
             ? Copier::Copiers
             : Copier::Tma;
}

void chooseCopies(KernelOp kernel) {
  kernel.walk([](PushOp push) { push.setBy(push.getBy().value_or(bestCopier(push))); });
}

namespace {
struct ChooseCopies final : impl::ChooseCopiesBase<ChooseCopies> {
  void runOnOperation() override {
    if (failed(requireRoles(getOperation())))
      return signalPassFailure();
    chooseCopies(getOperation());
  }
};
} // namespace
} // namespace raddle::tile

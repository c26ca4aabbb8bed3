#include "mlir/IR/BuiltinOps.h"
#include "mlir/Interfaces/FunctionInterfaces.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"

using namespace mlir;

namespace raddle {
#define GEN_PASS_DEF_SPECIALIZELAYOUTS
#include "raddle/Dialect/Raddle/Transforms/Passes.h.inc"

static LogicalResult specialize(FunctionOpInterface graph) {
  // Only views make a cache, and their own strides mean nothing.
  for (BlockArgument argument : graph.getArguments()) {
    auto cache = dyn_cast<CacheType>(argument.getType());
    if (!cache)
      continue;

    auto strides = llvm::map_to_vector(
        cache.getStrides(), [&](const Stride &stride) { return stride.fold(cache.getShape()); });
    if (!isStrided(argument))
      strides.back() = Stride();
    argument.setType(
        CacheType::get(graph.getContext(), cache.getShape(), cache.getElementType(), strides));
  }
  graph.setType(graph.cloneTypeWith(graph.front().getArgumentTypes(), graph.getResultTypes()));
  return success();
}

namespace {
struct SpecializeLayouts final : impl::SpecializeLayoutsBase<SpecializeLayouts> {
  void runOnOperation() override {
    for (auto graph : getOperation().getOps<FunctionOpInterface>()) {
      if (llvm::any_of(graph.getResultTypes(), llvm::IsaPred<CacheType>)) {
        graph.emitError("a cache is written in place, and cannot be a result");
        return signalPassFailure();
      }
      if (!graph.isExternal() && failed(specialize(graph)))
        return signalPassFailure();
    }
  }
};
} // namespace
} // namespace raddle

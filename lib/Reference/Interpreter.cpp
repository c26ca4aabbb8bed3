#include "Reference/Ops.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace raddle::reference {

llvm::Expected<std::vector<Array>> evaluate(func::FuncOp graph, ArrayRef<Array> inputs) {
  Environment values;
  for (auto [argument, input] : llvm::zip(graph.getArguments(), inputs))
    values[argument] = input;
  std::vector<Array> results;
  for (Operation &op : graph.getOps()) {
    bool known = true;
    llvm::TypeSwitch<Operation *>(&op)
        .Case<AttentionOp, MergeOp, RopeOp, AppendOp, CopyOp, BlockTableOp, BuildMaskOp, MoeRouteOp,
              MoeSortOp, MoeDispatchOp, GroupedMatmulOp, MoeActivateOp, MoeCombineOp>(
            [&](auto ours) { run(ours, values); })
        .Case([&](func::ReturnOp) {
          for (Value result : op.getOperands())
            results.push_back(values[result]);
        })
        .Default([&](Operation *) {
          known = (isa_and_nonnull<RaddleDialect>(op.getDialect()) && makesFunction(&op)) ||
                  runUpstream(&op, values);
        });
    if (!known)
      return llvm::createStringError("the reference interpreter runs graphs, but '" +
                                     graph.getName() + "' holds '" + op.getName().getStringRef() +
                                     "'");
  }
  for (Value argument : graph.getArguments())
    if (llvm::any_of(argument.getUsers(), [&](Operation *user) {
          return hasEffect<MemoryEffects::Write>(user, argument);
        }))
      results.push_back(values[argument]);
  return results;
}

} // namespace raddle::reference

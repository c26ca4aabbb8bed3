#include "Reference/Ops.h"

#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;

namespace raddle::reference {

llvm::Expected<std::vector<Array>> evaluate(func::FuncOp graph, ArrayRef<Array> inputs) {
  Environment values;
  for (auto [argument, input] : llvm::zip(graph.getArguments(), inputs))
    values[argument] = input;
  std::vector<Array> results;
  for (Operation &op : graph.getOps()) {
    // A view is read when it is used, after the writes before that.
    if (standsForParts(&op))
      continue;
    for (Value operand : op.getOperands())
      refresh(operand, values);
    bool known = true;
    llvm::TypeSwitch<Operation *>(&op)
        .Case<AttentionOp, AttentionGradOp, TopKeysOp, MergeOp, RopeOp, AppendOp, CopyOp,
              CopySlotsOp, BlockTableOp, BuildMaskOp, MoeRouteOp, MoeSortOp, MoeDispatchOp,
              GroupedMatmulOp, MoeActivateOp, MoeCombineOp, QuantizeOp, DequantizeOp>(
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
    if (!writersOf(argument).empty())
      results.push_back(values[argument]);
  return results;
}

} // namespace raddle::reference

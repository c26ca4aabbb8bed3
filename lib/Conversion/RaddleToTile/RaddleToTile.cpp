// Turns a graph on tensors into a host function on views.
#include "Conversion/RaddleToTile/Host.h"
#include "Conversion/RaddleToTile/Signature.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Conversion/Passes.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
#define GEN_PASS_DEF_CONVERTRADDLETOTILE
#include "raddle/Conversion/Passes.h.inc"

namespace {

bool isGraph(func::FuncOp function) {
  return function.getNumResults() != 0 ||
         llvm::any_of(function.getArgumentTypes(),
                      llvm::IsaPred<TensorType, CacheType, MaskType, ScoreType, ActivationType>);
}

LogicalResult checkBuiltMask(BuildMaskOp op) {
  if (!dependsOnPositionsAlone(op.getMask()))
    return op.emitOpError("a built mask must depend on positions alone, and not on the sequence, "
                          "the head or the row");
  for (int64_t axis : dynamicAxes(op))
    if (!isa<BlockArgument>(op->getOperand(1 + axis)) &&
        llvm::any_of(op->getUsers(), llvm::IsaPred<func::ReturnOp>))
      return op.emitOpError("is returned, so a size that is a constant must be static in its type");
  return Formula::ofMask(op.getMask(), op.getContext()).checkSize(op);
}

LogicalResult checkGraph(func::FuncOp graph) {
  if (!graph.getBody().hasOneBlock())
    return graph.emitError("a graph must have a body of one block");
  if (!llvm::all_of(graph.getArguments(), hostType))
    return failure();
  for (Operation &op : graph.getOps()) {
    bool scalar = isa<arith::ConstantOp>(op) && op.getResult(0).getType().isIntOrFloat();
    if (!scalar && !isa<func::ReturnOp>(op) && !isa_and_nonnull<RaddleDialect>(op.getDialect()))
      return op.emitError("'") << op.getName()
                               << "' is not supported in a graph, which may hold raddle ops and "
                                  "scalar constants";
    for (Value result : op.getResults())
      if (isa<TensorType>(result.getType()) && !hostType(result))
        return failure();
    if (isa<ActivationOp>(op) && failed(Formula::ofActivation(op.getResult(0)).checkSize(&op)))
      return failure();
    if (auto built = dyn_cast<BuildMaskOp>(op); built && failed(checkBuiltMask(built)))
      return failure();
    auto attention = dyn_cast<AttentionOp>(op);
    auto matmul = dyn_cast<GroupedMatmulOp>(op);
    if ((attention && !attention.getPlan() && !attention.getSplit()) ||
        (matmul && !matmul.getPlan()))
      return op.emitError("has no plan; run -raddle-route first");
  }
  Operation *end = graph.front().getTerminator();
  DenseSet<Value> seen;
  for (OpOperand &result : end->getOpOperands()) {
    if (!result.get().getDefiningOp() || !isa<TensorType>(result.get().getType()) ||
        !seen.insert(result.get()).second)
      return end->emitError("result ")
             << result.getOperandNumber() << " must be a tensor that an op computes, returned once";
    for (int64_t axis : dynamicAxes(result.get()))
      if (sizeSource(result.get(), axis).factor != 1)
        return end->emitError("result ") << result.getOperandNumber()
                                         << " has a row for each choice of each token, so the "
                                            "number of tokens must be static";
  }
  return success();
}

/// Gives a result that the graph does not return an array in the workspace.
void placeResult(Value result, Host &host) {
  bool unusedLse = isa<AttentionOp, MergeOp>(result.getDefiningOp()) &&
                   cast<OpResult>(result).getResultNumber() == 1 && result.use_empty();
  if (host.viewOf(result) || unusedLse || !isa<TensorType>(result.getType()))
    return;
  Values sizes;
  for (int64_t axis : dynamicAxes(result)) {
    auto [source, sourceAxis, factor] = sizeSource(result, axis);
    Value own = host.viewOf(source);
    sizes.push_back(host.mul(
        isa<ViewType>(own.getType()) ? host.size(own, sourceAxis) : host.max(own, -1), factor));
  }
  auto type = cast<ShapedType>(result.getType());
  bool aligned = isa<MoeDispatchOp, GroupedMatmulOp, MoeActivateOp>(result.getDefiningOp());
  host.views.map(result,
                 host.scratch("result", type.getShape(), type.getElementType(), sizes, aligned));
}

void lowerGraph(func::FuncOp graph, SymbolTable &symbols) {
  func::FuncOp function = declareHost(graph);
  Host host(function.front(), symbols);
  host.views.map(parametersOf(graph), function.getArguments());
  for (Operation &op : graph.getOps()) {
    host.setLoc(op.getLoc());
    for (Value result : op.getResults())
      placeResult(result, host);
    llvm::TypeSwitch<Operation *>(&op)
        .Case<AttentionOp, MergeOp, RopeOp, AppendOp, CopyOp, BuildMaskOp, MoeRouteOp, MoeSortOp,
              MoeDispatchOp, GroupedMatmulOp, MoeActivateOp, MoeCombineOp>(
            [&](auto ours) { lower(ours, host); })
        .Case([&](arith::ConstantOp) { host.clone(op, host.views); });
  }
  host.make<func::ReturnOp>();
}

struct ConvertRaddleToTile final : impl::ConvertRaddleToTileBase<ConvertRaddleToTile> {
  void runOnOperation() override {
    SymbolTable symbols(getOperation());
    auto graphs = llvm::filter_to_vector(getOperation().getOps<func::FuncOp>(), isGraph);
    for (func::FuncOp graph : graphs)
      if (failed(checkGraph(graph)))
        return signalPassFailure();
    for (func::FuncOp graph : graphs)
      lowerGraph(graph, symbols);
    // Until now the graphs kept their names from being given to a kernel.
    for (func::FuncOp graph : graphs)
      graph.erase();
  }
};

} // namespace
} // namespace raddle

// Turns a graph on tensors into a host function on views.
#include "Conversion/RaddleToTile/Experts/EarlyCodes.h"
#include "Conversion/RaddleToTile/Experts/EarlyWeights.h"
#include "Conversion/RaddleToTile/Experts/Overlap.h"
#include "Conversion/RaddleToTile/Host.h"
#include "Conversion/RaddleToTile/Signature.h"
#include "Conversion/RaddleToTile/Sizes.h"
#include "Conversion/RaddleToTile/Upstream/Constants.h"
#include "Conversion/RaddleToTile/Upstream/Structured.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Conversion/Passes.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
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

/// Bytes mean something only as codes or their scales.
LogicalResult checkBytes(Operation &op) {
  auto holdsBytes = [](Type type) {
    return isa<ShapedType>(type) && isByte(getElementTypeOrSelf(type));
  };
  if (isa<QuantizedOp, QuantizeOp, CopySlotsOp, func::ReturnOp, tensor::DimOp>(op) || isView(&op) ||
      (llvm::none_of(op.getOperandTypes(), holdsBytes) &&
       llvm::none_of(op.getResultTypes(), holdsBytes)))
    return success();
  return op.emitOpError("cannot work on an array of bytes; codes must be in a raddle.quantized");
}

LogicalResult checkGraph(func::FuncOp graph) {
  if (!graph.getBody().hasOneBlock())
    return graph.emitError("a graph must have a body of one block");
  if (!llvm::all_of(graph.getArguments(), hostType))
    return failure();
  for (Operation &op : graph.getOps()) {
    if (failed(checkBytes(op)))
      return failure();
    auto structured = dyn_cast<linalg::LinalgOp>(op);
    if (structured && !isView(&op) && failed(checkStructured(structured)))
      return failure();
    if (auto constant = dyn_cast<arith::ConstantOp>(op);
        constant && isa<TensorType>(constant.getType())) {
      if (!hostType(constant) || failed(checkConstant(constant)))
        return failure();
      continue;
    }
    if (!structured && !isGraphScalar(&op) && !isView(&op) &&
        !isa<func::ReturnOp, tensor::EmptyOp, cf::AssertOp>(op) &&
        !isa_and_nonnull<RaddleDialect>(op.getDialect()))
      return op.emitError("'")
             << op.getName()
             << "' is not supported in a graph, which may hold raddle ops, structured linalg ops, "
                "reshapes, constants, assertions and scalar arithmetic";
    for (Value result : op.getResults())
      if (isa<TensorType>(result.getType()) && !hostType(result))
        return failure();
    if (isa<ActivationOp>(op) && failed(Formula::ofActivation(op.getResult(0)).checkSize(&op)))
      return failure();
    if (auto built = dyn_cast<BuildMaskOp>(op); built && failed(checkBuiltMask(built)))
      return failure();
    auto attention = dyn_cast<AttentionOp>(op);
    if (isa<AttentionOp, AttentionGradOp, TopKeysOp, GroupedMatmulOp>(op) &&
        !op.getInherentAttr("plan").value_or(nullptr) && !(attention && attention.getSplit()))
      return op.emitError("has no plan; run -raddle-route first");
  }
  Operation *end = graph.front().getTerminator();
  DenseSet<Value> seen;
  for (OpOperand &result : end->getOpOperands()) {
    if (!result.get().getDefiningOp() || isView(result.get().getDefiningOp()) ||
        result.get().getDefiningOp<arith::ConstantOp>() ||
        !isa<TensorType>(result.get().getType()) || !seen.insert(result.get()).second)
      return end->emitError("result ")
             << result.getOperandNumber() << " must be a tensor that an op computes, returned once";
    for (int64_t axis : dynamicAxes(result.get()))
      if (SizeSource from = sizeSource(result.get(), axis);
          from.factor != from.divisor || !isa<BlockArgument>(from.source))
        return end->emitError("result ")
               << result.getOperandNumber() << "'s axis " << axis
               << " is dynamic, so it must have the size of an argument's axis; a row for each "
                  "choice of each token needs a static number of tokens";
  }
  return success();
}

/// Whether some op reads the memory of an op's result.
bool isNeeded(Value result) {
  if (isa<AttentionOp, MergeOp>(result.getDefiningOp()))
    return cast<OpResult>(result).getResultNumber() == 0 || !result.use_empty();
  return !isa<tensor::EmptyOp, linalg::FillOp>(result.getDefiningOp()) ||
         llvm::any_of(result.getUses(), readsMemory);
}

/// Gives a result that the graph does not return an array in the workspace, or else null.
Value placeResult(Value result, Host &host) {
  if (host.viewOf(result) || !isa<TensorType>(result.getType()) || isView(result.getDefiningOp()) ||
      standsForParts(result.getDefiningOp()) || result.getDefiningOp<arith::ConstantOp>() ||
      !isNeeded(result))
    return nullptr;
  auto sizes = llvm::map_to_vector(dynamicAxes(result),
                                   [&](int64_t axis) { return host.sizeOf(result, axis); });
  auto type = cast<ShapedType>(result.getType());
  bool aligned = isa<MoeDispatchOp, GroupedMatmulOp, MoeActivateOp, QuantizeOp, DequantizeOp,
                     linalg::LinalgOp>(result.getDefiningOp());
  host.views.map(result,
                 host.scratch("result", type.getShape(), type.getElementType(), sizes, aligned));
  return host.temporaries.pop_back_val();
}

/// For each value, the last op that reads it: itself, or through a view, a mask or the like.
DenseMap<Value, Operation *> lastUses(Block &block) {
  DenseMap<Value, Operation *> last;
  for (Operation &op : llvm::reverse(block)) {
    for (Value result : op.getResults()) {
      Operation *latest = &op;
      for (OpOperand &use : result.getUses()) {
        if (!readsMemory(use))
          continue;
        Operation *user = block.findAncestorOpInBlock(*use.getOwner());
        if (isView(user) || standsForParts(user) || makesFunction(user))
          user = last[user->getResult(0)];
        latest = latest->isBeforeInBlock(user) ? user : latest;
      }
      last[result] = latest;
    }
  }
  // A matmul that applies weights reads more than its operands.
  for (GroupedMatmulOp matmul : block.getOps<GroupedMatmulOp>())
    for (Value array : earlyWeightsOf(matmul))
      if (Operation *latest = last.lookup(array); latest && latest->isBeforeInBlock(matmul))
        last[array] = matmul;
  return last;
}

void lowerOp(Operation *op, Host &host) {
  if (isView(op))
    return lowerView(op, host);
  if (isGraphScalar(op))
    return lowerScalar(op, host);
  if (makesFunction(op) || standsForParts(op) || isa<tensor::EmptyOp>(op))
    return;
  llvm::TypeSwitch<Operation *>(op)
      .Case<AttentionOp, AttentionGradOp, TopKeysOp, MergeOp, RopeOp, AppendOp, CopyOp, CopySlotsOp,
            BlockTableOp, BuildMaskOp, MoeRouteOp, MoeSortOp, MoeDispatchOp, GroupedMatmulOp,
            MoeActivateOp, MoeCombineOp, QuantizeOp, DequantizeOp, arith::ConstantOp, cf::AssertOp,
            linalg::LinalgOp>([&](auto known) { lower(known, host); })
      .Default([](Operation *other) {
        llvm::reportFatalInternalError(other->getName().getStringRef() + " has no lowering");
      });
}

void lowerGraph(func::FuncOp graph, SymbolTable &symbols) {
  // The weights and their sort are sure to be ready only at the combine.
  for (MoeCombineOp combine : graph.getOps<MoeCombineOp>())
    if (GroupedMatmulOp matmul = weighingMatmulOf(combine))
      matmul->moveBefore(combine);
  func::FuncOp function = declareHost(graph);
  Host host(function.front(), symbols);
  host.views.map(parametersOf(graph), function.getArguments());
  DenseMap<Value, Operation *> last = lastUses(graph.front());
  DenseMap<Operation *, Values> endingWith;
  for (Operation &op : graph.front().without_terminator()) {
    host.setLoc(op.getLoc());
    Values written = op.getResults();
    if (QuantizeOp early = earlyCodesOf(dyn_cast<GroupedMatmulOp>(op)))
      llvm::append_range(written, early.getResults());
    // The second matmul writes while the first still runs, so it cannot take that one's scratch.
    if (GroupedMatmulOp second = followerOf(dyn_cast<GroupedMatmulOp>(op)))
      written.push_back(second);
    if (GroupedMatmulOp first = leaderOf(dyn_cast<MoeSortOp>(op)))
      endingWith[followerOf(first)].append(placeProgress(host, first));
    for (Value result : written)
      if (Value array = placeResult(result, host))
        endingWith[last[result]].push_back(array);
    lowerOp(&op, host);
    for (Value array : llvm::concat<Value>(endingWith[&op], host.temporaries))
      if (!isa<func::ReturnOp>(op.getNextNode()))
        host.make<FreeOp>(array);
    host.temporaries.clear();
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

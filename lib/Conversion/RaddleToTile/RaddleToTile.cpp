// Turns a graph on tensors into a host function on views.
#include "Conversion/RaddleToTile/Attention.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Conversion/Passes.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
#define GEN_PASS_DEF_CONVERTRADDLETOTILE
#include "raddle/Conversion/Passes.h.inc"

namespace {

bool isGraph(func::FuncOp function) {
  return function.getNumResults() != 0 ||
         llvm::any_of(function.getArgumentTypes(), llvm::IsaPred<TensorType, MaskType>);
}

/// The view that stands for a tensor, or a scalar's own type. Null after an error.
Type hostType(Value value) {
  Type type = value.getType();
  auto error = [&] { return emitError(value.getLoc()); };
  if (auto tensor = dyn_cast<RankedTensorType>(type))
    return ViewType::getChecked(error, type.getContext(), tensor.getShape(),
                                tensor.getElementType());
  if (type.isF32() || type.isSignlessInteger(64))
    return type;
  error() << "a graph's argument must be a ranked tensor, an f32 or an i64, got " << type;
  return nullptr;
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
    if (auto attention = dyn_cast<AttentionOp>(op);
        attention && !attention.getPlan() && !attention.getSplit())
      return op.emitError("has no plan; run -raddle-route first");
  }
  Operation *end = graph.front().getTerminator();
  DenseSet<Value> seen;
  for (OpOperand &result : end->getOpOperands())
    if (!result.get().getDefiningOp<AttentionOp>() || !seen.insert(result.get()).second)
      return end->emitError("result ")
             << result.getOperandNumber() << " must be a tensor that an op computes, returned once";
  return success();
}

/// The argument that gives `tensor` its dynamic sizes, which attention takes from its queries.
BlockArgument sizeSource(Value tensor) {
  while (auto attention = tensor.getDefiningOp<AttentionOp>())
    tensor = attention.getQ();
  return cast<BlockArgument>(tensor);
}

SmallVector<int64_t> dynamicAxes(Value tensor) {
  auto type = cast<RankedTensorType>(tensor.getType());
  return llvm::filter_to_vector(llvm::seq(type.getRank()),
                                [&](int64_t axis) { return type.isDynamicDim(axis); });
}

/// Makes the host function's signature, and maps the graph's arguments and results into it.
func::FuncOp declareHost(func::FuncOp graph, IRMapping &views) {
  Values parameters(graph.getArguments());
  llvm::append_range(parameters, graph.front().getTerminator()->getOperands());
  OpBuilder builder(graph);
  auto host =
      func::FuncOp::create(builder, graph.getLoc(), graph.getName(),
                           builder.getFunctionType(llvm::map_to_vector(parameters, hostType), {}));
  host.addEntryBlock();
  views.map(parameters, host.getArguments());
  unsigned inputs = graph.getNumArguments();
  for (unsigned i = 0; i < parameters.size(); ++i) {
    auto name = i < inputs ? graph.getArgAttrOfType<StringAttr>(i, kNameAttr)
                           : graph.getResultAttrOfType<StringAttr>(i - inputs, kNameAttr);
    if (name) {
      host.setArgAttr(i, kNameAttr, name);
      host.getArgument(i).setLoc(NameLoc::get(name, parameters[i].getLoc()));
    }
    if (i < inputs)
      continue;
    SmallVector<Attribute> sizes;
    for (int64_t axis : dynamicAxes(parameters[i]))
      sizes.push_back(builder.getI64ArrayAttr({sizeSource(parameters[i]).getArgNumber(), axis}));
    host.setArgAttr(i, kOutputAttr, builder.getArrayAttr(sizes));
  }
  return host;
}

void lowerGraph(func::FuncOp graph, SymbolTable &symbols) {
  IRMapping views;
  func::FuncOp host = declareHost(graph, views);
  auto builder = TileBuilder(graph.getLoc(), graph.getContext());
  builder.setInsertionPointToStart(&host.front());
  for (Operation &op : graph.getOps()) {
    builder.setLoc(op.getLoc());
    if (isa<arith::ConstantOp>(op))
      builder.clone(op, views);
    auto attention = dyn_cast<AttentionOp>(op);
    if (!attention)
      continue;
    for (Value result : op.getResults()) {
      if (views.contains(result) || (result == attention.getLse() && result.use_empty()))
        continue;
      Values sizes;
      for (int64_t axis : dynamicAxes(result))
        sizes.push_back(builder.dim(views.lookup(sizeSource(result)), axis));
      views.map(result, builder.make<ScratchOp>(hostType(result), sizes).getView());
    }
    lowerAttention(attention, views, builder, symbols);
  }
  builder.make<func::ReturnOp>();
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

#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_SPLITROLES
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

static bool isTile(Value value) { return heldTile(value.getType()) != nullptr; }

/// Copies `op` without its tiles: a loop or branch keeps its scalars, and other ops on tiles go.
static void copyForProducer(Operation &op, OpBuilder &builder, IRMapping &mapping) {
  bool structural = isa<ForWorkOp, StreamOp, scf::IfOp, YieldOp, scf::YieldOp>(op);
  if (!structural) {
    if (!touchesTiles(&op) && !isa<TakeTurnOp, PassTurnOp, FaultOp, WriteOp>(op))
      builder.clone(op, mapping);
    return;
  }
  OperationState state(op.getLoc(), op.getName());
  for (Value operand : op.getOperands())
    if (!isTile(operand))
      state.addOperands(mapping.lookupOrDefault(operand));
  SmallVector<Value> results(op.getResults());
  llvm::erase_if(results, isTile);
  state.addTypes(ValueRange(results).getTypes());
  for (Region &region : op.getRegions()) {
    Region *copy = state.addRegion();
    if (region.empty())
      continue;
    OpBuilder::InsertionGuard guard(builder);
    Block *block = builder.createBlock(copy);
    for (Value argument : region.getArguments())
      if (!isTile(argument))
        mapping.map(argument, block->addArgument(argument.getType(), argument.getLoc()));
    for (Operation &nested : region.front())
      copyForProducer(nested, builder, mapping);
  }
  mapping.map(results, builder.create(state)->getResults());
}

/// The roles and their warps do not wait for each other's stores, so none may read them.
static LogicalResult checkViews(KernelOp kernel) {
  for (Value view : kernel.getBody()->getArguments()) {
    SmallVector<Operation *> users = viewUsers(view);
    auto *store = llvm::find_if(users, llvm::IsaPred<StoreOp, WriteOp, ForWorkOp>);
    if (store != users.end() && llvm::any_of(users, llvm::IsaPred<LoadOp, PushOp, ReadOp, RowsOp>))
      return (*store)->emitError("on a GPU, a kernel cannot store to a view that it also reads");
  }
  return success();
}

static FailureOr<int64_t> countConsumers(KernelOp kernel) {
  int64_t rows = 0;
  bool streams = hasRings(kernel);
  WalkResult result = kernel.walk([&](Operation *op) -> WalkResult {
    if (streams && isa<ScanOp>(op))
      return op->emitError("on a GPU, a kernel with dots cannot scan");
    for (Type type : op->getResultTypes()) {
      auto tile = dyn_cast<TileType>(type);
      if (!tile || tile.getRows() == 1)
        continue;
      if (rows == 0)
        rows = tile.getRows();
      bool fits = rows % kConsumerRows == 0 || (!streams && rows == kWarpRows);
      if (tile.getRows() != rows || !fits || rows > 3 * kConsumerRows)
        return op->emitError("on a GPU, a kernel's computed tiles must all have 64, all 128 or all "
                             "192 rows (without dots, also all 16), or one row; got ")
               << tile;
    }
    return WalkResult::advance();
  });
  if (result.wasInterrupted())
    return failure();
  return std::max<int64_t>(rows / kConsumerRows, 1);
}

namespace {
struct SplitRoles final : impl::SplitRolesBase<SplitRoles> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    if (roleOf<ProducerOp>(kernel))
      return;
    std::optional<int64_t> count = countConsumers(kernel);
    if (!count || failed(checkViews(kernel)))
      return signalPassFailure();

    Value queue = queueOf(kernel);
    SmallVector<Operation *> work;
    for (Operation &op : *kernel.getBody())
      if (!isa<RingOp>(op))
        work.push_back(&op);
    auto builder = OpBuilder::atBlockEnd(kernel.getBody());
    auto producer = ProducerOp::create(builder, kernel.getLoc());
    auto consumers = ConsumersOp::create(builder, kernel.getLoc(), *count);
    Block &consumerBody = consumers.getRegion().emplaceBlock();
    builder.createBlock(&producer.getRegion());
    IRMapping mapping;
    for (Operation *op : work) {
      if (hasRings(kernel))
        copyForProducer(*op, builder, mapping);
      op->moveBefore(&consumerBody, consumerBody.end());
    }
    if (!hasRings(kernel))
      builder.createBlock(&ForWorkOp::create(builder, kernel.getLoc(), queue).getRegion(), {},
                          builder.getI32Type(), kernel.getLoc());
    consumers.walk([](PushOp push) { push.erase(); });
  }
};
} // namespace
} // namespace raddle::tile

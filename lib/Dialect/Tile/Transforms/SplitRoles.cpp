#include "Dialect/Tile/Transforms/Roles.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "mlir/IR/Iterators.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_SPLITROLES
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

static bool isTile(Value value) { return heldTile(value.getType()) != nullptr; }

/// A signal's fence would hold up the consumers, so the copiers run it if they gather nothing.
static bool goesToCopiers(Operation *op) {
  auto gathers = [](PushOp push) {
    return WalkResult(failure(push.getView().getDefiningOp<RowsOp>()));
  };
  return isa<SignalOp>(op) && !op->getParentOfType<KernelOp>().walk(gathers).wasInterrupted();
}

/// Copies `op` without its tiles: a loop or branch keeps its scalars, and other ops on tiles go.
static void copyForProducer(Operation &op, OpBuilder &builder, IRMapping &mapping,
                            const DenseSet<Value> &byHalf) {
  bool structural = isa<ForWorkOp, StreamOp, scf::IfOp, YieldOp, scf::YieldOp>(op);
  if (!structural) {
    if (!touchesTiles(&op) && (!op.hasTrait<InConsumers>() || goesToCopiers(&op)) &&
        !isa<FaultOp>(op) &&
        llvm::none_of(op.getResults(), [&](Value result) { return byHalf.contains(result); }))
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
      copyForProducer(nested, builder, mapping, byHalf);
  }
  Operation *copy = builder.create(state);
  mapping.map(&op, copy);
  mapping.map(results, copy->getResults());
}

/// The roles and their warps do not wait for each other's stores, so none may read them.
static LogicalResult checkViews(KernelOp kernel) {
  for (Value view : kernel.getBody()->getArguments())
    if (isa<ViewType>(view.getType()) && isWritten(view) && isRead(view))
      return writerOf(view)->emitError(
          "on a GPU, a kernel cannot store to a view that it also reads");
  return success();
}

/// Two halves share one producer, and the second takes no part in a lead.
static LogicalResult checkHalves(KernelOp kernel, const DenseSet<Value> &byHalf, int64_t groups,
                                 bool producerPushes) {
  if (!producerPushes || groups != 1)
    return kernel.emitError("on a GPU, a kernel with halves needs sm_90a, tiles of 64 rows, and "
                            "dots of f16, bf16 or bytes");
  auto check = [&](Operation *op) -> WalkResult {
    bool onRing = isa<PushOp, StashOp, RelayOp, AccumulateOp, AcquireOp, ReleaseOp>(op);
    if (isa<TakeTurnOp, PassTurnOp>(op))
      return op->emitError("on a GPU, halves cannot take turns");
    if (onRing && op->getParentOfType<LeadOp>())
      return op->emitError("on a GPU, a lead's dots must take tiles that were loaded before it");
    bool inConsumers = isScalarOp(op) || isa<ReadOp, WriteOp>(op) ||
                       isa<MapOp>(op->getParentOp()) ||
                       (touchesTiles(op) && !onRing && !isa<StreamOp, scf::IfOp>(op) &&
                        !op->hasTrait<OpTrait::IsTerminator>());
    if (!inConsumers && llvm::any_of(op->getOperands(), [&](Value operand) {
          return byHalf.contains(operand) && (onRing || !isTile(operand));
        }))
      return op->emitError("on a GPU, this cannot depend on the half");
    return WalkResult::advance();
  };
  return failure(kernel.walk(check).wasInterrupted());
}

static FailureOr<int64_t> countConsumers(KernelOp kernel) {
  int64_t rows = 0;
  kernel.walk([&](StackOp stack) { rows = stack.getType().getRows(); });
  kernel.walk([&](UnstackOp unstack) { rows = unstack.getInput().getType().getRows(); });
  int64_t stacked = rows / 2;
  bool streams = hasRings(kernel);
  WalkResult result = kernel.walk([&](Operation *op) -> WalkResult {
    for (Type type : op->getResultTypes()) {
      auto tile = dyn_cast<TileType>(type);
      if (!tile || tile.getRows() == 1 || tile.getRows() == stacked)
        continue;
      if (rows == 0)
        rows = tile.getRows();
      bool fits = rows % kConsumerRows == 0 || (!streams && rows == kWarpRows);
      if (tile.getRows() != rows || !fits || rows > 3 * kConsumerRows)
        return op->emitError("on a GPU, a kernel's computed tiles must all have 64, all 128 or all "
                             "192 rows (without rings, also all 16), or one row; got ")
               << tile;
    }
    return WalkResult::advance();
  });
  if (result.wasInterrupted())
    return failure();
  return std::max<int64_t>(rows / kConsumerRows, 1);
}

/// Whether `op` only reads memory and computes integers. The producer's scans keep their faults.
static bool findsIntegers(Operation &op) {
  auto isInteger = [](Type type) { return type.isInteger(); };
  auto isPlain = [](Operation *nested) {
    return WalkResult(
        success(isScalarOp(nested) ||
                isa<ReadOp, DimOp, scf::IfOp, scf::YieldOp, ScanOp, PrefixOp, YieldOp>(nested) ||
                (isa<FaultOp>(nested) && nested->getParentOfType<ScanOp>())));
  };
  return llvm::all_of(op.getResultTypes(), isInteger) && !op.walk(isPlain).wasInterrupted();
}

/// Leaves it to the producer to find out what a work item is: all that the consumers' `work` does,
/// up to its first loop or branch on tiles, with the item's number and with what it reads. The
/// producer runs ahead, whereas a consumer's reads would wait behind its own stores.
static void receiveItem(ForWorkOp work, IRMapping &inProducer) {
  work.walk<WalkOrder::PostOrder, ReverseIterator>([](Operation *op) {
    if (isOpTriviallyDead(op))
      op->erase();
  });
  Value item = work.getBody()->getArgument(0);
  llvm::SetVector<Operation *> moved;
  auto isMoved = [&](Value value) {
    return value == item || moved.contains(value.getDefiningOp());
  };
  auto varies = [&](Operation *op) {
    return WalkResult(failure(isa<ReadOp>(op) || llvm::any_of(op->getOperands(), isMoved)));
  };
  Operation *end = nullptr;
  for (Operation &op : *work.getBody()) {
    if (isa<FaultOp>(op) ||
        (findsIntegers(op) && inProducer.contains(&op) && op.walk(varies).wasInterrupted())) {
      moved.insert(&op);
    } else if (op.getNumRegions() != 0 && !isa<MapOp>(op) && !findsIntegers(op)) {
      end = inProducer.lookupOrNull(&op);
      break;
    }
  }
  if (!end)
    return;
  OpBuilder builder(end);
  SmallVector<Value> needed;
  for (Operation *op : moved) {
    if (isa<FaultOp>(op))
      builder.clone(*op, inProducer);
    for (Value result : op->getResults())
      if (llvm::any_of(result.getUsers(), [&](Operation *user) {
            return !moved.contains(work.getBody()->findAncestorOpInBlock(*user));
          }))
        needed.push_back(result);
  }
  if (!needed.empty()) {
    SendOp::create(builder, work.getLoc(), llvm::map_to_vector(needed, [&](Value value) {
                     return inProducer.lookup(value);
                   }));
    builder.setInsertionPointToStart(work.getBody());
    auto receive = ReceiveOp::create(builder, work.getLoc(), ValueRange(needed).getTypes());
    for (auto [value, received] : llvm::zip(needed, receive.getValues()))
      value.replaceAllUsesWith(received);
  }
  for (Operation *op : llvm::reverse(moved))
    op->erase();
}

LogicalResult assignRoles(KernelOp kernel, bool producerPushes) {
  std::optional<int64_t> count = countConsumers(kernel);
  if (!count || failed(checkViews(kernel)))
    return failure();
  DenseSet<Value> byHalf = valuesByHalf(kernel);
  if (hasHalves(kernel) &&
      failed(checkHalves(kernel, byHalf, std::exchange(*count, 2), producerPushes)))
    return failure();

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
    if (producerPushes)
      copyForProducer(*op, builder, mapping, byHalf);
    op->moveBefore(&consumerBody, consumerBody.end());
  }
  if (!producerPushes) {
    builder.createBlock(&ForWorkOp::create(builder, kernel.getLoc(), queue).getRegion(), {},
                        builder.getI32Type(), kernel.getLoc());
    return success();
  }
  consumers.walk([](Operation *op) {
    if (isa<PushOp, RelayOp, AccumulateOp, PrefetchOp, AwaitOp>(op))
      op->erase();
  });
  receiveItem(*consumerBody.getOps<ForWorkOp>().begin(), mapping);
  return success();
}

namespace {
struct SplitRoles final : impl::SplitRolesBase<SplitRoles> {
  void runOnOperation() override {
    KernelOp kernel = getOperation();
    if (!roleOf<ProducerOp>(kernel) && failed(assignRoles(kernel, hasRings(kernel))))
      signalPassFailure();
  }
};
} // namespace
} // namespace raddle::tile

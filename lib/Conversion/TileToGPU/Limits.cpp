#include "Conversion/TileToGPU/Limits.h"

#include "Conversion/TileToGPU/Copies/SharedMemory.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Fragment.h"
#include "Dialect/Tile/Transforms/Allocation.h"
#include "Dialect/Tile/Transforms/Twins.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "raddle/Routing/Target.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static LogicalResult checkThreads(KernelOp kernel) {
  RoleThreads threads = threadsOf(kernel);
  auto producer = roleOf<ProducerOp>(kernel);
  auto consumers = roleOf<ConsumersOp>(kernel);
  if (producer.getThreads() != threads.producer || consumers.getThreads() != threads.consumers)
    return kernel.emitError("its producer needs ")
           << threads.producer << " threads, and its consumers " << threads.consumers;
  uint64_t atLaunch = registersAtLaunch(kernel), few = producer.getRegisters().value_or(atLaunch),
           many = consumers.getRegisters().value_or(atLaunch);
  if (few == atLaunch && many == atLaunch)
    return success();
  // These are the rules of setmaxnreg. A consumer that asked for more would wait for ever.
  if (threads.producer == 0 || atLaunch % 8 != 0 || few % 8 != 0 || many % 8 != 0 || few < 24 ||
      many < atLaunch || many > 256 || few > atLaunch ||
      few * threads.producer + many * threads.consumers > atLaunch * threads.all())
    return kernel.emitError("its threads start with ")
           << atLaunch
           << " registers each; only a producer can give some to the consumers, in multiples of 8, "
              "and it keeps at least 24";
  return success();
}

static LogicalResult checkPlaces(KernelOp kernel) {
  SmallVector<std::pair<uint64_t, uint64_t>> taken;
  for (RingOp ring : kernel.getBody()->getOps<RingOp>()) {
    RingSpan span = spanOf(ring);
    uint64_t begin = ring.getOffset().value_or(0),
             end = begin + ring.getType().getStages() * span.stride;
    if (span.sharesWith) {
      if (begin != span.sharesWith.getOffset().value_or(0) + span.stageBytes)
        return ring.emitError(
            "must start one stage after the ring whose dot it shares a wgmma with");
      continue;
    }
    if (begin % kStageAlignment != 0 || begin > UINT32_MAX ||
        llvm::any_of(taken, [&](auto other) { return begin < other.second && other.first < end; }))
      return ring.emitError("must start at a multiple of 1,024 bytes, and overlap no other ring");
    taken.emplace_back(begin, end);
  }
  return success();
}

static LogicalResult checkCopier(PushOp push) {
  Copier best = bestCopier(push);
  if (push.getBy() == best || (best == Copier::Tma && push.getBy() == Copier::Copiers))
    return success();
  return push.emitError("this tile can only be copied by ")
         << stringifyCopier(best) << (best == Copier::Tma ? " or copiers" : "");
}

static LogicalResult checkRing(RingOp ring) {
  TileType tile = ring.getType().getTile();
  if (tile.getColumns() < 8 || tile.getRows() < 8 || tile.getRows() > kMaxExtent)
    return ring.emitError(
               "on a GPU, a tile in a ring needs 8 to 256 rows, and 8 columns or more, got ")
           << tile;
  // Each role keeps its own place in a ring, so only one can fill it and one empty it.
  SmallVector<Operation *> fillers, takers;
  for (OpOperand &use : ring->getUses()) {
    Operation *user = use.getOwner();
    (isa<AcquireOp, AccumulateOp>(user) || (isa<RelayOp>(user) && use.getOperandNumber() == 0)
         ? takers
         : fillers)
        .push_back(user);
  }
  auto differ = [](Operation *a, Operation *b) {
    return a->getName() != b->getName() ||
           (isa<RelayOp>(a) && (!llvm::equal(a->getOperands(), b->getOperands()) ||
                                a->getAttr("format") != b->getAttr("format")));
  };
  for (ArrayRef<Operation *> ops : {ArrayRef(fillers), ArrayRef(takers)})
    if (std::ranges::adjacent_find(ops, differ) != ops.end())
      return ring.emitError("on a GPU, a ring must be filled in one way, and emptied in one way");
  if (isAccumulated(ring) && !llvm::all_of(fillers, llvm::IsaPred<StashOp>))
    return ring.emitError("on a GPU, a ring that is added to a sum must be filled by stashes");
  if (isRelayed(ring) && !llvm::all_of(fillers, llvm::IsaPred<PushOp>))
    return ring.emitError("on a GPU, a relay takes only tiles that are pushed");
  if (!fillers.empty() && isa<StashOp>(fillers[0]) && tile.getElementBytes() == 1 &&
      (!tile.getElementType().isInteger(8) || tile.getColumns() % 16 != 0))
    return ring.emitError(
        "on a GPU, booleans cannot be stashed, and bytes only in a multiple of 16 columns");
  return success();
}

/// Whether a relay puts the ring of `stage` in the order of a second operand that is not
/// transposed.
static bool isTurned(Value stage) {
  auto acquire = stage.getDefiningOp<AcquireOp>();
  return acquire && llvm::any_of(acquire.getRing().getUsers(), [](Operation *user) {
           return isa<RelayOp>(user) && !cast<RelayOp>(user).getFormat();
         });
}

static LogicalResult checkByteDot(StartDotOp dot) {
  bool loaded = isa<StageType>(dot.getA().getType());
  if (dot.getTransposedA() || loaded != dot.getTransposed() || loaded == isTurned(dot.getB()) ||
      depthOf(dot) % 32 != 0 || (!loaded && dot.getType().getTile().getColumns() % 16 != 0))
    return dot.emitError(
        "on sm_90a, a dot of bytes needs a depth that is a multiple of 32, and "
        "either transposed, or a computed first operand and a loaded second one of 128 "
        "rows and a multiple of 16 columns");
  return success();
}

static LogicalResult checkDot(DotOp dot) {
  if (heldTile(dot.getA().getType()).getElementType().isInteger(8))
    return dot.emitError("a dot of bytes needs sm_90a, and a kernel without dots of f32 or f64");
  if (!isa<StageType>(dot.getB().getType()) ||
      (dot.getTransposedA() && !isa<StageType>(dot.getA().getType())))
    return dot.emitError("on a GPU, a dot's second operand, and a first one that is transposed, "
                         "must come straight from a load");
  TileType right = heldTile(dot.getB().getType());
  if (dot.getType().getColumns() > kMaxExtent || right.getRows() % 16 != 0 ||
      right.getColumns() % 16 != 0)
    return dot.emitError(
        "on a GPU, a dot needs at most 256 columns, and extents that are multiples of 16");
  return success();
}

static LogicalResult checkColumns(ColumnsOp op) {
  TileType type = heldTile(op.getType());
  int64_t panel = panelColumnsOf(type);
  if (!op.getInput().getDefiningOp<AcquireOp>() || op.getFrom() % panel != 0 ||
      (op.getHalved() && type.getColumns() % panel != 0))
    return op.emitError("on a GPU, columns must be those of a stage, from a multiple of ") << panel;
  return success();
}

/// The lowerings of other ops take a thread's rows two at a time.
static bool takesHalfTheRows(Operation *op) {
  if (auto load = dyn_cast<LoadOp>(op))
    return !load.getTransposed();
  if (auto store = dyn_cast<StoreOp>(op))
    return !store.getTransposed();
  return isa<MapOp, ConvertOp, SplatOp, IotaOp, ReduceOp, StackOp, UnstackOp, StreamOp, YieldOp,
             scf::IfOp, scf::YieldOp>(op);
}

static LogicalResult checkConsumerOp(Operation *op, const SharedLayout &layout, bool ownTiles) {
  int64_t consumers = layout.halves ? 1 : layout.consumers;
  if (!layout.locals.empty() && touchesTiles(op))
    return op->emitError("on a GPU, a kernel with an rtile.local cannot have tiles");
  if (auto columns = dyn_cast<ColumnsOp>(op))
    return checkColumns(columns);
  if (isa<AccumulateOp>(op) && ownTiles)
    return op->emitError("on a GPU, a sum needs sm_90a, and a kernel without dots of f32 or f64");
  if (auto row = dyn_cast<RowOp>(op); row && (!row.getInput().getDefiningOp<AcquireOp>() ||
                                              row.getInput().getParentBlock() != op->getBlock()))
    return op->emitError("on a GPU, a row must come straight from a load in the same block");
  if (isa<RelayOp, AccumulateOp>(op) ||
      (ownTiles ? isa<StartDotOp, TakeTurnOp, PassTurnOp, ReceiveOp>(op) : isa<DotOp>(op)))
    return op->emitOpError("cannot be in a consumer; run the scheduling passes first");
  if (auto unpack = dyn_cast<UnpackOp>(op); unpack && !isa<StageType>(unpack.getCodes().getType()))
    return op->emitError("on a GPU, the codes of an unpack must come straight from a load");
  for (OpOperand &use : op->getOpOperands())
    if (isTurned(use.get()) && !isa<ReleaseOp>(op) &&
        !(isa<StartDotOp>(op) && use.getOperandNumber() == 1))
      return op->emitError("only a dot's second operand can be a tile that a relay has turned");
  int64_t rows = layout.consumerThreads == kWarpThreads ? kWarpRows : consumers * kConsumerRows;
  for (Type type : llvm::concat<Type>(op->getResultTypes(), op->getOperandTypes())) {
    TileType tile = heldTile(type);
    if (!tile || isa<StageType>(type) || tile.getRows() == 1 || tile.getRows() == rows)
      continue;
    if (2 * tile.getRows() != rows)
      return op->emitError() << consumers << " consumers cannot share the rows of " << tile;
    if (!takesHalfTheRows(op))
      return op->emitOpError("cannot work on half the rows of ")
             << consumers << " consumers, in " << tile;
  }
  if (auto whole = dyn_cast<DotOp>(op))
    return checkDot(whole);
  auto dot = dyn_cast<StartDotOp>(op);
  if (!dot)
    return success();
  if (Type element = dot.getB().getType().getTile().getElementType();
      element.isF32() || element.isF64())
    return op->emitError("beside a producer, a dot takes only f16, bf16 or bytes, got ") << element;
  if (dot.getB().getType().getTile().getElementBytes() == 1 && failed(checkByteDot(dot)))
    return failure();
  TileType result = dot.getType().getTile();
  if (result.getColumns() > kMaxExtent || depthOf(dot) % 16 != 0)
    return op->emitError("on sm_90a, a dot needs at most 256 columns and a depth that is a "
                         "multiple of 16");
  int64_t needed = registersOf(dot);
  int64_t atLaunch = registersAtLaunch(op->getParentOfType<KernelOp>());
  if (atLaunch <= kFewRegisters && needed > atLaunch - kReservedRegisters)
    return op->emitError("on sm_90a, a dot of ")
           << result.getRows() << " rows may hold at most " << atLaunch - kReservedRegisters
           << " registers a thread, but this one holds " << needed;
  return success();
}

LogicalResult checkKernel(KernelOp kernel, Target target) {
  Block &body = *kernel.getBody();
  bool ownTiles = loadsItsOwnTiles(kernel);
  for (RingOp ring : body.getOps<RingOp>())
    if (failed(checkRing(ring)))
      return failure();
  if (failed(checkThreads(kernel)) || failed(checkPlaces(kernel)) ||
      kernel.walk([](PushOp push) { return WalkResult(checkCopier(push)); }).wasInterrupted())
    return failure();
  SharedLayout layout(kernel, target);
  if (layout.producerThreads != 0 && !infoOf(target).hasTma)
    return kernel.emitError("has a producer, which only sm_90a runs");
  if (ownTiles && (layout.producerThreads != 0 || holds<PushOp>(roleOf<ProducerOp>(kernel))))
    return kernel.emitError("has consumers that push, so its producer must be empty");
  if (layout.halves && (layout.producerThreads == 0 || layout.consumers != 2))
    return kernel.emitError("has halves, so it needs a producer and two consumers");
  if (!layout.locals.empty() && (layout.producerThreads != 0 || hasRings(kernel)))
    return kernel.emitError("has an rtile.local, so it can have neither rings nor a producer");
  int64_t resident = kernel.getScheduleOrDefault().getResident(),
          room = infoOf(target).sharedBytesEach(resident);
  if (layout.bytes > room)
    return kernel.emitError(layout.locals.empty() ? "its rings need " : "its local arrays need ")
           << layout.bytes << " bytes of shared memory, but " << nameOf(target) << " has " << room
           << (resident > 1 ? " for each resident block" : "")
           << "; use fewer stages or smaller tiles";

  auto signalsIn = [](Operation *role) {
    int64_t count = 0;
    role->walk([&](SignalOp) { ++count; });
    return count;
  };
  if (int64_t ordered = signalsIn(roleOf<ProducerOp>(kernel));
      ordered != 0 && ordered != signalsIn(roleOf<ConsumersOp>(kernel)))
    return kernel.emitError("its producer must have all of the consumers' signals, or none");

  WalkResult result = kernel.walk([&](Operation *op) -> WalkResult {
    if (op->getParentOfType<ConsumersOp>())
      return checkConsumerOp(op, layout, ownTiles);
    if (touchesTiles(op) || (op->hasTrait<InConsumers>() && !isa<SignalOp>(op)))
      return op->emitOpError("cannot be in a producer");
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

} // namespace raddle::nvidia

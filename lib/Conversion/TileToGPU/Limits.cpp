#include "Conversion/TileToGPU/Limits.h"

#include "Conversion/TileToGPU/Copies/SharedMemory.h"
#include "Conversion/TileToGPU/Dots/Twins.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Fragment.h"
#include "raddle/Routing/Target.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

RegisterBudget registerBudget(KernelOp kernel, int64_t consumers) {
  // A block starts with 65,536 registers shared evenly; the producer gives up what it can spare.
  constexpr RegisterBudget kBudgets[] = {{248, 248}, {40, 232}, {32, 160}};
  // Bounds and pages take the producer more, and a scan or a gather's addresses more again.
  if (consumers == 2 && holds<ScanOp>(kernel))
    return {88, 208};
  if (consumers == 2 && holds<RowsOp>(kernel))
    return {56, 224};

  return kBudgets[consumers - 1];
}

static LogicalResult checkRing(RingOp ring, bool ownTiles) {
  TileType tile = ring.getType().getTile();
  if (!ownTiles && tile.getElementType().getIntOrFloatBitWidth() != 16)
    return ring.emitError("a producer loads only f16 or bf16, got ") << tile.getElementType();
  if (tile.getColumns() % panelColumnsOf(tile) != 0 || tile.getRows() < 8 ||
      tile.getRows() > kMaxExtent)
    return ring.emitError("on a GPU, a tile loaded for a dot needs a multiple of ")
           << panelColumnsOf(tile) << " columns and 8 to 256 rows, got " << tile;
  return success();
}

static LogicalResult checkDot(DotOp dot) {
  if (!isa<StageType>(dot.getB().getType()) ||
      (dot.getTransposedA() && !isa<StageType>(dot.getA().getType())))
    return dot.emitError("on a GPU, a dot's second operand, and a first one that is transposed, "
                         "must come straight from a load");
  TileType right = heldTile(dot.getB().getType());
  if (dot.getType().getColumns() > kMaxExtent || right.getRows() % 16 != 0)
    return dot.emitError(
        "on a GPU, a dot needs at most 256 columns, and extents that are multiples of 16");
  return success();
}

static LogicalResult checkConsumerOp(Operation *op, const SharedLayout &layout, bool ownTiles) {
  int64_t consumers = layout.consumers;
  if (ownTiles ? isa<StartDotOp, TakeTurnOp, PassTurnOp, ReceiveOp>(op) : isa<DotOp>(op))
    return op->emitOpError("cannot be in a consumer; run the scheduling passes first");
  for (Type type : op->getResultTypes()) {
    TileType tile = heldTile(type);
    if (tile && !isa<StageType>(type) && tile.getRows() != 1 &&
        tile.getRows() !=
            (layout.consumerThreads == kWarpThreads ? kWarpRows : consumers * kConsumerRows))
      return op->emitError() << consumers << " consumers cannot share the rows of " << tile;
  }
  if (auto whole = dyn_cast<DotOp>(op))
    return checkDot(whole);
  auto dot = dyn_cast<StartDotOp>(op);
  if (!dot)
    return success();
  TileType result = dot.getType().getTile();
  if (result.getColumns() > kMaxExtent || depthOf(dot) % 16 != 0)
    return op->emitError("on sm_90a, a dot needs at most 256 columns and a depth that is a "
                         "multiple of 16");
  int64_t needed = layout.shapeOf(result).registerCount();
  if (auto a = dyn_cast<TileType>(dot.getA().getType()))
    needed += layout.shapeOf(a).registerCount();
  // With 3 consumers ptxas needs a dot to fit the registers that a thread has at launch.
  if (consumers == 3 && needed > 104)
    return op->emitError("on sm_90a, a dot of 192 rows may hold at most 104 registers a thread, "
                         "but this one holds ")
           << needed;
  return success();
}

LogicalResult checkKernel(KernelOp kernel, Target target) {
  Block &body = *kernel.getBody();
  if (!roleOf<ProducerOp>(kernel))
    return kernel.emitError("has no roles; run the scheduling passes first");
  bool ownTiles = loadsItsOwnTiles(kernel);
  for (RingOp ring : body.getOps<RingOp>())
    if (failed(checkRing(ring, ownTiles)))
      return failure();
  SharedLayout layout(kernel, target);
  if (layout.producerThreads != 0 && target != Target::Sm90a)
    return kernel.emitError("has a producer, which only sm_90a runs");
  if (ownTiles && (layout.producerThreads != 0 || holds<PushOp>(roleOf<ProducerOp>(kernel))))
    return kernel.emitError("has consumers that push, so its producer must be empty");
  if (layout.bytes > sharedBytesOf(target))
    return kernel.emitError("its rings need ")
           << layout.bytes << " bytes of shared memory, but " << nameOf(target) << " has "
           << sharedBytesOf(target) << "; use fewer stages or smaller tiles";

  if (layout.claims && holds<ScanOp>(roleOf<ProducerOp>(kernel)))
    return kernel.emitError("on sm_90a, a kernel with both dots and a scan cannot claim its items");

  WalkResult result = kernel.walk([&](Operation *op) -> WalkResult {
    if (op->getParentOfType<ConsumersOp>())
      return checkConsumerOp(op, layout, ownTiles);
    if (touchesTiles(op) || isa<TakeTurnOp, PassTurnOp, WriteOp>(op))
      return op->emitOpError("cannot be in a producer");
    return WalkResult::advance();
  });
  return failure(result.wasInterrupted());
}

} // namespace raddle::nvidia

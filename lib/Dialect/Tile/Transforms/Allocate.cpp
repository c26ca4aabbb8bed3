#include "Dialect/Tile/Transforms/Allocation.h"
#include "Dialect/Tile/Transforms/Hardware.h"
#include "Dialect/Tile/Transforms/Twins.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "raddle/Routing/Target.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_ALLOCATE
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

static bool needsProducer(KernelOp kernel) {
  return (hasRings(kernel) && !loadsItsOwnTiles(kernel)) || holds<SendOp>(kernel) ||
         holds<FaultOp>(roleOf<ProducerOp>(kernel));
}

static bool fitsOneWarp(KernelOp kernel) {
  auto isLow = [](Operation *op) {
    TileType tile = op->getNumResults() == 1 ? heldTile(op->getResult(0).getType()) : nullptr;
    return WalkResult(success(!tile || tile.getRows() <= kWarpRows));
  };
  return !kernel.walk(isLow).wasInterrupted();
}

/// A warp that holds twice the rows reads half as much shared memory for them. It does so if the
/// sums of its dots leave it enough registers.
static bool fitsOneGroup(KernelOp kernel) {
  constexpr int64_t kMostRegisters = 192, kRegisterBytes = 4;
  int64_t bytes = 0;
  kernel.walk([&](DotOp dot) { bytes += dot.getType().getBytes(); });
  return loadsItsOwnTiles(kernel) && bytes <= kMostRegisters * kRegisterBytes * kGroupThreads;
}

/// Whether relays widen both keys and values.
static bool widensTwoRings(KernelOp kernel) {
  DenseSet<Value> rings;
  kernel.walk([&](RelayOp relay) {
    if (relay.getFormat())
      rings.insert(relay.getRing());
  });
  return rings.size() > 1;
}

int64_t columnsAtOnce(StartDotOp dot) {
  constexpr int64_t kMostBesideWideners = 128;
  bool cut = !dot.getTransposed() && widensTwoRings(dot->getParentOfType<KernelOp>());
  return std::min(dot.getType().getTile().getColumns(), cut ? kMostBesideWideners : kMaxExtent);
}

int64_t registersOf(StartDotOp dot) {
  int64_t bytes = columnsAtOnce(dot) * dot.getType().getTile().getElementBytes();
  if (auto left = dyn_cast<TileType>(dot.getA().getType()))
    bytes += left.getColumns() * left.getElementBytes();
  return bytes * kConsumerRows / kGroupThreads / 4;
}

/// The copiers cannot widen both keys and values as fast as the dots take them. A second warpgroup
/// takes one of the two, if there are registers for it.
static bool needsWideners(KernelOp kernel) {
  auto count = static_cast<int64_t>(roleOf<ConsumersOp>(kernel).getCount());
  auto fits = [&](StartDotOp dot) {
    return WalkResult(
        success(count == 1 || registersOf(dot) <= kFewRegisters - kReservedRegisters));
  };
  return widensTwoRings(kernel) && count < 3 && !kernel.walk(fits).wasInterrupted() &&
         kernel.getScheduleOrDefault().getResident() == 1;
}

RoleThreads threadsOf(KernelOp kernel) {
  auto count = static_cast<int64_t>(roleOf<ConsumersOp>(kernel).getCount());
  if (needsProducer(kernel))
    return {(needsWideners(kernel) ? 2 : 1) * kGroupThreads, count * kGroupThreads};
  if (holds<LocalOp>(kernel))
    return {0, kScanThreads};
  if (count == 1 && fitsOneWarp(kernel))
    return {0, kWarpThreads};
  return {0, count == 2 && fitsOneGroup(kernel) ? kGroupThreads : count * kGroupThreads};
}

int64_t registersAtLaunch(KernelOp kernel) {
  constexpr int64_t kMostInThread = 255;
  static_assert(infoOf(Target::Sm90a).registers == infoOf(Target::Sm80).registers,
                "the scheduling passes do not know their target");
  int64_t threads = threadsOf(kernel).all() * kernel.getScheduleOrDefault().getResident();
  return std::min<int64_t>(llvm::alignDown(infoOf(Target::Sm90a).registers / threads, 8),
                           kMostInThread);
}

/// Whether a kernel that fetches has so many rings or panels that their coordinates crowd the
/// producer.
static bool hasManyCopies(KernelOp kernel) {
  constexpr int64_t kFewRings = 4, kFewPanels = 12;
  int64_t rings = 0, panels = 0;
  for (RingOp ring : kernel.getBody()->getOps<RingOp>()) {
    TileType tile = storedTile(ring.getType().getTile());
    ++rings;
    panels += tile.getColumns() / panelColumnsOf(tile);
  }
  return holds<FetchOp>(kernel) && (rings > kFewRings || panels > kFewPanels);
}

bool isWideByteDot(StartDotOp dot) {
  return dot.getB().getType().getTile().getElementBytes() == 1 &&
         dot.getType().getTile().getColumns() >= 128;
}

/// Such a dot's result needs registers beside the sums that it is added to.
static bool hasWideByteDot(KernelOp kernel) {
  bool found = false;
  kernel.walk([&](StartDotOp dot) { found |= isWideByteDot(dot); });
  return found;
}

/// The producer gives the consumers the registers that it can spare.
static std::pair<int64_t, int64_t> shareRegisters(KernelOp kernel, const RoleThreads &threads) {
  constexpr int64_t kPlenty = 255;
  int64_t atLaunch = registersAtLaunch(kernel);
  if (threads.producer == 0 || atLaunch == kPlenty)
    return {atLaunch, atLaunch};
  // Wideners double what a register of the producer's costs. One consumer cannot use them all.
  if (threads.producer > kGroupThreads)
    return threads.consumers == kGroupThreads ? std::pair(136, 232) : std::pair(48, 208);
  // The dots of a kernel with deferred waits need every register that a producer can do without.
  if (kernel.getScheduleOrDefault().getDefer() && threads.consumers == 2 * kGroupThreads &&
      atLaunch == 168 && !holds<ScanOp>(kernel))
    return {40, 232};
  // Bounds, pages and relays take the producer more, and a scan or a gather's addresses more again.
  // It gets them unless the consumers are short of registers as it is.
  bool tight = atLaunch * threads.all() / threads.consumers < 250;
  int64_t producer = tight                   ? std::min<int64_t>(atLaunch, 32)
                     : holds<ScanOp>(kernel) ? (hasWideByteDot(kernel) ? 56 : 88)
                     : holds<RowsOp>(kernel) || holds<RelayOp>(kernel) || hasManyCopies(kernel)
                         ? 56
                         : 40;
  int64_t left = atLaunch * threads.all() - producer * threads.producer;
  return {producer, llvm::alignDown(left / threads.consumers, 8)};
}

RingSpan spanOf(RingOp ring) {
  int64_t bytes = storedTile(ring.getType().getTile()).getBytes();
  RingSpan span = {bytes, bytes, nullptr};
  ring->getParentOp()->walk([&](StartDotOp dot) {
    StartDotOp twin = twinOf(dot);
    if (twin && (ringOf(dot) == ring || ringOf(twin) == ring))
      span = {bytes, 2 * bytes,
              ringOf(twin) == ring ? ringOf(dot).getDefiningOp<RingOp>() : nullptr};
  });
  return span;
}

static void placeRings(KernelOp kernel) {
  auto rings = llvm::to_vector(kernel.getBody()->getOps<RingOp>());
  auto endOf = [](RingOp ring) {
    return ring.getOffset().value_or(0) + ring.getType().getStages() * spanOf(ring).stride;
  };
  uint64_t end = 0;
  for (RingOp ring : rings)
    if (ring.getOffset() && !spanOf(ring).sharesWith)
      end = std::max(end, endOf(ring));
  for (RingOp ring : llvm::reverse(rings)) {
    if (ring.getOffset() || spanOf(ring).sharesWith)
      continue;
    ring.setOffset(end);
    end = endOf(ring);
  }
  for (RingOp ring : rings)
    if (RingSpan span = spanOf(ring); span.sharesWith && !ring.getOffset())
      ring.setOffset(span.sharesWith.getOffset().value_or(0) + span.stageBytes);
}

void allocate(KernelOp kernel) {
  RoleThreads threads = threadsOf(kernel);
  auto [producerRegisters, consumerRegisters] = shareRegisters(kernel, threads);
  auto give = [](auto role, int64_t count, int64_t registers) {
    role.setThreads(role.getThreads().value_or(count));
    if (count != 0)
      role.setRegisters(role.getRegisters().value_or(registers));
  };
  give(roleOf<ProducerOp>(kernel), threads.producer, producerRegisters);
  give(roleOf<ConsumersOp>(kernel), threads.consumers, consumerRegisters);
  placeRings(kernel);
}

namespace {
struct Allocate final : impl::AllocateBase<Allocate> {
  void runOnOperation() override {
    if (failed(requireRoles(getOperation())))
      return signalPassFailure();
    allocate(getOperation());
  }
};
} // namespace
} // namespace raddle::tile

#include "Conversion/TileToGPU/Copies/SharedMemory.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Halves.h"
#include "Dialect/Tile/Transforms/Allocation.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

constexpr int64_t kBarrierBytes = 8;
/// How long the hardware may suspend one try of a wait, in nanoseconds.
constexpr int64_t kSuspendTime = 10'000'000;
constexpr int64_t kStallTime = 2'000'000'000;

/// A cursor is a stage's number, and above it the phase.
constexpr int64_t kStageBits = 3;
constexpr size_t kCursorsPerWord = 7;

bool isRelayed(Value ring) {
  return llvm::any_of(ring.getUsers(), [&](Operation *user) {
    return isa<RelayOp>(user) && cast<RelayOp>(user).getFrom() == ring;
  });
}

FragmentShape SharedLayout::shapeOf(Type tile) const {
  return {heldTile(tile), (halves ? kGroupThreads : consumerThreads) / kWarpThreads};
}

SharedPlace::SharedPlace(Emitter &b, TileType type, Value data, Value row, Value column)
    : type(type) {
  int64_t across = panelColumnsOf(type);
  Value line = b.add(b.mul(b.div(column, across), type.getRows()), row);
  Value within = b.bitXor(b.mul(b.rem(column, across), kPanelRowBytes / across),
                          b.mul(b.rem(row, kSwizzleRows), kPieceBytes));
  own = b.add(b.make<LLVM::PtrToIntOp>(b.getI32Type(), data),
              b.add(b.mul(line, kPanelRowBytes), within));
}

Value SharedPlace::at(Emitter &b, int64_t rows, int64_t columns) const {
  int64_t across = panelColumnsOf(type);
  Value turned = b.bitXor(own, columns % across * (kPanelRowBytes / across));
  return b.offset(b.make<LLVM::IntToPtrOp>(b.pointerType(kSharedSpace), turned), b.getI8Type(),
                  (columns / across * type.getRows() + rows) * kPanelRowBytes);
}

/// Whether each step of one stream takes a stage of each ring, which TMA fills, and gives it back.
static bool ringsGoInStep(KernelOp kernel) {
  auto rings = llvm::to_vector(kernel.getBody()->getOps<RingOp>());
  DenseSet<Block *> pushing, acquiring;
  for (RingOp ring : rings) {
    if (!ring.getResult().hasNUses(2) ||
        ring.getType().getStages() != rings[0].getType().getStages())
      return false;
    for (Operation *user : ring->getUsers()) {
      auto push = dyn_cast<PushOp>(user);
      if (push ? push.getBy() != Copier::Tma : !isa<AcquireOp>(user))
        return false;
      (push ? pushing : acquiring).insert(user->getBlock());
    }
  }
  // So a block's last release is the last of its step.
  auto releasesAll = [&](ReleaseOp op) {
    return WalkResult(
        success(op.getStage().getDefiningOp<AcquireOp>() &&
                llvm::range_size(op->getBlock()->getOps<ReleaseOp>()) == rings.size()));
  };
  return rings.size() > 1 && pushing.size() == 1 && acquiring.size() == 1 && !hasHalves(kernel) &&
         !kernel.walk(releasesAll).wasInterrupted();
}

SharedLayout::SharedLayout(KernelOp kernel, Target target)
    : target(target), consumers(static_cast<int64_t>(roleOf<ConsumersOp>(kernel).getCount())),
      producerThreads(static_cast<int64_t>(roleOf<ProducerOp>(kernel).getThreads().value_or(0))),
      consumerThreads(static_cast<int64_t>(roleOf<ConsumersOp>(kernel).getThreads().value_or(0))),
      producerRegisters(
          static_cast<int64_t>(roleOf<ProducerOp>(kernel).getRegisters().value_or(0))),
      claims(producerThreads != 0 && (kernel.getScheduleOrDefault().getClaim() || queueOf(kernel))),
      halves(hasHalves(kernel)), inStep(ringsGoInStep(kernel)) {
  int64_t consumerWarps = consumerThreads / kWarpThreads;
  if (producerThreads != 0) {
    // A relay or a sum waits for its stage, and the producer must not wait behind it to start the
    // next loads.
    rings.push_back({holds<RelayOp>(kernel) || holds<AccumulateOp>(kernel) ? 8 : 2, kOrderBytes,
                     producerThreads / kWarpThreads - 1});
    rings.push_back({claims ? 2 : 0, 8, consumerWarps});
    rings.push_back({0, 0, consumerWarps});
  }
  kernel.walk([&](SendOp send) {
    rings[kSends] = {kSendStages, 8 * std::ssize(send.getValues()), consumerWarps};
  });
  kernel.walk([&](RelayOp relay) {
    if (producerThreads > kGroupThreads && !widened && relay.getFormat())
      widened = relay.getRing();
  });
  size_t smallRings = rings.size();
  for (RingOp ring : kernel.getBody()->getOps<RingOp>()) {
    RingSpan span = spanOf(ring);
    numbers[ring] = rings.size();
    bool stashed = llvm::any_of(ring->getUsers(), llvm::IsaPred<StashOp>);
    RingLayout &own =
        rings.emplace_back(RingLayout{.stages = ring.getType().getStages(),
                                      .stageBytes = span.stageBytes,
                                      .readers = isAccumulated(ring) ? 1 : consumerWarps,
                                      .data = static_cast<int64_t>(ring.getOffset().value_or(0)),
                                      .stride = span.stride,
                                      .writers = producerThreads == 0 ? consumerThreads
                                                 : stashed            ? consumerWarps
                                                                      : 1});
    bytes = std::max(bytes, own.data + (own.stages - 1) * own.stride + own.stageBytes);
  }
  kernel.walk([&](RelayOp relay) {
    rings[numberOf(relay.getFrom())].readers = rings[numberOf(relay.getRing())].writers =
        teamOf(relay.getRing()).warps;
  });
  if (holds<SignalOp>(roleOf<ProducerOp>(kernel))) {
    signals = rings.size();
    rings.push_back({.stages = 2, .stageBytes = 0, .readers = 1, .writers = consumerWarps});
  }
  kernel.walk([&](LocalOp local) {
    locals[local] = bytes;
    bytes += static_cast<int64_t>(llvm::alignTo(4 * local.getType().getShape()[0], kPieceBytes));
  });
  int64_t exchanged = locals.empty() ? 0 : 8 * consumerWarps;
  kernel.walk([&](LeadOp lead) {
    int64_t words = 0;
    for (Value result : handedOver(lead))
      words += shapeOf(result.getType()).registerCount();
    exchanged = std::max(exchanged, 4 * words * kGroupThreads);
  });
  exchange = std::exchange(bytes, bytes + exchanged);
  for (RingLayout &ring : llvm::reverse(MutableArrayRef(rings).take_front(smallRings)))
    ring.data = std::exchange(bytes, bytes + ring.stages * ring.stride);
  for (RingLayout &ring : rings)
    ring.barriers = std::exchange(bytes, bytes + 2 * ring.stages * kBarrierBytes);
  if (inStep)
    for (RingLayout &ring : MutableArrayRef(rings).slice(smallRings, numbers.size())) {
      ring.barriers = rings[smallRings].barriers;
      ring.writers = static_cast<int64_t>(numbers.size());
    }
}

static Stage stageOf(Emitter &b, Value memory, const RingLayout &ring, Value index) {
  auto at = [&](int64_t first, int64_t stride) {
    return b.offset(memory, b.getI8Type(), b.add(b.mul(index, stride), first));
  };
  return {at(ring.data, ring.stride), at(ring.barriers, 2 * kBarrierBytes),
          at(ring.barriers + kBarrierBytes, 2 * kBarrierBytes), index};
}

Stage RingCursors::stageAt(size_t ring, Value index) {
  return stageOf(b, memory, layout.rings[ring], index);
}

void RingCursors::initialize(Emitter &b, const SharedLayout &layout, Value memory) {
  DenseSet<int64_t> done;
  for (const RingLayout &ring : layout.rings) {
    if (ring.stages == 0 || !done.insert(ring.barriers).second)
      continue;
    for (int64_t index = 0; index < ring.stages; ++index) {
      Stage stage = stageOf(b, memory, ring, b.i32(index));
      b.make<NVVM::MBarrierInitOp>(stage.full, b.i32(ring.writers), Value());
      b.make<NVVM::MBarrierInitOp>(stage.free, b.i32(ring.readers), Value());
    }
  }
  if (layout.producerThreads != 0)
    b.make<NVVM::FenceMbarrierInitOp>();
}

RingCursors::RingCursors(Emitter &b, const SharedLayout &layout, Value memory, bool trapOnStall)
    : b(b), layout(layout), memory(memory), trapOnStall(trapOnStall) {
  for (size_t ring = 0; ring < layout.rings.size(); ring += kCursorsPerWord) {
    words.push_back(b.stackSlot(b.getI32Type()));
    b.store(b.i32(0), words.back());
  }
}

void RingCursors::await(Value barrier, Value parity) {
  bool suspends = infoOf(layout.target).hasTma;
  if (suspends && !trapOnStall) {
    b.make<NVVM::MBarrierTryWaitParityOp>(barrier, parity, b.i32(kSuspendTime));
    return;
  }
  auto now = [&]() -> Value { return b.make<NVVM::GlobalTimerOp>(b.getI64Type()); };
  Value deadline = trapOnStall ? b.add(now(), kStallTime) : nullptr;
  auto stillWaiting = [&](ValueRange) {
    if (suspends)
      return b.eq(b.make<NVVM::MBarrierTryWaitOp>(b.getI1Type(), barrier, parity, Value()), 0);
    return b.eq(inEveryLane(b, b.make<NVVM::MBarrierTestWaitOp>(b.getI1Type(), barrier, parity)),
                0);
  };
  b.loopWhile({}, stillWaiting, [&](ValueRange) {
    if (deadline)
      b.when(b.gt(now(), deadline), [&] { b.make<LLVM::Trap>(); });
    return Values();
  });
}

Stage RingCursors::advance(size_t ring, bool filling, bool waits) {
  const RingLayout &where = layout.rings[ring];
  Value slot = words[ring / kCursorsPerWord], word = b.load(b.getI32Type(), slot);
  auto shift = static_cast<int64_t>(ring % kCursorsPerWord) * (kStageBits + 1);
  Value index = b.bitAnd(b.shiftRight(word, shift), llvm::PowerOf2Ceil(where.stages) - 1);
  Value phase = b.bitAnd(b.shiftRight(word, shift + kStageBits), 1);
  Stage stage = stageOf(b, memory, where, index);
  // A new barrier counts its phase before the first as complete, so every stage starts free.
  if (waits)
    await(filling ? stage.free : stage.full, filling ? b.bitXor(phase, 1) : phase);
  int64_t last = where.stages - 1;
  Value wrapped = b.bitXor(word, (last | 1 << kStageBits) << shift);
  b.store(b.select(b.eq(index, last), wrapped, b.add(word, int64_t{1} << shift)), slot);
  return stage;
}

Stage RingCursors::awaitRefilled(size_t ring) {
  Value slot = words[ring / kCursorsPerWord], before = b.load(b.getI32Type(), slot);
  awaitFree(ring);
  b.store(before, slot);
  return awaitFull(ring);
}

Value RingCursors::parityOf(size_t ring) {
  Value cursor = b.shiftRight(b.load(b.getI32Type(), words[ring / kCursorsPerWord]),
                              ring % kCursorsPerWord * (kStageBits + 1));
  return b.bitAnd(b.add(cursor, b.mul(b.shiftRight(cursor, kStageBits), layout.rings[ring].stages)),
                  1);
}

void RingCursors::publish(const Stage &stage) {
  b.make<NVVM::MBarrierArriveOp>(Type(), stage.full, Value());
}

void RingCursors::release(const Stage &stage) {
  if (layout.producerThreads != 0)
    return predicatedArrive(b, electOne(b), stage.free);
  // Here the lanes have read the stage themselves.
  b.make<NVVM::SyncWarpOp>(b.i32(-1));
  predicatedArrive(b, b.eq(b.rem(threadIndex(b), kWarpThreads), 0), stage.free);
}

} // namespace raddle::nvidia

// The producer: one thread that starts the copies and claims the work. Its warp helps it scan.
#include "Conversion/TileToGPU/Copies/Copiers.h"
#include "Conversion/TileToGPU/Copies/Lookahead.h"
#include "Conversion/TileToGPU/Copies/Pieces.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

#include <numeric>

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// The stream after `push` if all of its pushes are ordered early, or else null. Its first step
/// then goes before `push`, whose stage the item before may hold until its very end.
StreamOp streamThatOvertakes(PushOp push) {
  Operation *next = push->getNextNode();
  while (next && (isScalarOp(next) || isa<RowsOp, SendOp, PushOp>(next)))
    next = next->getNextNode();
  auto stream = dyn_cast_or_null<StreamOp>(next);
  if (!stream || !isa<ForWorkOp>(push->getParentOp()) || !push.getRing().hasNUses(2) ||
      !holds<PushOp>(stream) || holds<RelayOp>(stream))
    return nullptr;
  auto suits = [&](PushOp own) {
    return WalkResult(
        success(own->getParentOp() == stream && own.getRing().hasNUses(2) && isOrderedEarly(own)));
  };
  return stream.walk(suits).wasInterrupted() ? nullptr : stream;
}

class Producer final : public Role {
public:
  Producer(Emitter &builder, const KernelFrame &frame, bool alone)
      : Role(builder, frame), alone(alone) {}

  void emit(ProducerOp role) {
    role.walk([&](PushOp push) {
      if (!isGathered(push) && frame.layout.keepsEntries())
        lookaheads.add(b, push, pagesTogether(push));
    });
    Role::lower(*role.getBody());
    byOneLane([&] { dismissCopiers(b, rings); });
  }

private:
  Lookaheads lookaheads;
  /// The pushes that each stream overtakes.
  DenseMap<Operation *, SmallVector<PushOp>> overtaken;
  /// Whether one lane runs the code that is being emitted.
  bool alone;

  /// A warp always elects the same lane, and only that one's cursors move.
  void byOneLane(function_ref<void()> emit) {
    if (alone)
      return emit();
    alone = true;
    b.when(electOne(b), emit);
    alone = false;
    b.make<NVVM::SyncWarpOp>(b.i32(-1));
  }

  /// Does the pushes that `stream` overtakes, if `number` is less than 1.
  void catchUp(StreamOp stream, Value number) {
    if (SmallVector<PushOp> pushes = overtaken.lookup(stream); !pushes.empty())
      byOneLane([&] {
        b.when(b.lt(scalar(number), 1), [&] {
          for (PushOp push : pushes)
            lower(push);
        });
      });
  }

  void lowerTileOp(Operation *op) override {
    if (auto stream = dyn_cast<StreamOp>(op))
      catchUp(stream, stream.getSteps());
    if (op->getNumResults() != 0 || holds<ScanOp>(op) || op->getParentOfType<ScanOp>() ||
        isa<KernelOp>(op->getParentOp()))
      return Role::lowerTileOp(op);
    byOneLane([&] { Role::lowerTileOp(op); });
  }

  /// Several pages are looked up at once, so that their reads overlap; as many as registers allow.
  int64_t pagesTogether(PushOp push) const {
    int64_t pages = push.getRing().getType().getTile().getRows() / boxOf(push).second;
    int64_t together = frame.layout.producerRegisters > 48 ? 8 : 4;
    while (pages % together != 0)
      --together;
    return together;
  }

  Value claimNext(Value item) override {
    if (alone)
      return claimAlone(item);
    Value slot = b.stackSlot(b.getI32Type());
    b.store(b.i32(0), slot);
    byOneLane([&] { b.store(claimAlone(item), slot); });
    return greatestOfWarp(b, b.load(b.getI32Type(), slot));
  }

  Value claimAlone(Value item) {
    auto [count, counter] = work();
    Value blocks = workingBlocks();
    auto claim = [&]() -> Values {
      // A queue's counter wraps to 0 at the last claim, which is one for each item.
      bool wraps = static_cast<bool>(queueOf(frame.kernel));
      Value last = b.sub(claimsFirst() ? b.add(count, blocks) : count, 1);
      Value before = b.make<LLVM::AtomicRMWOp>(
          wraps ? LLVM::AtomicBinOp::uinc_wrap : LLVM::AtomicBinOp::add, counter,
          wraps ? last : b.i32(1), LLVM::AtomicOrdering::monotonic, "device");
      return {claimsFirst() ? b.sub(before, blocks) : before};
    };
    Value counted = b.ne(b.make<LLVM::PtrToIntOp>(b.getI64Type(), counter), 0);
    if (!claimsFirst())
      counted = b.bitAnd(counted, b.lt(blocks, frame.items));
    Value next = b.add(b.choose(counted, claim, [&] { return Values{item}; })[0], blocks);
    next = b.select(b.lt(next, count), next, frame.items);
    Stage stage = rings.awaitFree(SharedLayout::kClaims);
    b.store(next, stage.data);
    rings.publish(stage);
    return next;
  }

  void lowerLeaf(Operation *op) override {
    if (auto push = dyn_cast<PushOp>(op)) {
      if (StreamOp stream = streamThatOvertakes(push))
        return overtaken[stream].push_back(push);
      lower(push);
      if (auto stream = dyn_cast<StreamOp>(op->getParentOp());
          stream && llvm::to_vector(stream.getBody()->getOps<PushOp>()).back() == push)
        catchUp(stream, stream.getStep());
      return;
    }
    if (auto relay = dyn_cast<RelayOp>(op))
      return orderRelay(b, rings, relay);
    if (auto sum = dyn_cast<AccumulateOp>(op))
      return orderSum(b, rings, sum, scalars);
    if (auto signal = dyn_cast<SignalOp>(op))
      return orderSignal(b, rings, signal, scalars);
    Stage stage = rings.awaitFree(SharedLayout::kSends);
    for (auto [i, original] : llvm::enumerate(cast<SendOp>(op).getValues())) {
      Value value = scalar(original);
      b.store(value.getType().isInteger(1) ? b.narrow(value) : value,
              b.offset(stage.data, b.getI64Type(), i));
    }
    rings.publish(stage);
  }

  /// One instruction takes the aligned bytes from the first row's start to the last one's end.
  void prefetch(PrefetchOp op) override {
    constexpr int64_t kMostBytes = 64 << 10;
    Window from = windowOf(op.getView(), op.getIndices());
    if (from.step)
      return;
    Line first = from.line(b, 0, 0);
    Value more = b.sub(b.min(b.sub(from.rows, from.row), op.getRows()), 1);
    auto addressOf = [&](Value pointer) -> Value {
      return b.make<LLVM::PtrToIntOp>(b.getI64Type(), pointer);
    };
    Value begin = b.bitAnd(b.add(addressOf(first.start), kPieceBytes - 1), -kPieceBytes);
    Value end = addressOf(from.line(b, more, b.sub(from.columns, from.column)).start);
    Value bytes = b.sub(b.bitAnd(end, -kPieceBytes), begin);
    byOneLane([&] {
      b.when(b.bitAnd(first.has(b, 0), b.within(b.sub(bytes, 1), kMostBytes)), [&] {
        b.make<NVVM::CpAsyncBulkPrefetchOp>(b.make<LLVM::IntToPtrOp>(from.base.getType(), begin),
                                            b.narrow(bytes), Value());
      });
    });
  }

  void lower(PushOp push) {
    auto rows = push.getView().getDefiningOp<RowsOp>();
    TensorMap map = frame.tensorMaps.lookup(boxOf(push));
    // TMA needs a box to start on a multiple of 16 bytes.
    int64_t piece = pieceColumnsOf(push.getRing().getType().getTile());
    Value aligned = b.bitAnd(map.usable, b.eq(b.rem(scalar(push.getIndices().back()), piece), 0));
    auto order = [&] {
      orderCopy(b, rings, push, scalars, aligned,
                isOrderedEarly(push) ? rings.pass(frame.layout.numberOf(push.getRing()))
                                     : awaitFree(push));
    };
    if (isGathered(push))
      return order();
    auto start = [&] {
      if (rows && rows.getTable())
        copyPages(push, map.address);
      else
        copyBox(push, map.address, coordinatesOf(push), expectCopies(push), b.i32(0));
    };
    b.when(rows ? b.bitAnd(aligned, isWhole(push)) : aligned, start, order);
  }

  Stage awaitFree(PushOp push) { return rings.awaitFree(frame.layout.numberOf(push.getRing())); }

  /// Whether TMA, which copies whole boxes, reads no row that an `rtile.rows` leaves out.
  Value isWhole(PushOp push) {
    Window from = windowOf(push.getView(), push.getIndices());
    int64_t height = push.getRing().getType().getTile().getRows();
    Value inside =
        b.bitAnd(b.le(from.firstRow, from.row), b.le(from.row, b.sub(from.rows, height)));
    return from.pages ? b.bitAnd(inside, b.eq(b.rem(from.row, boxOf(push).second), 0)) : inside;
  }

  /// The next stage, which is full once TMA has written all its bytes.
  Stage expectCopies(PushOp push) {
    Stage stage = awaitFree(push);
    b.make<NVVM::MBarrierArriveExpectTxOp>(
        Type(), stage.full, b.i32(storedTile(push.getRing().getType().getTile()).getBytes()),
        NVVM::MemScopeKind::CTA, /*relaxed=*/false, Value());
    return stage;
  }

  Values coordinatesOf(PushOp push) {
    auto rows = push.getView().getDefiningOp<RowsOp>();
    Values at = rows ? Values(rows.getIndices()) : Values();
    llvm::append_range(at, push.getIndices());
    return loweredValuesOf(at);
  }

  void copyPages(PushOp push, Value map) {
    Window from = windowOf(push.getView(), push.getIndices());
    int64_t height = push.getRing().getType().getTile().getRows(), box = boxOf(push).second;
    bool wholePages = box == push.getView().getDefiningOp<RowsOp>().getPageSize();
    Values at = coordinatesOf(push);
    int64_t together = pagesTogether(push);
    auto read = [&](Value first, Value wanted) -> Values {
      Window batch = from;
      batch.row = b.add(from.row, first);
      return llvm::map_to_vector(llvm::seq(together),
                                 [&](int64_t i) { return batch.readPage(b, i * box, wanted); });
    };
    // Only a whole tile comes here. Its first pages are read before the wait.
    auto readFirst = [&](int64_t ahead) {
      return read(b.i32(ahead),
                  ahead == 0 ? b.constant(b.getI1Type(), 1) : from.hasRow(b, ahead + height - 1));
    };
    const Lookahead *lookahead = lookaheads.find(push);
    Values entries = lookahead ? lookahead->entries(from, height, readFirst) : readFirst(0);
    Stage stage = expectCopies(push);
    auto copyBatch = [&](Value first, ValueRange batch) {
      for (auto [i, id] : llvm::enumerate(from.pages->forCopyEngine(b, batch))) {
        Value row = b.add(first, i * box);

        at[0] = id;
        at[at.size() - 2] = wholePages ? b.i32(0) : b.rem(b.add(from.row, row), from.period);
        copyBox(push, map, at, stage, row);
      }
    };
    if (together * box == height) {
      copyBatch(b.i32(0), entries);
    } else {
      b.loop(0, height, together * box, entries, [&](Value first, ValueRange batch) {
        copyBatch(first, batch);
        Value next = b.add(first, together * box);
        return read(next, b.lt(next, height));
      });
    }
    prefetchToL2(b, from.pageEntry(b, 4 * height));
  }

  /// Copies the box at `at` into each panel of a stage, from `row` on.
  void copyBox(PushOp push, Value map, const Values &at, const Stage &stage, Value row) {
    TileType tile = storedTile(push.getRing().getType().getTile());
    Type inCluster = b.pointerType(static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
    Value hint = cacheHint(b, frame.kernel);
    // A block's shared addresses are also its own in the cluster; a cast would go through 64 bits.
    Value start =
        b.add(b.make<LLVM::PtrToIntOp>(b.getI32Type(), stage.data), b.mul(row, kPanelRowBytes));
    // A tensor map counts columns in units of two bytes.
    constexpr int64_t kUnitBytes = 2;
    Value column = tile.getElementBytes() < kUnitBytes
                       ? b.make<arith::ShRSIOp>(at.back(), b.i32(1))
                       : b.mul(at.back(), tile.getElementBytes() / kUnitBytes);
    for (int64_t panel = 0; panel < tile.getColumns() / panelColumnsOf(tile); ++panel) {
      Values innermostFirst(at.rbegin(), at.rend());
      innermostFirst[0] = b.add(column, panel * kPanelRowBytes / kUnitBytes);
      Value to = b.add(start, panel * tile.getRows() * kPanelRowBytes);
      b.make<NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp>(
          b.make<LLVM::IntToPtrOp>(inCluster, to), map, innermostFirst, stage.full, ValueRange(),
          Value(), hint, NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, nullptr, Value());
    }
  }
};

} // namespace

Value cacheHint(Emitter &b, KernelOp kernel) {
  // The value of `createpolicy.fractional.L2::evict_first`.
  constexpr int64_t kEvictFirst = 0x12F0000000000000;
  return kernel.getScheduleOrDefault().getOnce() ? b.i64(kEvictFirst) : nullptr;
}

bool isFencedLate(PushOp push) {
  // A decode often ends in a partial tile, and its values, its relays and the next item's queries
  // would each wait behind that. Halves, which their dots bound, are spared the fence.
  auto kernel = push->getParentOfType<KernelOp>();
  return isGathered(push) ||
         (push.getView().getDefiningOp<RowsOp>() && kernel.getScheduleOrDefault().getOnce() &&
          (holds<RelayOp>(kernel) || !holds<LeadOp>(kernel)));
}

bool isFencedLate(StashOp stash) {
  for (Operation *user : stash.getRing().getUsers())
    if (auto sum = dyn_cast<AccumulateOp>(user))
      return !sum.getCounts();
  return stash->getParentOfType<KernelOp>().getScheduleOrDefault().getDefer();
}

Box boxOf(PushOp push) {
  auto rows = push.getView().getDefiningOp<RowsOp>();
  int64_t height = push.getRing().getType().getTile().getRows();
  return {rootView(push.getView()),
          rows && rows.getTable() ? std::gcd(height, rows.getPageSize()) : height};
}

void emitProducer(Emitter &b, const KernelFrame &frame, ProducerOp role) {
  if (holds<ScanOp>(role))
    Producer(b, frame, /*alone=*/false).emit(role);
  else
    b.when(electOne(b), [&] { Producer(b, frame, /*alone=*/true).emit(role); });
}

} // namespace raddle::nvidia

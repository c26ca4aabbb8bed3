// A work item's buffers, its loops, and its loads and stores.
#include "Conversion/TileToCPU/WorkItem.h"

#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::cpu {
namespace {

Value loadIf(Emitter &b, Value condition, Type type, Value address) {
  return b.choose(
      condition, [&] { return Values{b.load(type, address)}; },
      [&] { return Values{b.constant(type, 0)}; })[0];
}

void storeIf(Emitter &b, Value condition, ValueRange value, Value address) {
  b.when(condition, [&] { b.store(value[0], address); });
}

void storeFirstIf(Emitter &b, Value condition, Value value, Value address) {
  b.when(condition, [&] {
    b.make<LLVM::AtomicCmpXchgOp>(address, b.i32(0), value, LLVM::AtomicOrdering::monotonic,
                                  LLVM::AtomicOrdering::monotonic);
  });
}

constexpr Predication kBranches = {loadIf, loadIf, storeIf, storeFirstIf};

/// Whether only dots use a tile, and as their second operand.
bool isSecondOperand(LoadOp op) {
  return llvm::all_of(readersOf(op), [&](Operation *reader) {
    auto dot = dyn_cast<DotOp>(reader);
    return dot && wholeOf(dot.getA()) != op.getTile() && dot.getInit() != op.getTile();
  });
}

/// Whether each of a tile's uses reads each element about once, as it is in memory.
bool isWorthReadingInPlace(LoadOp op) {
  return isSecondOperand(op) && !op.getTransposed() && !isWritten(rootView(op.getView())) &&
         op.getType().getElementType().getIntOrFloatBitWidth() > 16 &&
         llvm::all_of(readersOf(op), [](Operation *reader) {
           auto dot = cast<DotOp>(reader);
           return dot.getTransposed() || dot.getType().getRows() <= kFewRows;
         });
}

/// Whether `next` is a dot's result that can be computed straight into the buffer of `carried`.
bool canReplace(Value next, BlockArgument carried) {
  auto dot = next.getDefiningOp<DotOp>();
  auto isEarlierMap = [&](Operation *user) {
    return isa<MapOp>(user) && user->getBlock() == dot->getBlock() && user->isBeforeInBlock(dot);
  };
  return dot && dot->hasOneUse() && dot->getBlock() == carried.getOwner() &&
         llvm::all_of(carried.getUsers(), isEarlierMap);
}

} // namespace

WorkItem::WorkItem(Emitter &builder, ValueRange parameters, int64_t accumulators)
    : KernelLowering(builder, kBranches), words(parameters[0]), item(parameters[1]),
      memory(parameters[2]), accumulators(accumulators) {}

int64_t WorkItem::lower(KernelOp kernel) {
  Values flat;
  for (auto [i, type] : llvm::enumerate(flatTypes(kernel)))
    flat.push_back(b.load(type, b.offset(words, b.getI64Type(), i)));
  bindArguments(kernel, flat, 0);
  lowerBlock(*kernel.getBody());
  return bytes;
}

void WorkItem::lowerTileOp(Operation *op) {
  llvm::TypeSwitch<Operation *>(op)
      .Case<ForWorkOp, scf::IfOp, StreamOp, ScanOp, LoadOp, StoreOp, SplatOp, IotaOp, MapOp,
            ConvertOp, UnzipOp, StackOp, UnstackOp, UnpackOp, PackOp, ReduceOp, DotOp, LocalOp,
            HalfOp, LeadOp, ColumnsOp, RowOp, AccumulateOp, CollectOp, ReviseOp>(
          [&](auto known) { lower(known); })
      .Case<ConsumersOp, RingOp, PushOp, StashOp, RelayOp, AcquireOp, FetchOp, ReleaseOp,
            StartDotOp, WaitOp, SignalOp, AwaitOp>([&](auto known) { lower(known); })
      // The producer is empty, and one thread stands for all consumers.
      .Case<ProducerOp, TakeTurnOp, PassTurnOp>([](Operation *) {})
      .DefaultUnreachable("kernels whose producer does work are refused");
}

Value WorkItem::reserve(int64_t size) {
  Value start = b.offset(memory, b.getI8Type(), b.i64(bytes));
  bytes += static_cast<int64_t>(llvm::alignTo(size, Buffer::kAlignment));
  return start;
}

Buffer WorkItem::allocate(TileType type) { return {type, reserve(Buffer::bytesFor(type))}; }

Buffer WorkItem::allocateTransposed(TileType type) {
  return allocate(
      TileType::get(b.getContext(), {type.getColumns(), type.getRows()}, type.getElementType()));
}

Buffer WorkItem::transposed(const Buffer &buffer, bool wanted) {
  if (!wanted)
    return buffer;
  Buffer turned = allocateTransposed(buffer.type);
  transpose(b, buffer, turned);
  return turned;
}

Buffer WorkItem::define(Value tile) {
  TileType type = heldTile(tile.getType());
  Buffer buffer = inherited.contains(tile) ? Buffer{type, inherited[tile]} : allocate(type);
  scalars.map(tile, buffer.data);
  return buffer;
}

std::optional<Buffer> WorkItem::optionalBuffer(Value tile) {
  return tile ? std::optional(bufferOf(tile)) : std::nullopt;
}

void WorkItem::lower(ForWorkOp op) {
  Value number = b.cast(item, b.getI32Type());
  scalars.map(Value(op.getBody()->getArgument(0)), number);
  auto run = [&] {
    if (!hasHalves(op->getParentOfType<KernelOp>()))
      return lowerItem(*op.getBody());
    b.loop(b.i32(0), 2, 1, [&](Value which) {
      half = which;
      lowerItem(*op.getBody());
    });
  };
  if (!op.getQueue())
    return run();
  b.when(b.lt(number, readQueue(op.getQueue(), b.add(number, 1)).first), run);
}

void WorkItem::lower(LeadOp op) {
  lowerBlock(*op.getBody());
  for (auto [result, yielded] :
       llvm::zip(op.getResults(), op.getBody()->getTerminator()->getOperands()))
    scalars.map(Value(result), scalar(yielded));
}

void WorkItem::lower(ScanOp op) {
  auto own = [](Emitter &, Value value, Value) { return value; };
  lowerScan(op, {1, b.i32(0), own});
}

void WorkItem::lower(ReviseOp op) {
  Buffer measure = bufferOf(op.getMeasure());
  auto check = [&](Value i, ValueRange soFar) -> Values {
    Value element = b.load(measure.element(), b.offset(measure.data, measure.element(), i));
    return {b.bitAnd(soFar[0], b.le(element, op.getLimit().convertToDouble()))};
  };
  Value holds =
      b.loop(0, measure.rows() * measure.columns(), 1, b.constant(b.getI1Type(), 1), check)[0];
  scalars.map(op.getResults(), b.choose(
                                   holds, [&] { return loweredValuesOf(op.getGuesses()); },
                                   [&] { return lowerBranch(op.getBody()); }));
}

void WorkItem::lower(StreamOp op) {
  // A carried tile has a buffer of its own, and the loop carries that buffer's address.
  auto moveInto = [&](ValueRange sources, ValueRange homes) {
    Values next;
    for (auto [source, home] : llvm::zip(sources, homes)) {
      if (TileType type = heldTile(source.getType()); type && scalar(source) != home)
        copy(b, bufferOf(source), {type, home});
      next.push_back(heldTile(source.getType()) ? home : scalar(source));
    }
    return next;
  };
  Values homes;
  for (Type type : op.getResultTypes())
    homes.push_back(heldTile(type) ? allocate(heldTile(type)).data : nullptr);
  for (auto [next, carried, home] : llvm::zip(op.getYielded(), op.getCarried(), homes))
    if (canReplace(next, cast<BlockArgument>(carried)))
      inherited[next] = home;
  auto step = [&](Value index, ValueRange carried) {
    scalars.map(Value(op.getStep()), index);
    for (auto [argument, value, home] : llvm::zip(op.getCarried(), carried, homes))
      scalars.map(Value(argument), home ? home : value);
    lowerBlock(*op.getBody());
    // A tile that may be in a home is set aside before any home is overwritten.
    for (Value yielded : op.getYielded()) {
      if (heldTile(yielded.getType()) && yielded.getParentBlock() == op.getBody() &&
          (isa<BlockArgument>(yielded) ||
           isa<scf::IfOp, LeadOp, ReviseOp>(yielded.getDefiningOp()))) {
        Buffer old = bufferOf(yielded);
        copy(b, old, define(yielded));
      }
    }
    return moveInto(op.getYielded(), homes);
  };
  scalars.map(op.getResults(),
              b.loop(0, scalar(op.getSteps()), 1, moveInto(op.getInits(), homes), step));
}

void WorkItem::lower(LoadOp op) {
  Window from = windowOf(op.getView(), op.getIndices(), op.getColumn());
  if (isSecondOperand(op)) {
    if (std::optional<Window> next = Upcoming::windowAfter(b, op, from, scalars))
      upcoming.try_emplace(op, b, *next, op.getType(), reserve(Upcoming::bytesFor(op.getType())));
  }
  if (isWorthReadingInPlace(op) && !from.period && !from.step) {
    Buffer own = define(op);
    Values place = b.choose(
        from.holds(b, op.getType()),
        [&] { return Values{from.line(b, 0, 0).start, from.rowStride}; },
        [&] {
          loadWindow(b, from, own);
          return Values{own.data, b.i64(own.columns())};
        });
    scalars.map(op.getTile(), place[0]);
    strides[op] = place[1];
    return;
  }
  if (!op.getTransposed())
    return loadWindow(b, from, define(op));
  Buffer stored = allocateTransposed(op.getType());
  loadWindow(b, from, stored);
  transpose(b, stored, define(op));
}

void WorkItem::lower(StoreOp op) {
  storeWindow(b, transposed(bufferOf(op.getTile()), op.getTransposed()),
              windowOf(op.getView(), op.getIndices(), op.getColumn()));
}

} // namespace raddle::cpu

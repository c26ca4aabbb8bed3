// Gives each tile a buffer in its thread's memory, and each op a loop nest over vectors.
#include "Conversion/Support/KernelLowering.h"
#include "Conversion/TileToCPU/Algebra.h"
#include "Conversion/TileToCPU/Codes.h"
#include "Conversion/TileToCPU/Ring.h"
#include "Conversion/TileToCPU/Sums.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/Dialect/Vector/IR/VectorOps.h"
#include "raddle/Conversion/Passes.h"
#include "llvm/ADT/MapVector.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace raddle::tile;
using namespace raddle::cpu;

namespace raddle {
#define GEN_PASS_DEF_CONVERTTILETOCPU
#include "raddle/Conversion/Passes.h.inc"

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

/// Lowers a kernel into the body of a RaddleWorkItem. A tile or a stage maps to its buffer's
/// address.
class WorkItem final : KernelLowering {
public:
  WorkItem(Emitter &builder, ValueRange parameters, int64_t accumulators)
      : KernelLowering(builder, kBranches), words(parameters[0]), item(parameters[1]),
        memory(parameters[2]), accumulators(accumulators) {}

  /// Returns the bytes of its buffers.
  int64_t lower(KernelOp kernel);

private:
  void lowerTileOp(Operation *op) override;

  Value reserve(int64_t size);
  Buffer allocate(TileType type);
  Buffer allocateTransposed(TileType type);
  Buffer transposed(const Buffer &buffer, bool wanted);
  Buffer define(Value tile);
  Buffer bufferOf(Value tile) {
    return {heldTile(tile.getType()), scalar(tile), strides.lookup(tile)};
  }
  std::optional<Buffer> optionalBuffer(Value tile);

  void lower(ForWorkOp op);
  void lower(scf::IfOp op);
  void lower(StreamOp op);
  void lower(ScanOp op);
  void lower(LocalOp op) { scalars.map(op.getView(), reserve(4 * op.getType().getShape()[0])); }
  void lower(HalfOp op) { scalars.map(op.getHalf(), half); }
  void lower(LeadOp op);
  void lower(ColumnsOp op);
  void lower(RowOp op);
  void lower(LoadOp op);
  void lower(StoreOp op);
  void lower(SplatOp op);
  void lower(IotaOp op);
  Value readLanes(ReadOp op, const Values &indices, int64_t lanes);
  void writeLanes(WriteOp op, const Values &operands, int64_t lanes);
  void lower(MapOp op);
  void lower(ConvertOp op);
  void lower(UnzipOp op);
  void lower(StackOp op);
  void lower(UnstackOp op);
  void lower(UnpackOp op);
  void lower(PackOp op) { pack(b, op.getFormat(), bufferOf(op.getInput()), define(op)); }
  /// A dot's factor, widened if it holds codes.
  Buffer factorOf(Value tile);
  void lower(ReduceOp op);
  template <typename Dot> void lowerDot(Dot op);
  void lower(DotOp op) { lowerDot(op); }

  void lowerItem(Block &body);
  const Ring &ringOf(Value ring) const { return rings.find(ring)->second; }
  void lower(ConsumersOp op) { lowerBlock(*op.getBody()); }
  void lower(RingOp op);
  void lower(PushOp op);
  void lower(StashOp op);
  void lower(RelayOp op);
  void lower(AcquireOp op);
  void lower(FetchOp op) { copy(b, bufferOf(op.getStage()), define(op)); }
  void lower(ReleaseOp op);
  void lower(StartDotOp op) { inFlight[op->getBlock()].push_back(op); }
  void lower(WaitOp op);
  void lower(SignalOp op);
  void lower(AwaitOp op);
  Line sumAt(Value sums, Value index) {
    return windowAt(sums, {scalar(index), b.i32(0)}).line(b, 0, 0);
  }
  void lower(AccumulateOp op);
  void lower(CollectOp op) { collect(b, sumAt(op.getSums(), op.getIndex()), define(op)); }

  Value words, item, memory;
  /// Which half of the item is running, if it has halves.
  Value half;
  /// Of the tiles that may be read in place, or that are some columns of another.
  DenseMap<Value, Value> strides;
  DenseMap<Value, Upcoming> upcoming;
  /// The buffers of the tiles that take a carried tile's place.
  DenseMap<Value, Value> inherited;
  llvm::MapVector<Value, Ring> rings;
  /// Each stage's number in its ring.
  DenseMap<Value, Value> stageNumbers;
  /// The dots of each block that have started and not yet run, oldest first.
  DenseMap<Block *, SmallVector<StartDotOp>> inFlight;
  /// Whether the item is running again because it misused a ring.
  Value spoiled;
  int64_t accumulators;
  int64_t bytes = 0;
};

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
            HalfOp, LeadOp, ColumnsOp, RowOp, AccumulateOp, CollectOp>(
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

void WorkItem::lower(ColumnsOp op) {
  Buffer whole = bufferOf(op.getInput());
  Value first = b.i32(op.getFrom());
  if (op.getHalved())
    first = b.add(first, b.mul(half, heldTile(op.getType()).getColumns()));
  scalars.map(op.getTile(), b.offset(whole.data, whole.element(), first));
  strides[op] = whole.stride ? whole.stride : b.i64(whole.columns());
}

void WorkItem::lower(RowOp op) {
  Buffer whole = bufferOf(op.getInput());
  fill(b, define(op), [&](Value, Value column, int64_t lanes) {
    return whole.load(b, op.getRow(), column, lanes);
  });
}

void WorkItem::lower(AccumulateOp op) {
  const Ring *ring = isa<RingType>(op.getSource().getType()) ? &ringOf(op.getSource()) : nullptr;
  Value stage = ring ? ring->acquire(b) : nullptr;
  Buffer tile = ring ? ring->bufferOf(b, stage) : bufferOf(op.getSource());
  Line sum = sumAt(op.getSums(), op.getIndex());
  auto inTurn = [&] {
    addInTurn(b, tile, sum, windowOf(op.getCounts(), op.getIndex()).line(b, 0, 0),
              scalar(op.getTurn()));
  };
  // An item that runs again has had its turns, and only spoils the sums.
  if (op.getTurn() && spoiled)
    b.when(spoiled, [&] { addAtomically(b, tile, sum); }, inTurn);
  else if (op.getTurn())
    inTurn();
  else
    addAtomically(b, tile, sum);
  if (ring)
    ring->release(b, stage);
}

void WorkItem::lowerItem(Block &body) {
  if (rings.empty())
    return lowerBlock(body);
  // A misuse may show only after the item has stored its results, as a missing release does. So
  // the item then runs once more, with NaN in every stage.
  Value yes = b.constant(b.getI1Type(), 1), no = b.constant(b.getI1Type(), 0);
  b.loopWhile(
      {yes, no}, [](ValueRange state) { return state[0]; },
      [&](ValueRange state) -> Values {
        spoiled = state[1];
        for (const Ring &ring : llvm::make_second_range(rings))
          ring.reset(b);
        lowerBlock(body);
        Value misused = no;
        for (const Ring &ring : llvm::make_second_range(rings))
          misused = b.bitOr(misused, ring.wasMisused(b));
        return {b.select(spoiled, no, misused), yes};
      });
}

void WorkItem::lower(SignalOp op) {
  Line count = windowOf(op.getView(), op.getIndex()).line(b, 0, 0);
  b.when(count.has(b, 0), [&] {
    b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add, count.start, scalar(op.getAmount()),
                              LLVM::AtomicOrdering::monotonic);
  });
}

/// The launch before has ended, so another count would leave a GPU waiting for ever.
void WorkItem::lower(AwaitOp op) {
  if (rings.empty())
    return;
  Line count = windowOf(op.getView(), op.getIndex()).line(b, 0, 0);
  b.when(count.has(b, 0), [&] {
    rings.front().second.misuseIf(
        b, b.ne(b.load(b.getI32Type(), count.start), scalar(op.getAmount())));
  });
}

void WorkItem::lower(ScanOp op) {
  auto own = [](Emitter &, Value value, Value) { return value; };
  lowerScan(op, {1, b.i32(0), own});
}

void WorkItem::lower(scf::IfOp op) {
  auto run = [&](Block *block) -> Values {
    if (!block)
      return {};
    lowerBlock(*block);
    return llvm::map_to_vector(block->getTerminator()->getOperands(),
                               [&](Value value) { return scalar(value); });
  };
  scalars.map(op.getResults(), b.choose(
                                   scalar(op.getCondition()), [&] { return run(op.thenBlock()); },
                                   [&] { return run(op.elseBlock()); }));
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
          (isa<BlockArgument>(yielded) || isa<scf::IfOp, LeadOp>(yielded.getDefiningOp()))) {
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

void WorkItem::lower(SplatOp op) {
  fill(b, define(op),
       [&](Value, Value, int64_t lanes) { return splat(b, scalar(op.getValue()), lanes); });
}

void WorkItem::lower(IotaOp op) {
  fill(b, define(op), [&](Value row, Value column, int64_t lanes) {
    return countFrom(b, b.add(scalar(op.getStart()), b.add(row, column)), lanes);
  });
}

Value WorkItem::readLanes(ReadOp op, const Values &indices, int64_t lanes) {
  Type bits = b.getIntegerType(op.getType().getIntOrFloatBitWidth());
  Value none = b.constant(VectorType::get(lanes, bits), 0);
  Value all = b.loop(0, lanes, 1, none, [&](Value lane, ValueRange soFar) -> Values {
    Values at = llvm::map_to_vector(
        indices, [&](Value index) -> Value { return b.make<LLVM::ExtractElementOp>(index, lane); });
    return {b.make<LLVM::InsertElementOp>(
        soFar[0], b.createOrFold<arith::BitcastOp>(bits, readAt(op, at)), lane)};
  })[0];
  return b.createOrFold<arith::BitcastOp>(VectorType::get(lanes, op.getType()), all);
}

void WorkItem::writeLanes(WriteOp op, const Values &operands, int64_t lanes) {
  b.loop(0, lanes, 1, [&](Value lane) {
    Values at = llvm::map_to_vector(
        operands, [&](Value all) -> Value { return b.make<LLVM::ExtractElementOp>(all, lane); });
    Value value = at.pop_back_val();
    writeAt(op, value, at);
  });
}

void WorkItem::lower(MapOp op) {
  Buffer result = define(op);
  fill(b, result, [&](Value row, Value column, int64_t lanes) {
    IRMapping vectors;
    for (auto [argument, input] : llvm::zip(op.getBody()->getArguments(), op.getInputs()))
      vectors.map(
          Value(argument),
          b.cast(broadcastTo(b, bufferOf(input), result, row, column, lanes), argument.getType()));
    DenseSet<Value> varying(op.getBody()->args_begin(), op.getBody()->args_end());
    auto vectorOf = [&](Value value) {
      return vectors.contains(value) ? vectors.lookup(value) : splat(b, scalar(value), lanes);
    };
    for (Operation &element : op.getBody()->without_terminator()) {
      bool uniform = llvm::none_of(element.getOperands(),
                                   [&](Value operand) { return varying.contains(operand); });
      if (uniform) {
        lowerOp(element);
        continue;
      }
      varying.insert_range(element.getResults());
      if (auto read = dyn_cast<ReadOp>(element)) {
        Values indices = llvm::map_to_vector(read.getIndices(), vectorOf);
        vectors.map(read.getValue(),
                    inlineOrCall(element, [&] { return readLanes(read, indices, lanes); }));
        continue;
      }
      if (auto write = dyn_cast<WriteOp>(element)) {
        Values operands = llvm::map_to_vector(write.getIndices(), vectorOf);
        operands.push_back(vectorOf(write.getValue()));
        writeLanes(write, operands, lanes);
        continue;
      }
      for (Value operand : element.getOperands())
        vectors.map(operand, vectorOf(operand));
      auto lift = [&]() -> Value {
        Operation *copy = b.clone(element, vectors);
        for (Value lifted : copy->getResults())
          lifted.setType(VectorType::get(lanes, lifted.getType()));
        return copy->getResult(0);
      };
      vectors.map(Value(element.getResult(0)), inlineOrCall(element, lift));
    }
    return vectorOf(op.getBody()->getTerminator()->getOperand(0));
  });
}

void WorkItem::lower(ConvertOp op) {
  Buffer input = bufferOf(op.getInput());
  fill(b, define(op), [&](Value row, Value column, int64_t lanes) {
    Value own = input.load(b, row, column, lanes);
    return op.getLoose() && input.element().isF32() && !op.getType().getElementType().isF64()
               ? own
               : b.cast(own, op.getType().getElementType());
  });
}

void WorkItem::lower(UnzipOp op) {
  Buffer input = bufferOf(op.getInput());
  for (OpResult half : op->getResults())
    fill(b, define(half), [&](Value row, Value column, int64_t lanes) -> Value {
      Value both = input.load(b, row, b.mul(column, 2), 2 * lanes);
      return b.make<vector::ShuffleOp>(both, both,
                                       llvm::map_to_vector(llvm::seq(lanes), [&](int64_t i) {
                                         return 2 * i + half.getResultNumber();
                                       }));
    });
}

void WorkItem::lower(StackOp op) {
  Buffer both = define(op);
  for (OpOperand &each : op->getOpOperands())
    forStackedRuns(b, both, bufferOf(each.get()), each.getOperandNumber(),
                   [&](const Buffer &inBoth, const Buffer &own) { copy(b, own, inBoth); });
}

void WorkItem::lower(UnstackOp op) {
  for (OpResult each : op->getResults())
    forStackedRuns(b, bufferOf(op.getInput()), define(each), each.getResultNumber(),
                   [&](const Buffer &inBoth, const Buffer &own) { copy(b, inBoth, own); });
}

void WorkItem::lower(ReduceOp op) {
  reduce(b, op.getCombiner(), bufferOf(op.getInput()), optionalBuffer(op.getInit()), define(op));
}

void WorkItem::lower(UnpackOp op) {
  unpack(b, op.getFormat(), bufferOf(op.getCodes()), define(op), optionalBuffer(op.getScales()),
         optionalBuffer(op.getZeros()), static_cast<int64_t>(op.getRun().value_or(0)),
         static_cast<int64_t>(op.getFrom().value_or(0)), op.getDealt());
}

Buffer WorkItem::factorOf(Value tile) {
  Buffer own = bufferOf(tile);
  if (own.element().isFloat())
    return own;
  Buffer wide = allocate(TileType::get(b.getContext(), own.type.getShape(), b.getF32Type()));
  unpack(b, CodeFormat::E4M3, own, wide);
  return wide;
}

template <typename Dot> void WorkItem::lowerDot(Dot op) {
  Buffer left = transposed(factorOf(op.getA()), op.getTransposedA()), stored = factorOf(op.getB());
  auto found = upcoming.find(op.getB());
  const Upcoming *next = found == upcoming.end() ? nullptr : &found->second;
  if (op.getTransposed() && left.rows() <= kFewRows)
    return multiplyRows(b, left, stored, optionalBuffer(op.getInit()), define(op), next);
  Buffer right = transposed(stored, op.getTransposed());
  multiply(b, left, right, optionalBuffer(op.getInit()), define(op), accumulators, next);
}

void WorkItem::lower(RingOp op) {
  rings.try_emplace(op, b, op.getType(), reserve(Ring::bytesFor(op.getType())));
}

void WorkItem::lower(PushOp op) {
  const Ring &ring = ringOf(op.getRing());
  Window from = windowOf(op.getView(), op.getIndices());
  loadWindow(b, from, ring.bufferOf(b, ring.push(b)));
}

void WorkItem::lower(StashOp op) {
  const Ring &ring = ringOf(op.getRing());
  copy(b, bufferOf(op.getTile()), ring.bufferOf(b, ring.push(b)));
}

void WorkItem::lower(RelayOp op) {
  const Ring &from = ringOf(op.getFrom()), &to = ringOf(op.getRing());
  Value stage = from.acquire(b);
  Buffer codes = from.bufferOf(b, stage), filled = to.bufferOf(b, to.push(b));
  if (std::optional<CodeFormat> format = op.getFormat())
    unpack(b, *format, codes, filled);
  else
    copy(b, codes, filled);
  from.release(b, stage);
}

void WorkItem::lower(AcquireOp op) {
  const Ring &ring = ringOf(op.getRing());
  Value stage = stageNumbers[op] = ring.acquire(b);
  b.when(spoiled, [&] { ring.spoil(b, stage); });
  scalars.map(op.getStage(), ring.bufferOf(b, stage).data);
}

void WorkItem::lower(ReleaseOp op) {
  auto acquire = op.getStage().getDefiningOp<AcquireOp>();
  ringOf(acquire.getRing()).release(b, stageNumbers.lookup(acquire));
}

/// A dot runs as late as it may, so that it sees whatever happens to its stages in the meantime.
void WorkItem::lower(WaitOp op) {
  SmallVector<StartDotOp> &dots = inFlight[op->getBlock()];
  while (!scalars.contains(op.getPending())) {
    lowerDot(dots.front());
    dots.erase(dots.begin());
  }
  scalars.map(op.getTile(), scalar(op.getPending()));
}

void lowerLaunch(LaunchOp launch, KernelOp kernel, LLVM::LLVMFuncOp function, int64_t tileBytes) {
  Emitter b(launch.getLoc(), launch);
  Values words = flattenLaunch(launch, kernel, b);
  for (Value &word : words)
    word = b.wide(b.createOrFold<arith::BitcastOp>(
        b.getIntegerType(word.getType().getIntOrFloatBitWidth()), word));
  // A GPU's plan takes the same workspace here, though the thread pool has a counter of its own.
  bool hasDots = holds<DotOp>(kernel) || holds<StartDotOp>(kernel);
  if (kernel.getScheduleOrDefault().getClaim() && hasDots && !queueOf(kernel))
    b.make<FreeOp>(
        b.make<ScratchOp>(ViewType::get(b.getContext(), {1}, b.getI32Type()), ValueRange()));
  b.make<ParallelOp>(function.getSymName(), launch.getItems(), words, tileBytes);
  launch.erase();
}

LogicalResult checkSequential(KernelOp kernel) {
  auto producer = roleOf<ProducerOp>(kernel);
  if (!producer)
    return success();
  // An empty producer still has its loop over the items.
  Block *body = producer.getBody();
  if (llvm::hasSingleElement(*body) && cast<ForWorkOp>(body->front()).getBody()->empty())
    return success();
  return producer.emitOpError("runs beside its consumers, which needs a GPU; the CPU takes a "
                              "kernel as it is before -rtile-split-roles");
}

struct ConvertTileToCPU final : impl::ConvertTileToCPUBase<ConvertTileToCPU> {
  using Base::Base;

  void runOnOperation() override {
    ModuleOp module = getOperation();
    SymbolTable symbols(module);
    SymbolTableCollection tables;
    SymbolUserMap users(tables, module);
    for (KernelOp kernel : llvm::make_early_inc_range(module.getOps<KernelOp>())) {
      if (failed(checkSequential(kernel)))
        return signalPassFailure();
      Emitter b(kernel.getLoc(), &getContext());
      auto type = LLVM::LLVMFunctionType::get(LLVM::LLVMVoidType::get(&getContext()),
                                              {b.pointerType(), b.getI64Type(), b.pointerType()});
      // The kernel's own name could be that of a C function.
      auto function = b.make<LLVM::LLVMFuncOp>("raddle.work_item", type, LLVM::Linkage::Internal);
      function.setArgAttr(2, LLVM::LLVMDialect::getNoAliasAttrName(), b.getUnitAttr());
      symbols.insert(function, Block::iterator(kernel));
      b.setInsertionPointToStart(function.addEntryBlock(b));
      int64_t tileBytes = WorkItem(b, function.getArguments(), accumulators).lower(kernel);
      b.make<LLVM::ReturnOp>(ValueRange());
      for (Operation *user : users.getUsers(kernel))
        if (auto launch = dyn_cast<LaunchOp>(user))
          lowerLaunch(launch, kernel, function, tileBytes);
      symbols.erase(kernel);
    }
  }
};

} // namespace
} // namespace raddle

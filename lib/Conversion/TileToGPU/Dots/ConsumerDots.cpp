// Stages, wgmma and turns.
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"
#include "Dialect/Tile/Transforms/Allocation.h"
#include "Dialect/Tile/Transforms/Chains.h"
#include "Dialect/Tile/Transforms/EarlyAcquires.h"
#include "Dialect/Tile/Transforms/Twins.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

/// The bytes of each row that one wgmma takes.
constexpr int64_t kStepBytes = 32;
/// Descriptors count in units of 16 bytes.
constexpr int64_t kUnitShift = 4;

/// The low word of the matrix descriptor of a tile of `rows` rows; see the PTX manual.
static Value describe(Emitter &b, Value address, int64_t rows) {
  int64_t betweenPanels = rows * kPanelRowBytes >> kUnitShift;
  Value start = b.shiftRight(b.make<LLVM::PtrToIntOp>(b.getI32Type(), address), kUnitShift);
  return b.add(start, betweenPanels << 16);
}

/// The whole descriptor, for the part of that tile from `row` and its `byte` on. Unless it is made
/// `here`, LLVM makes all of a dot's descriptors before its first step.
static Value advance(Emitter &b, bool here, Value low, int64_t rows, int64_t row, int64_t byte) {
  constexpr int64_t kSwizzle128 = 1 << 30;
  constexpr int64_t kBetweenPatterns = kSwizzleRows * kPanelRowBytes >> kUnitShift;
  int64_t bytes = (byte / kPanelRowBytes * rows + row) * kPanelRowBytes + byte % kPanelRowBytes;
  if (here)
    return joinWordsHere(b, low, bytes >> kUnitShift, kSwizzle128 | kBetweenPatterns);
  Value words = b.constant(VectorType::get(2, b.getI32Type()), kSwizzle128 | kBetweenPatterns);
  words = b.make<LLVM::InsertElementOp>(words, b.add(low, bytes >> kUnitShift), b.i32(0));
  return b.bitcast(words, b.getI64Type());
}

/// Null unless `op` is a later one of the acquires of rings that go in step.
static AcquireOp firstInStep(const SharedLayout &layout, AcquireOp op) {
  AcquireOp first = *op->getBlock()->getOps<AcquireOp>().begin();
  return layout.inStep && op != first ? first : nullptr;
}

void Consumer::acquireEarly(StreamOp stream, Value step) {
  SmallVector<AcquireOp> early = earlyAcquiresOf(stream);
  if (early.empty())
    return;
  b.when(b.lt(step, scalar(stream.getSteps())), [&] {
    for (AcquireOp op : early) {
      if (firstInStep(frame.layout, op))
        continue;
      Value &slot = nextStages[op];
      if (!slot)
        slot = b.stackSlot(b.getI32Type());
      b.store(rings.awaitFull(frame.layout.numberOf(op.getRing())).index, slot);
    }
  });
}

/// ptxas counts a read before a loop together with the loop's own. The use of a value that the
/// step before has read would then wait for this step's reads too.
void Consumer::awaitFirstReads(StreamOp stream) {
  for (Value init : stream.getInits())
    if (auto map = init.getDefiningOp<MapOp>(); map && holds<ReadOp>(map))
      for (Value &word : registers[init])
        if (word.getType().getIntOrFloatBitWidth() == 32)
          word = b.bitcast(b.bitXor(b.bitcast(word, b.getI32Type()), opaqueZero()), word.getType());
}

void Consumer::lowerTileOp(Operation *op) {
  if (auto stream = dyn_cast<StreamOp>(op)) {
    acquireEarly(stream, b.i32(0));
    if (!earlyAcquiresOf(stream).empty())
      awaitFirstReads(stream);
  }
  Role::lowerTileOp(op);
  // Unpinned, LLVM would sink a dot's sum below the early acquires, and keep its terms.
  if (auto stream = dyn_cast<StreamOp>(op->getParentOp());
      stream && isa<MapOp>(op) &&
      llvm::any_of(op->getOperands(), [](Value x) { return x.getDefiningOp<WaitOp>(); }) &&
      !earlyAcquiresOf(stream).empty())
    registers[op->getResult(0)] = pin(b, registers[op->getResult(0)]);
}

void Consumer::lower(AcquireOp op) {
  size_t ring = frame.layout.numberOf(op.getRing());
  AcquireOp first = firstInStep(frame.layout, op);
  Value slot = nextStages.lookup(op);
  Stage stage = first  ? rings.stageAt(ring, stages[first].index)
                : slot ? rings.stageAt(ring, b.load(b.getI32Type(), slot))
                       : rings.awaitFull(ring);
  stages[op] = stage;
  if (frame.layout.producerThreads != 0 && llvm::any_of(readersOf(op), llvm::IsaPred<StartDotOp>) &&
      llvm::any_of(op.getRing().getUsers(), [](Operation *user) {
        return (isa<PushOp>(user) && isFencedLate(cast<PushOp>(user))) ||
               (isa<StashOp>(user) && isFencedLate(cast<StashOp>(user)));
      }))
    fenceForDots(b);
}

/// Whole panels of a stage are laid out like a stage of their own.
void Consumer::lower(ColumnsOp op) {
  TileType type = heldTile(op.getType());
  int64_t columnBytes = type.getRows() * type.getElementBytes();
  Value first = b.i32(op.getFrom() * columnBytes);
  if (op.getHalved())
    first = b.add(first, b.mul(index, type.getColumns() * columnBytes));
  Stage part = stages[op.getInput()];
  part.data = b.offset(part.data, b.getI8Type(), first);
  stages[op] = part;
}

void Consumer::lower(ReleaseOp op) {
  // A row's reads are awaited only now, so that they need not all take registers at once.
  Values witnesses;
  for (Operation *user : op.getStage().getUsers())
    if (auto row = dyn_cast<RowOp>(user); row && user->getBlock() == op->getBlock())
      for (size_t i = 0; i < registers[row].size(); i += 2)
        witnesses.push_back(registers[row][i]);
  if (!witnesses.empty())
    awaitReads(stages[op.getStage()], witnesses);
  if (!frame.layout.inStep || llvm::to_vector(op->getBlock()->getOps<ReleaseOp>()).back() == op)
    rings.release(stages[op.getStage()]);
}

/// Whether another dot with its first operand in registers may start while that of `op` is live.
static bool outlivesAnother(StartDotOp op) {
  Operation *source = op.getA().getDefiningOp();
  bool sameBlock = op.getA().getParentBlock() == op->getBlock();
  auto meets = [&](StartDotOp other) {
    Operation *place = op->getBlock()->findAncestorOpInBlock(*other);
    bool between = !sameBlock || (place && place->isBeforeInBlock(op) &&
                                  (!source || source->isBeforeInBlock(place)));
    return WalkResult(failure(between && other != op && isa<TileType>(other.getA().getType())));
  };
  return op->getParentOfType<KernelOp>().walk(meets).wasInterrupted();
}

Value Consumer::opaqueZero() { return b.make<arith::ShRSIOp>(pin(b, frame.items)[0], b.i32(31)); }

Value Consumer::freshZeroFor(StartDotOp op) {
  Value zero = opaqueZero();
  auto stream = op->getParentOfType<StreamOp>();
  return stream ? b.bitAnd(zero, scalar(stream.getStep())) : zero;
}

/// ptxas 12.9 and 13.0 may give two such operands the same registers, and the older one is then
/// lost. So the dot gets a fresh copy.
Values Consumer::firstOperandOf(StartDotOp op) {
  Values own = registers[op.getA()];
  if (outlivesAnother(op)) {
    Value zero = freshZeroFor(op);
    for (Value &word : own)
      word = b.bitXor(word, zero);
  }
  return pin(b, own);
}

/// Where a map gives several sums one value, ptxas would copy it too late, and then wait after each
/// wgmma of the kernel. So each sum is made afresh.
Values Consumer::startOf(StartDotOp op) {
  Values own = registers[op.getInit()];
  if (!op.getInit().getDefiningOp<MapOp>() ||
      DenseSet<Value>(own.begin(), own.end()).size() == own.size())
    return pin(b, own);
  DenseMap<Value, int64_t> repeats;
  Value zero = freshZeroFor(op);
  for (Value &sum : own) {
    Value bits = b.bitcast(sum, b.getI32Type());
    sum = b.bitcast(++repeats[sum] % 2 == 0 ? b.bitXor(bits, zero) : b.add(bits, zero),
                    b.getF32Type());
  }
  return pin(b, own);
}

/// The result of an earlier dot whose registers `op` must take, or null. ptxas would otherwise
/// start a wide dot before the last one's result has been added up, and spill to keep both.
static Value overwrittenBy(StartDotOp op) {
  auto added = dyn_cast_or_null<MapOp>(op->getPrevNode());
  if (!added || !isWideByteDot(op) || op.getInit() || twinOf(op))
    return nullptr;
  for (Value input : added.getInputs())
    if (input.getDefiningOp<WaitOp>() && input.hasOneUse() &&
        input.getType() == op.getType().getTile())
      return input;
  return nullptr;
}

void Consumer::lower(StartDotOp op) {
  if (isSecondTwin(op))
    return;
  StartDotOp twin = twinOf(op);
  TileType a = heldTile(op.getA().getType()), right = op.getB().getType().getTile();
  // A relay has turned bytes that the dot does not transpose, so their terms run along rows too.
  int64_t each = a.getElementBytes();
  bool turned = each == 1 && !op.getTransposed(), alongRows = op.getTransposed() || turned;
  int64_t rowsB = turned ? right.getColumns() : right.getRows();
  Value descriptorB = describe(b, stages[op.getB()].data, rowsB), descriptorA;
  Values registersA, accumulator;
  if (op.getInit())
    accumulator = startOf(op);
  // It is false, but ptxas cannot tell.
  Value adds;
  if (Value spent = overwrittenBy(op)) {
    accumulator = registers[spent];
    adds = b.lt(pin(b, frame.items)[0], 0);
  }
  if (twin && twin.getInit())
    accumulator.append(pin(b, registers[twin.getInit()]));
  if (isa<StageType>(op.getA().getType())) {
    Value ownRows =
        frame.layout.halves
            ? b.i32(0)
            : b.mul(index, (op.getTransposedA() ? a.getRows() : kConsumerRows) * kPanelRowBytes);
    descriptorA =
        describe(b, b.offset(stages[op.getA()].data, b.getI8Type(), ownRows), a.getRows());
    // This adds 0. It keeps ptxas from hoisting a descriptor for each step out of a loop over B,
    // which at a depth of 256 takes more registers than there are.
    Value addressB = b.make<LLVM::PtrToIntOp>(b.getI32Type(), stages[op.getB()].data);
    descriptorA = b.add(descriptorA, b.shiftRight(addressB, 31));
  } else {
    registersA = firstOperandOf(op);
  }

  b.make<NVVM::WgmmaFenceAlignedOp>();
  int64_t columns = op.getType().getTile().getColumns() * (twin ? 2 : 1);
  int64_t atOnce = twin ? columns : columnsAtOnce(op);
  // The descriptors of more steps outnumber the uniform registers. ptxas would then keep them, and
  // the rings' cursors, in ordinary ones.
  constexpr int64_t kMostStepsAhead = 16;
  bool isDeep = depthOf(op) * each > kMostStepsAhead * kStepBytes;
  Values earlier = std::exchange(accumulator, {});
  for (int64_t first = 0; first < columns; first += atOnce) {
    int64_t count = std::min(atOnce, columns - first);
    Values sums =
        earlier.empty() ? Values() : Values(ArrayRef(earlier).slice(first / 2, count / 2));
    for (int64_t k = 0; k < depthOf(op); k += kStepBytes / each) {
      Values left =
          !descriptorA ? Values(ArrayRef(registersA).slice(shapeOf(a).registerOf(0, k / 4), 4))
          : op.getTransposedA() ? Values{advance(b, isDeep, descriptorA, a.getRows(), k, 0)}
                                : Values{advance(b, isDeep, descriptorA, a.getRows(), 0, k * each)};
      Value stepB = alongRows ? advance(b, isDeep, descriptorB, rowsB, first, k * each)
                              : advance(b, isDeep, descriptorB, rowsB, k, first * each);
      sums =
          matrixStep(b, {a.getElementType(), count, left, stepB, op.getTransposedA(), !alongRows},
                     sums, k == 0 ? adds : nullptr);
    }
    accumulator.append(sums);
  }
  b.make<NVVM::WgmmaGroupSyncAlignedOp>();
  if (twin) {
    registers[twin] = Values(ArrayRef(accumulator).drop_front(accumulator.size() / 2));
    accumulator.truncate(accumulator.size() / 2);
  }
  registers[op] = accumulator;
}

void Consumer::lower(WaitOp op) {
  if (continuationAt(op)) {
    Values running = registers[op.getPending()];
    registers[op] = running;
    return;
  }
  uint64_t younger = 0;
  for (Operation *between = op.getPending().getDefiningOp()->getNextNode(); between != op;
       between = between->getNextNode()) {
    auto dot = dyn_cast<StartDotOp>(between);
    younger += dot && !isSecondTwin(dot) ? 1 : 0;
    // This is the work that the dot overlaps; unpinned, LLVM would sink it below the wait.
    for (Value result : between->getResults()) {
      bool usedLater = llvm::any_of(result.getUsers(), [&](Operation *user) {
        return op->isBeforeInBlock(op->getBlock()->findAncestorOpInBlock(*user));
      });
      if (isa<TileType>(result.getType()) && usedLater)
        registers[result] = pin(b, registers[result]);
    }
  }
  if (auto stream = dyn_cast<StreamOp>(op->getParentOp());
      stream && llvm::to_vector(stream.getBody()->getOps<WaitOp>()).back() == op &&
      !earlyAcquiresOf(stream).empty())
    acquireEarly(stream, b.add(scalar(stream.getStep()), 1));
  // ptxas raises a wait to the top of its basic block. So a branch ends the block here, and seems
  // to need the tile; it is never taken, but neither LLVM nor ptxas can tell.
  if (op.getAfter()) {
    b.when(b.lt(pin(b, frame.items)[0], 0), [&] {
      for (auto [i, value] : llvm::enumerate(registers[op.getAfter()]))
        b.store(value, b.offset(frame.memory, b.getI64Type(), i));
      b.make<LLVM::Trap>();
    });
  }
  b.make<NVVM::WgmmaWaitGroupSyncOp>(younger);
  Values finished = pin(b, registers[op.getPending()]);
  registers[op] = finished;
}

// Consumer `i` takes its turn at barrier `i`, at which the consumer before it arrives.
void Consumer::lower(TakeTurnOp) {
  if (frame.layout.consumers > 1)
    synchronize(b, b.add(index, kFirstTurnBarrier), 2 * kGroupThreads);
}

void Consumer::lower(PassTurnOp) { passTurn(); }

void Consumer::passTurn() {
  if (frame.layout.consumers == 1)
    return;
  Value next = b.select(b.eq(index, frame.layout.consumers - 1), 0, b.add(index, 1));
  arrive(b, b.add(next, kFirstTurnBarrier), 2 * kGroupThreads);
}

} // namespace raddle::nvidia

// Arithmetic on tiles in registers.
#include "Conversion/TileToGPU/Roles/Consumer.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "llvm/ADT/TypeSwitch.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

void emitConsumer(Emitter &b, const KernelFrame &frame, ConsumersOp role, Value index) {
  Consumer(b, frame, index).Role::lower(*role.getBody());
}

Consumer::Consumer(Emitter &builder, const KernelFrame &frame, Value index)
    : Role(builder, frame), index(index) {
  if (loadsItsOwnTiles(frame.kernel) || holds<StashOp>(frame.kernel))
    fills.emplace(b, frame.layout, frame.memory, frame.trapOnStall);
  if (holds<TakeTurnOp>(frame.kernel))
    b.when(b.eq(index, frame.layout.consumers - 1), [&] { passTurn(); });
  if (holds<LeadOp>(frame.kernel))
    b.when(b.eq(index, 1), [&] { arrive(b, kTakenBarrier, 2 * kGroupThreads); });
}

Value Consumer::claimNext(Value) {
  Stage stage = rings.awaitFull(SharedLayout::kClaims);
  Value item = uniform(b, b.load(b.getI32Type(), stage.data));
  rings.release(stage);
  return item;
}

void Consumer::lower(ReceiveOp op) {
  Stage stage = rings.awaitFull(SharedLayout::kSends);
  for (auto [i, result] : llvm::enumerate(op.getValues())) {
    Value word = b.load(result.getType().isInteger(64) ? b.getI64Type() : b.getI32Type(),
                        b.offset(stage.data, b.getI64Type(), i));
    scalars.map(Value(result), b.cast(uniform(b, word), result.getType()));
  }
  rings.release(stage);
}

void Consumer::lower(SignalOp op) {
  if (frame.layout.signals) {
    Stage stage = rings.awaitFree(*frame.layout.signals);
    b.make<NVVM::SyncWarpOp>(b.i32(-1));
    return predicatedArrive(b, electOne(b), stage.full);
  }
  auto [address, exists] = countAt(op.getView(), op.getIndex());
  synchronize(b, kSignalBarrier, frame.layout.consumerThreads);
  predicatedRelease(b, b.bitAnd(exists, b.eq(threadIndex(b), frame.layout.producerThreads)),
                    scalar(op.getAmount()), address);
}

void Consumer::lowerLeaf(Operation *op) {
  llvm::TypeSwitch<Operation *>(op)
      .Case<MapOp, ConvertOp, SplatOp, IotaOp, UnzipOp, StackOp, UnstackOp, ReduceOp, ReceiveOp,
            AcquireOp, FetchOp, ReleaseOp, StartDotOp, WaitOp, TakeTurnOp, PassTurnOp, DotOp,
            PushOp, StashOp, UnpackOp, PackOp, LoadOp, StoreOp, HalfOp, LeadOp, ColumnsOp, SignalOp,
            RowOp, CollectOp, ReviseOp>([&](auto leaf) { lower(leaf); })
      .DefaultUnreachable("checkKernel lets no other op through");
}

Fragment Consumer::fragmentOf(Value tile) { return {b, shapeOf(tile.getType()), registers[tile]}; }

void Consumer::define(Value tile, Fragment::Generator generator) {
  Values built = Fragment::build(b, shapeOf(tile.getType()), generator);
  registers[tile] = std::move(built);
}

Value Consumer::firstRow(TileType type) {
  if (type.getRows() == 1)
    return b.i32(0);
  Value thread = frame.layout.halves ? b.rem(threadIndex(b), kGroupThreads)
                                     : b.sub(threadIndex(b), frame.layout.producerThreads);
  return kSums.firstRow(b, thread, shapeOf(type).rows);
}

Value Consumer::firstColumn(TileType type) {
  return type.getColumns() == 1 ? b.i32(0) : kSums.firstColumn(b, threadIndex(b));
}

void Consumer::lower(ConvertOp op) {
  Fragment input = fragmentOf(op.getInput());
  define(op, [&](int64_t row, int64_t column) {
    return b.cast(input.at(row, column), op.getType().getElementType());
  });
}

void Consumer::lower(SplatOp op) {
  define(op, [&](int64_t, int64_t) { return scalar(op.getValue()); });
}

void Consumer::lower(IotaOp op) {
  Value first =
      b.add(scalar(op.getStart()), b.add(firstRow(op.getType()), firstColumn(op.getType())));
  // ptxas would move what is read at a single place to a uniform register, and wait for it there
  // and then.
  if (op.getType().getRows() == 1 && op.getType().getColumns() == 1)
    first = b.add(first, zeroOfEachLane(b));
  define(op, [&](int64_t row, int64_t column) {
    return b.add(first, kSums.rowOffset(row) + kSums.columnOffset(column));
  });
}

/// Four lanes share a row. Of each 16 columns, these are the even ones:
///
///     lane     0     1      2      3
///     holds    0, 8  2, 10  4, 12  6, 14
///     needs    0, 2  4, 6   8, 10  12, 14
///
/// Two shuffles move them, and two more move the odd columns.
void Consumer::lower(UnzipOp op) {
  Fragment input = fragmentOf(op.getInput());
  Value thread = threadIndex(b), odd = b.ne(b.bitAnd(thread, 1), 0),
        upper = b.ne(b.bitAnd(thread, 2), 0);
  Value source = b.bitOr(b.bitAnd(thread, kWarpThreads - 4),
                         b.add(b.mul(b.bitAnd(thread, 1), 2), b.narrow(upper)));
  for (OpResult half : op->getResults()) {
    // Both elements of a pair are made in turn, for each row.
    SmallVector<std::pair<Value, Value>> received(shapeOf(half.getType()).rows);
    define(half, [&](int64_t row, int64_t column) {
      auto &[first, second] = received[row];
      if (column % 2 != 0)
        return b.select(upper, first, second);
      Value low = input.at(row, 2 * column + half.getResultNumber()),
            high = input.at(row, 2 * column + 2 + half.getResultNumber());
      first = fromLane(b, b.select(odd, high, low), source);
      second = fromLane(b, b.select(odd, low, high), b.bitXor(source, 1));
      return b.select(upper, second, first);
    });
  }
}

static_assert(kSums.rowOffset(1) == kStackedRows);

void Consumer::lower(StackOp op) {
  std::array inputs = {fragmentOf(op.getFirst()), fragmentOf(op.getSecond())};
  define(op, [&](int64_t row, int64_t column) { return inputs[row % 2].at(row / 2, column); });
}

void Consumer::lower(UnstackOp op) {
  Fragment input = fragmentOf(op.getInput());
  for (OpResult each : op->getResults())
    define(each, [&](int64_t row, int64_t column) {
      return input.at(2 * row + each.getResultNumber(), column);
    });
}

void Consumer::lower(ReduceOp op) {
  auto join = [&](Value x, Value y) {
    if (auto product = x && y ? y.getDefiningOp<arith::MulFOp>() : nullptr;
        product && op.getCombiner() == Combiner::Sum &&
        bitEnumContainsAll(product.getFastmath(), arith::FastMathFlags::contract))
      return b.fma(product.getLhs(), product.getRhs(), x);
    return !x ? y : op.getCombiner() == Combiner::Sum ? b.add(x, y) : b.max(x, y);
  };
  Fragment input = fragmentOf(op.getInput());
  std::optional<Fragment> init;
  if (op.getInit())
    init = fragmentOf(op.getInit());
  // Columns that are equal modulo 8 are in one thread, as its even or its odd elements.
  auto partial = [&](Value result, int64_t row, int64_t parity) {
    for (int64_t c = parity; c < shapeOf(op.getInput().getType()).columns; c += 2)
      result = join(result, input.at(row, c));
    return result;
  };
  define(op, [&](int64_t row, int64_t column) {
    Value start = init ? init->at(row, column) : nullptr;
    if (op.getType().getColumns() == kPartialColumns)
      return partial(start, row, column);
    Value result = partial(nullptr, row, 0);
    result = join(result, partial(nullptr, row, 1));
    for (int64_t distance : {1, 2})
      result = join(result, exchange(b, result, distance));
    return join(start, result);
  });
}

void Consumer::lower(ReviseOp op) {
  // LLVM would sink a conversion into its branch, and keep twice the registers until then.
  for (Value guess : op.getGuesses())
    if (guess.getDefiningOp<ConvertOp>())
      registers[guess] = pin(b, registers[guess]);
  Value holds = b.constant(b.getI1Type(), 1);
  for (Value element : registers[op.getMeasure()])
    holds = b.bitAnd(holds, b.le(element, op.getLimit().convertToDouble()));
  auto revise = [&] { return lowerBranch(op.getBody()); };
  bind(op.getResults(),
       b.choose(inEveryLane(b, holds), [&] { return flatten(op.getGuesses()); }, revise));
}

} // namespace raddle::nvidia

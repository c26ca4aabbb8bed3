#include "Conversion/TileToGPU/Copiers.h"

#include "Conversion/TileToGPU/InlinePTX.h"
#include "Conversion/TileToGPU/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "raddle-c/module_format.h"

using namespace mlir;

namespace raddle::sm90 {
namespace {

/// The fields of an order, 8 bytes apart. An order for no rows dismisses the copiers.
enum Field : uint8_t {
  kBase,
  kRowStride,
  kRows,
  kColumns,
  kRow,
  kColumn,
  kData,
  kFull,
  kHeight,
  kPanels,
  // Only kernels that push an `rtile.rows` have the rest.
  kAligned,
  kFirstRow,
  kPeriod,
  kRunStride,
  // And only those that push pages have these.
  kTable,
  kPageCount,
  kStatus,
  kSequence
};
static_assert((kSequence + 1) * 8 == kOrderBytes);

/// Which fields a kernel's orders have.
struct Form {
  explicit Form(tile::KernelOp kernel) {
    kernel.walk([&](tile::PushOp push) {
      auto op = push.getView().getDefiningOp<tile::RowsOp>();
      rows |= op != nullptr;
      if (op && op.getTable())
        idType = op.getTable().getType().getElementType();
    });
  }

  bool rows = false;
  Type idType;
};

/// A lane copies one of the pieces that the swizzle permutes, so a warp copies four rows.
constexpr int64_t kPiece = 8;
constexpr int64_t kRowLanes = kPanelColumns / kPiece, kBatchRows = kWarpThreads / kRowLanes;

Value fieldOf(Emitter &b, const Stage &order, Field field) {
  return b.offset(order.data, b.getI64Type(), int64_t{field});
}

/// Reads an order's fields where they are needed, since there are no registers to keep them in.
class Order {
public:
  Order(Emitter &b, const Form &form, const Stage &stage) : b(b), form(form), stage(stage) {}

  Value number(Field field) const { return b.load(b.getI32Type(), fieldOf(b, stage, field)); }
  void obey(Value copier) const;

private:
  Value stride(Field field) const { return b.load(b.getI64Type(), fieldOf(b, stage, field)); }
  Value pointer(Field field, unsigned space) const {
    return b.load(b.pointerType(space), fieldOf(b, stage, field));
  }
  Window window() const;
  /// Where in the stage this lane's piece of a row and a panel goes.
  Value destination(Value row, Value panel) const;
  void copyElements(Value copier) const;
  void copyPieces(Value copier) const;

  Emitter &b;
  const Form &form;
  Stage stage;
};

Window Order::window() const {
  Window from = {.element = b.getI16Type(),
                 .base = pointer(kBase, kGlobalSpace),
                 .rowStride = stride(kRowStride),
                 .firstRow = form.rows ? number(kFirstRow) : b.i32(0),
                 .rows = number(kRows),
                 .columns = number(kColumns),
                 .row = number(kRow),
                 .column = number(kColumn)};
  if (form.rows) {
    from.period = number(kPeriod);
    from.runStride = stride(kRunStride);
  }
  if (form.idType)
    from.pages = {&kPredicated,
                  form.idType,
                  pointer(kTable, kGlobalSpace),
                  number(kPageCount),
                  pointer(kStatus, kGlobalSpace),
                  number(kSequence)};
  return from;
}

Value Order::destination(Value row, Value panel) const {
  Value piece = b.bitXor(b.rem(threadIndex(b), kRowLanes), b.rem(row, kSwizzleRows));
  Value place = b.add(b.mul(b.add(b.mul(panel, number(kHeight)), row), kRowLanes), piece);
  return b.offset(pointer(kData, kSharedSpace), VectorType::get(kPiece, b.getI16Type()), place);
}

void Order::copyElements(Value copier) const {
  b.loop(0, number(kPanels), 1, [&](Value panel) {
    b.loop(b.mul(copier, kBatchRows), number(kHeight), kCopierWarps * kBatchRows, [&](Value first) {
      Value lane = b.rem(threadIndex(b), kWarpThreads), row = b.add(first, b.div(lane, kRowLanes));
      Line from = window().line(
          b, row, b.add(b.mul(panel, kPanelColumns), b.mul(b.rem(lane, kRowLanes), kPiece)));
      Value elements = b.make<LLVM::PoisonOp>(VectorType::get(kPiece, from.element));
      for (int64_t i = 0; i < kPiece; ++i) {
        Value element = predicatedLoad(b, from.has(b, i), from.element, from.address(b, i));
        elements = b.make<LLVM::InsertElementOp>(elements, element, b.i32(i));
      }
      b.store(elements, destination(row, panel));
    });
  });
}

/// Each lane finds one of 32 rows, and tells the lanes that copy it.
void Order::copyPieces(Value copier) const {
  Value lane = b.rem(threadIndex(b), kWarpThreads), height = number(kHeight);
  b.loop(b.mul(copier, kWarpThreads), height, kCopierWarps * kWarpThreads, [&](Value first) {
    // A lane past the tile's last row repeats it, and so copies the same bytes to the same place.
    Value last = b.sub(b.sub(height, first), 1);
    Line own = window().line(b, b.add(first, b.min(lane, last)), 0);
    Value address = b.make<LLVM::PtrToIntOp>(b.getI64Type(), own.start);
    Value words = b.bitcast(address, VectorType::get(2, b.getI32Type()));
    constexpr int64_t kTogether = 4;
    b.loop(0, b.min(b.add(last, 1), kWarpThreads), kTogether * kBatchRows, [&](Value done) {
      Values rows, starts, limits;
      for (int64_t i = 0; i < kTogether; ++i) {
        Value source = b.min(b.add(b.add(done, b.div(lane, kRowLanes)), i * kBatchRows), last),
              told = words;
        for (int64_t half : {0, 1}) {
          Value word = fromLane(b, b.make<LLVM::ExtractElementOp>(words, b.i32(half)), source);
          told = b.make<LLVM::InsertElementOp>(told, word, b.i32(half));
        }
        rows.push_back(b.add(first, source));
        starts.push_back(
            b.make<LLVM::IntToPtrOp>(own.start.getType(), b.bitcast(told, b.getI64Type())));
        limits.push_back(fromLane(b, own.columns, source));
      }
      b.loop(0, number(kPanels), 1, [&](Value panel) {
        Value skipped = b.add(b.mul(panel, kPanelColumns), b.mul(b.rem(lane, kRowLanes), kPiece));
        Value column = b.add(own.column, skipped);
        auto places = llvm::map_to_vector(rows, [&](Value row) { return destination(row, panel); });
        for (auto [to, start, limit] : llvm::zip(places, starts, limits)) {
          // What is not read is filled with zeros.
          Value count = b.select(b.within(column, limit), b.min(b.sub(limit, column), kPiece), 0);
          b.make<NVVM::CpAsyncOp>(to, b.offset(start, own.element, skipped), 2 * kPiece,
                                  NVVM::LoadCacheModifierKind::CG, b.mul(count, 2));
        }
      });
    });
  });
}

void Order::obey(Value copier) const {
  if (form.rows)
    b.when(b.ne(number(kAligned), 0), [&] { copyPieces(copier); }, [&] { copyElements(copier); });
  else
    copyElements(copier);
  Value full = pointer(kFull, kSharedSpace);
  // This keeps the stage from being full until the thread's copies in flight have landed.
  if (form.rows)
    b.make<NVVM::CpAsyncMBarrierArriveOp>(full, /*noinc=*/false);
  fenceForDots(b);
  synchronize(b, kCopierBarrier, kCopierWarps * kWarpThreads);
  predicatedArrive(b, b.eq(threadIndex(b), kWarpThreads), full);
}

} // namespace

void orderCopy(Emitter &b, RingCursors &rings, const KernelFrame &frame, const Window &from,
               Value aligned, tile::TileType tile, const Stage &stage) {
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  SmallVector<std::pair<Field, Value>> fields = {
      {kBase, from.base},
      {kRowStride, from.rowStride},
      {kRows, from.rows},
      {kColumns, from.columns},
      {kRow, from.row},
      {kColumn, from.column},
      {kData, stage.data},
      {kFull, stage.full},
      {kHeight, b.i32(tile.getRows())},
      {kPanels, b.i32(tile.getColumns() / kPanelColumns)}};
  Form form(frame.kernel);
  if (form.rows)
    fields.append({{kAligned, b.cast(aligned, b.getI32Type())},
                   {kFirstRow, from.firstRow},
                   {kPeriod, from.period ? from.period : b.i32(RADDLE_MAX_AXIS)},
                   {kRunStride, from.period ? from.runStride : b.i64(0)}});
  if (from.pages)
    fields.append({{kTable, from.pages->table},
                   {kPageCount, from.pages->count},
                   {kStatus, from.pages->status},
                   {kSequence, from.pages->sequence}});
  else if (form.idType)
    fields.append(
        {{kTable, b.i64(0)}, {kPageCount, b.i32(0)}, {kStatus, b.i64(0)}, {kSequence, b.i32(0)}});
  for (auto [field, value] : fields)
    b.store(value, fieldOf(b, order, field));
  rings.publish(order);
}

void dismissCopiers(Emitter &b, RingCursors &rings) {
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  b.store(b.i32(0), fieldOf(b, order, kHeight));
  rings.publish(order);
}

void emitCopier(Emitter &b, const KernelFrame &frame, Value index) {
  RingCursors rings(b, frame.layout, frame.memory, frame.trapOnStall);
  Form form(frame.kernel);
  auto nextOrder = [&](ValueRange) {
    Stage stage = rings.awaitFull(SharedLayout::kOrders);
    Order order(b, form, stage);
    Value height = order.number(kHeight);
    b.when(b.ne(height, 0), [&] {
      order.obey(index);
      rings.release(stage);
    });
    return b.ne(height, 0);
  };
  b.loopWhile({}, nextOrder, [](ValueRange) { return Values(); });
}

} // namespace raddle::sm90

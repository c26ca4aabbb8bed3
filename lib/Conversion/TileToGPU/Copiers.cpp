#include "Conversion/TileToGPU/Copiers.h"

#include "Conversion/TileToGPU/InlinePTX.h"
#include "Conversion/TileToGPU/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::sm90 {
namespace {

/// The fields of an order, 8 bytes apart. Its form counts from 1, and 0 dismisses the copiers.
enum Field : uint8_t {
  kForm,
  kBase,
  kRowStride,
  kRunStride,
  kFirstRow,
  kRows,
  kColumns,
  kRow,
  kColumn,
  kData,
  kFull,
  kAligned,
  kTable,
  kPageCount,
  kStatus,
  kSequence
};
static_assert((kSequence + 1) * 8 == kOrderBytes);

/// What is known of a push before the launch. Each form has its own code.
struct Form {
  explicit Form(PushOp push) : tile(push.getRing().getType().getTile()) {
    auto rows = push.getView().getDefiningOp<RowsOp>();
    bounded = rows != nullptr;
    if (rows && rows.getTable())
      idType = rows.getTable().getType().getElementType();
    if (rows)
      period = idType ? rows.getPageSize() : static_cast<int64_t>(rows.getFold().value_or(0));
  }
  bool operator==(const Form &) const = default;

  TileType tile;
  /// Whether it comes from an `rtile.rows`. Others need the copiers only if they are not aligned.
  bool bounded;
  int64_t period = 0;
  Type idType;
};

SmallVector<Form> formsOf(KernelOp kernel) {
  SmallVector<Form> forms;
  kernel.walk([&](PushOp push) {
    if (!llvm::is_contained(forms, Form(push)))
      forms.emplace_back(push);
  });
  return forms;
}

/// A lane copies one of the pieces that the swizzle permutes, so the copiers take twelve rows at a
/// time.
constexpr int64_t kPiece = 8, kRowLanes = kPanelColumns / kPiece;
constexpr int64_t kCopierThreads = kCopierWarps * kWarpThreads;
constexpr int64_t kRoundRows = kCopierThreads / kRowLanes;

/// The rounds whose pages are looked up together, by the number of consumers: with more of them,
/// the copiers have fewer registers.
constexpr int64_t kMostRounds[] = {11, 4, 1};

Value fieldOf(Emitter &b, const Stage &order, Field field) {
  return b.offset(order.data, b.getI64Type(), int64_t{field});
}

/// Reads an order's fields where they are needed, since there are no registers to keep them in.
class Order {
public:
  Order(Emitter &b, const Form &form, const Stage &stage)
      : b(b), form(form), stage(stage), height(form.tile.getRows()),
        panels(form.tile.getColumns() / kPanelColumns) {}

  void obey(int64_t consumers) const;

private:
  Value number(Field field) const { return b.load(b.getI32Type(), fieldOf(b, stage, field)); }
  Value stride(Field field) const { return b.load(b.getI64Type(), fieldOf(b, stage, field)); }
  Value pointer(Field field, unsigned space) const {
    return b.load(b.pointerType(space), fieldOf(b, stage, field));
  }
  Value thread() const { return b.sub(threadIndex(b), kWarpThreads); }
  Value ownColumn() const { return b.mul(b.rem(threadIndex(b), kRowLanes), kPiece); }
  /// This lane's row in a round. Past the tile's last row, it copies that one again.
  Value ownRow(Value round) const {
    return b.min(b.add(b.mul(round, kRoundRows), b.div(thread(), kRowLanes)), height - 1);
  }
  Window window() const;
  /// Where this lane's piece of a row and a panel goes, in the stage at `data`.
  Value destination(Value data, Value row, Term panel) const;
  void copyElements() const;
  void copyPieces(int64_t mostRounds) const;

  Emitter &b;
  const Form &form;
  Stage stage;
  int64_t height, panels;
};

Window Order::window() const {
  Window from = {.element = b.getI16Type(),
                 .base = pointer(kBase, kGlobalSpace),
                 .rowStride = stride(kRowStride),
                 .firstRow = form.bounded ? number(kFirstRow) : b.i32(0),
                 .rows = number(kRows),
                 .columns = number(kColumns),
                 .row = number(kRow),
                 .column = number(kColumn)};
  if (form.period != 0) {
    from.period = b.i32(form.period);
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

Value Order::destination(Value data, Value row, Term panel) const {
  Value piece = b.bitXor(b.rem(threadIndex(b), kRowLanes), b.rem(row, kSwizzleRows));
  Type type = VectorType::get(kPiece, b.getI16Type());
  return b.offset(b.offset(data, type, b.add(b.mul(row, kRowLanes), piece)), type,
                  b.mul(b.i32(panel), height * kRowLanes));
}

void Order::copyElements() const {
  b.loop(0, panels, 1, [&](Value panel) {
    b.loop(0, llvm::divideCeilSigned(height, kRoundRows), 1, [&](Value round) {
      Line from = window().line(b, ownRow(round), b.add(b.mul(panel, kPanelColumns), ownColumn()));
      Value elements = b.make<LLVM::PoisonOp>(VectorType::get(kPiece, from.element));
      for (int64_t i = 0; i < kPiece; ++i) {
        Value element = predicatedLoad(b, from.has(b, i), from.element, from.address(b, i));
        elements = b.make<LLVM::InsertElementOp>(elements, element, b.i32(i));
      }
      b.store(elements, destination(pointer(kData, kSharedSpace), ownRow(round), panel));
    });
  });
  fenceForDots(b);
}

void Order::copyPieces(int64_t mostRounds) const {
  int64_t rounds = llvm::divideCeilSigned(height, kRoundRows);
  int64_t together = llvm::divideCeilSigned(rounds, llvm::divideCeilSigned(rounds, mostRounds));
  b.loop(0, rounds, together, [&](Value first) {
    Window from = window();
    Value data = pointer(kData, kSharedSpace);
    Values rows = llvm::map_to_vector(llvm::seq(together),
                                      [&](int64_t i) { return ownRow(b.add(first, i)); });
    SmallVector<Line> lines = from.lines(b, rows, ownColumn());
    for (int64_t panel = 0; panel < panels; ++panel) {
      Value column = b.add(lines[0].column, panel * kPanelColumns);
      Value count =
          b.select(b.within(column, from.columns), b.min(b.sub(from.columns, column), kPiece), 0);
      // What is not read is filled with zeros.
      for (auto [row, line] : llvm::zip(rows, lines))
        b.make<NVVM::CpAsyncOp>(
            destination(data, row, panel), line.address(b, panel * kPanelColumns), 2 * kPiece,
            NVVM::LoadCacheModifierKind::CG, b.select(b.ne(line.columns, 0), b.mul(count, 2), 0));
    }
  });
  // This keeps the stage from being full until the thread's copies in flight have landed.
  b.make<NVVM::CpAsyncMBarrierArriveOp>(pointer(kFull, kSharedSpace), /*noinc=*/false);
  if (form.idType)
    prefetchToL2(b, window().pageEntry(b, b.add(b.mul(thread(), 2), 2 * height)));
}

void Order::obey(int64_t consumers) const {
  if (form.bounded)
    b.when(
        b.ne(number(kAligned), 0), [&] { copyPieces(kMostRounds[consumers - 1]); },
        [&] { copyElements(); });
  else
    copyElements();
  synchronize(b, kCopierBarrier, kCopierThreads);
  predicatedArrive(b, b.eq(thread(), 0), pointer(kFull, kSharedSpace));
}

} // namespace

void orderCopy(Emitter &b, RingCursors &rings, PushOp push, const Window &from, Value aligned,
               const Stage &stage) {
  SmallVector<Form> forms = formsOf(push->getParentOfType<KernelOp>());
  const Form *form = llvm::find(forms, Form(push));
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  SmallVector<std::pair<Field, Value>> fields = {{kForm, b.i32(form - forms.begin() + 1)},
                                                 {kBase, from.base},
                                                 {kRowStride, from.rowStride},
                                                 {kRows, from.rows},
                                                 {kColumns, from.columns},
                                                 {kRow, from.row},
                                                 {kColumn, from.column},
                                                 {kData, stage.data},
                                                 {kFull, stage.full}};
  if (form->bounded)
    fields.append({{kAligned, b.cast(aligned, b.getI32Type())}, {kFirstRow, from.firstRow}});
  if (from.period)
    fields.emplace_back(kRunStride, from.runStride);
  if (from.pages)
    fields.append({{kTable, from.pages->table},
                   {kPageCount, from.pages->count},
                   {kStatus, from.pages->status},
                   {kSequence, from.pages->sequence}});
  for (auto [field, value] : fields)
    b.store(value, fieldOf(b, order, field));
  rings.publish(order);
}

void dismissCopiers(Emitter &b, RingCursors &rings) {
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  b.store(b.i32(0), fieldOf(b, order, kForm));
  rings.publish(order);
}

void emitCopiers(Emitter &b, const KernelFrame &frame) {
  RingCursors rings(b, frame.layout, frame.memory, frame.trapOnStall);
  SmallVector<Form> forms = formsOf(frame.kernel);
  auto nextOrder = [&](ValueRange) {
    Stage stage = rings.awaitFull(SharedLayout::kOrders);
    Value number = b.load(b.getI32Type(), fieldOf(b, stage, kForm));
    for (size_t i = 0; i < forms.size(); ++i) {
      b.when(b.eq(number, i + 1), [&] {
        Order(b, forms[i], stage).obey(frame.layout.consumers);
        rings.release(stage);
      });
    }
    return b.ne(number, 0);
  };
  b.loopWhile({}, nextOrder, [](ValueRange) { return Values(); });
}

} // namespace raddle::sm90

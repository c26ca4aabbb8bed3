#include "Conversion/TileToGPU/Copies/Copiers.h"

#include "Conversion/TileToGPU/Copies/Lookahead.h"
#include "Conversion/TileToGPU/Copies/Pieces.h"
#include "Conversion/TileToGPU/Copies/Relays.h"
#include "Conversion/TileToGPU/Copies/Shifts.h"
#include "Conversion/TileToGPU/Copies/Sums.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/IR/Matchers.h"
#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// The `i32`s of an order. Its form counts from 1, and 0 dismisses the copiers. The push's indices
/// come last, followed by the scalars of its `rtile.rows`.
enum Field : uint8_t {
  kForm,
  kAligned,
  kData,
  kFull,
  kIndices,
  kSumIndex = kAligned,
  kSumTurn = kData,
  kSignalIndex = kAligned,
  kSignalAmount = kData
};
static_assert((kIndices + RADDLE_MAX_RANK + 3) * 4 <= kOrderBytes);

constexpr int64_t kCopierThreads = kCopiers.warps * kWarpThreads;
/// In one round, each lane copies a piece of each panel.
constexpr int64_t kRoundRows = kCopierThreads / kRowLanes;

Value fieldOf(Emitter &b, const Stage &order, size_t field) {
  return b.offset(order.data, b.getI32Type(), field);
}

TileType tileOf(PushOp push) { return storedTile(push.getRing().getType().getTile()); }
RowsOp rowsOf(PushOp push) { return push.getView().getDefiningOp<RowsOp>(); }

Values scalarsOf(RowsOp rows) {
  if (!rows)
    return {};
  Values scalars = rows.getIndices();
  scalars.append({rows.getBegin(), rows.getEnd()});
  return scalars;
}

/// Pushes of one tile type from one view have one form, and an order names its form. That of
/// an early push names its ring too.
bool haveOneForm(PushOp a, PushOp b) {
  return a.getView() == b.getView() && tileOf(a) == tileOf(b) &&
         (a.getRing() == b.getRing() || (!isOrderedEarly(a) && !isOrderedEarly(b)));
}

/// A push of each form.
SmallVector<PushOp> formsOf(KernelOp kernel) {
  SmallVector<PushOp> forms;
  kernel.walk([&](PushOp push) {
    if (llvm::none_of(forms, [&](PushOp form) { return haveOneForm(form, push); }))
      forms.push_back(push);
  });
  return forms;
}

/// Whether all pushes of a form start at column 0. Tests of each panel's columns, which take three
/// times as long as its copy, then fold away.
bool startsAtZero(PushOp form) {
  auto suits = [&](PushOp push) {
    return WalkResult(
        success(!haveOneForm(form, push) || matchPattern(push.getIndices().back(), m_Zero())));
  };
  return !form->getParentOfType<KernelOp>().walk(suits).wasInterrupted();
}

/// A relay for each ring that relays fill. Their forms' numbers come after those of the pushes.
SmallVector<RelayOp> relaysOf(KernelOp kernel) {
  SmallVector<RelayOp> relays;
  kernel.walk([&](RelayOp relay) {
    if (llvm::none_of(relays, [&](RelayOp other) { return other.getRing() == relay.getRing(); }))
      relays.push_back(relay);
  });
  return relays;
}

int64_t formOf(RelayOp relay) {
  auto kernel = relay->getParentOfType<KernelOp>();
  SmallVector<RelayOp> relays = relaysOf(kernel);
  auto *form =
      llvm::find_if(relays, [&](RelayOp other) { return other.getRing() == relay.getRing(); });
  return std::ssize(formsOf(kernel)) + (form - relays.begin()) + 1;
}

/// The producer's sums and signals. Their forms have negative numbers, from -1 on.
SmallVector<Operation *> writesOf(KernelOp kernel) {
  SmallVector<Operation *> writes;
  roleOf<ProducerOp>(kernel).walk([&](Operation *op) {
    if (isa<AccumulateOp, SignalOp>(op))
      writes.push_back(op);
  });
  return writes;
}

int64_t formOfWrite(Operation *op) {
  SmallVector<Operation *> writes = writesOf(op->getParentOfType<KernelOp>());
  return writes.begin() - llvm::find(writes, op) - 1;
}

int64_t roundsOf(PushOp form) { return llvm::divideCeilSigned(tileOf(form).getRows(), kRoundRows); }

/// Of the eight lanes that copy a row, each looks up the page of their row in another round.
int64_t lookupsOf(PushOp form) { return llvm::divideCeilSigned(roundsOf(form), kRowLanes); }

/// Whether a push gathers single rows, and the same ones at each step of its stream.
bool keepsItsRows(PushOp push) {
  RowsOp rows = rowsOf(push);
  auto stream = push->getParentOfType<StreamOp>();
  auto isOutside = [&](Value value) {
    return !stream.getRegion().isAncestor(value.getParentRegion());
  };
  return stream && rows && rows.getTable() && rows.getPageSize() == 1 && isOutside(rows) &&
         isOutside(push.getIndices()[0]);
}

class Copiers final : KernelLowering {
public:
  Copiers(Emitter &builder, const KernelFrame &frame)
      : KernelLowering(builder, kPredicated), frame(frame),
        rings(b, frame.layout, frame.memory, frame.trapOnStall) {}

  void emit();

private:
  void lowerTileOp(Operation *) override { llvm_unreachable("the copiers lower no op"); }

  /// The order's fields are read where they are needed, since there are no registers to keep them
  /// in.
  Value number(size_t field) { return b.load(b.getI32Type(), fieldOf(b, order, field)); }
  Value address(Field field) {
    return b.make<LLVM::IntToPtrOp>(b.pointerType(kSharedSpace), number(field));
  }
  /// The stage's address, for copies that may have a cache hint.
  Value hintedData();
  Window orderedWindow(PushOp push);
  Window window();
  /// Whether the windows of two forms differ only in their values, so that one code can serve both.
  bool areAlike(PushOp first, PushOp second);

  Value thread() { return b.sub(threadIndex(b), kWarpThreads); }
  Value warp() { return uniform(b, b.div(thread(), kWarpThreads)); }
  Value ownColumn() {
    return b.mul(b.rem(threadIndex(b), kRowLanes), pieceColumnsOf(tileOf(form)));
  }
  /// This lane's row in a round. Past the tile's last row, it copies that one again.
  Value ownRow(Term round);
  /// Where this lane's piece of a row and a panel goes, in the stage at `data`.
  Value destination(Value data, Value row, Term panel);

  /// Each way to copy does this once, before it writes to the stage.
  void awaitStage() {
    if (isOrderedEarly(form))
      rings.awaitFree(frame.layout.numberOf(form.getRing()));
  }

  void turnTo(PushOp push);
  void obeyOrder(ArrayRef<PushOp> forms, Value wanted);
  void obeyPush(bool inPieces);
  void obey(AccumulateOp op);
  void obey(SignalOp op);
  void copyElements();
  /// The pages that this lane looks up.
  Values findPages();
  /// This lane's piece of the first panel in a round, given the page that it looked up.
  Line ownLine(const Window &from, Term round, Value looked);
  void forEachRound(const Values &pages, function_ref<void(Value round, Value looked)> body);
  void copyRound(const Window &from, Value data, Term round, Value looked);
  void copyKeptRows(const Window &from, const Lookahead &kept);
  void copyPieces();
  void copyShifted();

  const KernelFrame &frame;
  RingCursors rings;
  Lookaheads lookaheads;
  /// For the forms that keep their rows: the address of each round's row, or -1.
  std::map<Operation *, Lookahead> keptRows;
  Stage order;
  PushOp form;
  /// The numbers of the other forms that run the code of `form`, and a push of each.
  SmallVector<std::pair<int64_t, PushOp>> alike;
  /// The form's rows, its panels, and the columns of each.
  int64_t height = 0, panels = 0, across = 0;
};

Window Copiers::orderedWindow(PushOp push) {
  size_t field = kIndices;
  Values at = llvm::map_to_vector(push.getIndices(), [&](Value) { return number(field++); });
  for (Value original : scalarsOf(rowsOf(push)))
    scalars.map(original, number(field++));
  if (startsAtZero(push))
    at.back() = b.i32(0);
  Window from = windowAt(push.getView(), at);
  from.element = b.getIntegerType(8 * tileOf(push).getElementBytes());
  return from;
}

Window Copiers::window() {
  Window from = orderedWindow(form);
  for (auto [own, other] : alike)
    from.replaceIf(b, b.eq(number(kForm), own), orderedWindow(other));
  return from;
}

bool Copiers::areAlike(PushOp first, PushOp second) {
  auto kindOf = [](PushOp push) {
    RowsOp rows = rowsOf(push);
    Value table = rows ? rows.getTable() : nullptr;
    return std::tuple(tileOf(push), startsAtZero(push), rows ? rows.getFold() : std::nullopt, table,
                      table ? rows.getMatrixRows() : 0, table && rows.hasPages(),
                      table && rows.getGaps(), table && rows.getSlots());
  };
  return kindOf(first) == kindOf(second) && !isOrderedEarly(first) && !isOrderedEarly(second) &&
         !orderedWindow(first).step == !orderedWindow(second).step;
}

Value Copiers::ownRow(Term round) {
  Value row = b.add(b.div(thread(), kRowLanes), b.mul(b.i32(round), kRoundRows));
  return round.value || (round.integer + 1) * kRoundRows > height ? b.min(row, height - 1) : row;
}

Value Copiers::destination(Value data, Value row, Term panel) {
  Value piece = b.bitXor(b.rem(threadIndex(b), kRowLanes), b.rem(row, kSwizzleRows));
  Type type = VectorType::get(kPieceBytes / 2, b.getI16Type());
  return b.offset(b.offset(data, type, b.add(b.mul(row, kRowLanes), piece)), type,
                  b.mul(b.i32(panel), height * kRowLanes));
}

void Copiers::copyElements() {
  awaitStage();
  b.loop(0, panels, 1, [&](Value panel) {
    b.loop(0, roundsOf(form), 1, [&](Value round) {
      Line from = window().line(b, ownRow(round), b.add(b.mul(panel, across), ownColumn()));
      Value elements = gatherPiece(b, tileOf(form), from);
      b.store(elements, destination(address(kData), ownRow(round), panel));
    });
  });
  fenceForDots(b);
}

Values Copiers::findPages() {
  Window from = window();
  if (!from.pages)
    return {};
  Values rows = llvm::map_to_vector(llvm::seq(lookupsOf(form)), [&](int64_t i) {
    return ownRow(b.add(b.rem(threadIndex(b), kRowLanes), i * kRowLanes));
  });
  auto read = [&](int64_t ahead) -> Values {
    return llvm::map_to_vector(rows, [&](Value row) {
      return from.readPage(b, b.add(row, ahead), from.hasRow(b, b.add(row, ahead)));
    });
  };
  const Lookahead *lookahead = lookaheads.find(form);
  return from.checkPages(b, lookahead ? lookahead->entries(from, height, read) : read(0),
                         llvm::map_to_vector(rows, [&](Value row) { return from.hasRow(b, row); }));
}

Line Copiers::ownLine(const Window &from, Term round, Value looked) {
  Value lane =
      b.bitOr(b.bitAnd(threadIndex(b), kWarpThreads - kRowLanes), b.rem(b.i32(round), kRowLanes));
  return from.lineIn(b, ownRow(round), ownColumn(), looked ? fromLane(b, looked, lane) : nullptr);
}

void Copiers::forEachRound(const Values &pages, function_ref<void(Value, Value)> body) {
  b.loop(0, roundsOf(form), 1, [&](Value round) {
    Value looked;
    for (auto [i, page] : llvm::enumerate(pages))
      looked = looked ? b.select(b.lt(round, i * kRowLanes), looked, page) : page;
    body(round, looked);
  });
}

/// From a hint and an address with a uniform part, ptxas 13.0 and 13.1 make an illegal instruction.
Value Copiers::hintedData() {
  if (!KernelOp(frame.kernel).getScheduleOrDefault().getOnce())
    return address(kData);
  return b.make<LLVM::IntToPtrOp>(b.pointerType(kSharedSpace),
                                  b.bitXor(number(kData), zeroOfEachLane(b)));
}

void Copiers::copyRound(const Window &from, Value data, Term round, Value looked) {
  Line line = ownLine(from, round, looked);
  for (int64_t panel = 0; panel < panels; ++panel)
    copyOrClear(b, line.has(b, panel * across), destination(data, ownRow(round), panel),
                line.address(b, panel * across), cacheHint(b, frame.kernel));
}

/// Here a round is little more than its copy, as it must be to keep up with a matmul.
void Copiers::copyKeptRows(const Window &from, const Lookahead &kept) {
  Values starts = kept.unchanged(from, [&] {
    Values entries, wanted;
    for (int64_t round = 0; round < roundsOf(form); ++round) {
      wanted.push_back(from.hasRow(b, ownRow(round)));
      entries.push_back(from.readPage(b, ownRow(round), wanted.back()));
    }
    Window whole = from;
    whole.column = b.i32(0);
    return llvm::map_to_vector(from.checkPages(b, entries, wanted), [&](Value page) {
      Line line = whole.lineIn(b, 0, 0, page);
      return b.select(line.present,
                      b.make<LLVM::PtrToIntOp>(b.getI64Type(), line.start).getResult(), -1);
    });
  });
  // The swizzle repeats after this many rounds, whose places are then a constant apart.
  constexpr int64_t kPeriod = 2;
  static_assert(kPeriod * kRoundRows % kSwizzleRows == 0);
  Value data = hintedData(), column = b.add(from.column, ownColumn());
  for (int64_t round = 0; round < roundsOf(form); ++round) {
    Value start = b.make<LLVM::IntToPtrOp>(from.base.getType(), starts[round]);
    Line line = {from.element,
                 b.offset(start, from.element, column),
                 b.gt(starts[round], -1),
                 column,
                 from.columns,
                 nullptr};
    int64_t like = (round + 1) * kRoundRows > height ? round : round % kPeriod;
    for (int64_t panel = 0; panel < panels; ++panel) {
      int64_t rows = panel * height + (round - like) * kRoundRows;
      copyOrClear(
          b, line.has(b, panel * across),
          b.offset(destination(data, ownRow(like), 0), b.getI8Type(), rows * kPanelRowBytes),
          line.address(b, panel * across), cacheHint(b, frame.kernel));
    }
  }
}

void Copiers::copyPieces() {
  auto kept = keptRows.find(form);
  Values pages = kept == keptRows.end() ? findPages() : Values();
  if (kept != keptRows.end()) {
    awaitStage();
    copyKeptRows(window(), kept->second);
  } else if (isGathered(form) && !pages.empty()) {
    // Only gathered pages come often enough to be worth the registers and the code of unrolling.
    Window from = window();
    Value data = hintedData();
    awaitStage();
    for (int64_t round = 0; round < roundsOf(form); ++round)
      copyRound(from, data, round, pages[round / kRowLanes]);
    prefetchToL2(b, from.pageEntry(b, b.add(b.mul(thread(), 2), 3 * height)));
  } else {
    awaitStage();
    forEachRound(pages, [&](Value round, Value looked) {
      copyRound(window(), hintedData(), round, looked);
    });
  }
  // A relay reads the stage with ordinary loads, which need no fence.
  if (isFencedLate(form) || isRelayed(form.getRing())) {
    // This keeps the stage from being full until the thread's copies in flight have landed.
    b.make<NVVM::CpAsyncMBarrierArriveOp>(address(kFull), /*noinc=*/false);
    return;
  }
  // A fence at each of a consumer's steps would cost more than this wait at a sequence's ends.
  b.make<NVVM::CpAsyncCommitGroupOp>();
  b.make<NVVM::CpAsyncWaitGroupOp>(0);
  fenceForDots(b);
}

/// Copies rows of any alignment, as Shifts.h describes.
void Copiers::copyShifted() {
  TileType tile = tileOf(form);
  Values pages = findPages();
  Window from = window();
  Value data = address(kData);
  awaitStage();
  forEachRound(pages, [&](Value round, Value looked) {
    Line line = ownLine(from, round, looked);
    for (int64_t panel = 0; panel < panels; ++panel)
      copyCoveringPiece(b, tile, line, panel * across, destination(data, ownRow(round), panel));
  });
  b.make<NVVM::CpAsyncCommitGroupOp>();
  // The copiers have one tile in flight at a time, which is too little to hide the memory's
  // latency.
  if (KernelOp kernel = frame.kernel; kernel.getScheduleOrDefault().getOnce() && !from.period)
    b.loop(0, roundsOf(form), 1, [&](Value round) {
      Line next = from.line(b, b.add(ownRow(round), height), b.mul(ownColumn(), panels));
      prefetchToL2(b, b.select(next.has(b, 0), next.start, from.base));
    });
  b.loop(0, height, kCopierThreads, [&](Value first) {
    Value row = b.add(first, thread());
    ShiftedRow own(b, tile, window().line(b, b.min(row, height - 1), 0));
    b.make<NVVM::CpAsyncWaitGroupOp>(0);
    synchronize(b, kCopierBarrier, kCopierThreads);
    b.when(b.lt(row, height), [&] { own.finish(b, address(kData), row); });
  });
  fenceForDots(b);
}

void Copiers::turnTo(PushOp push) {
  form = push;
  alike.clear();
  height = tileOf(form).getRows();
  across = panelColumnsOf(tileOf(form));
  panels = tileOf(form).getColumns() / across;
}

void Copiers::obeyPush(bool inPieces) {
  if (inPieces)
    copyPieces();
  else if (window().step)
    copyElements();
  else if (startsAtZero(form))
    copyShifted();
  else
    b.when(b.lt(window().column, 0), [&] { copyElements(); }, [&] { copyShifted(); });
  synchronize(b, kCopierBarrier, kCopierThreads);
  predicatedArrive(b, b.eq(thread(), 0), address(kFull));
}

void Copiers::obey(AccumulateOp op) {
  size_t ring = frame.layout.numberOf(op.getSource());
  auto add = [&] {
    Value index = number(kSumIndex);
    std::optional<Line> count;
    if (op.getCounts())
      count = windowAt(op.getCounts(), {index}).line(b, 0, 0);
    addStage(b, frame, rings, op, windowAt(op.getSums(), {index, b.i32(0)}).line(b, 0, 0), count,
             count ? number(kSumTurn) : nullptr);
  };
  Value own = warp();
  b.when(b.eq(own, rings.parityOf(ring)), add, [&] { rings.pass(ring); });
}

void Copiers::obey(SignalOp op) {
  b.when(b.eq(warp(), 0), [&] {
    Line count = windowAt(op.getView(), {number(kSignalIndex)}).line(b, 0, 0);
    Stage stored = rings.awaitFull(*frame.layout.signals);
    predicatedRelease(b, b.bitAnd(count.has(b, 0), electOne(b)), number(kSignalAmount),
                      count.start);
    rings.release(stored);
  });
}

void obeyRelay(Emitter &b, const KernelFrame &frame, RingCursors &rings, RelayOp relay) {
  Stage from = rings.awaitFull(frame.layout.numberOf(relay.getFrom()));
  Stage to = rings.awaitFree(frame.layout.numberOf(relay.getRing()));
  relayStage(b, frame.layout, relay, from.data, to.data);
  fenceForDots(b);
  b.make<NVVM::SyncWarpOp>(b.i32(-1));
  predicatedArrive(b, electOne(b), to.full);
  rings.release(from);
}

/// The usual orders come first, and the long code for misaligned arrays last; see `emitRoles`.
void Copiers::obeyOrder(ArrayRef<PushOp> forms, Value wanted) {
  OpBuilder::InsertionGuard guard(b);
  // What follows an order's branch is written in its other branch.
  auto take = [&](Value condition, function_ref<void()> body) {
    OpBuilder::InsertPoint otherwise;
    b.when(condition, body, [&] { otherwise = b.saveInsertionPoint(); });
    b.setInsertionPointToStart(otherwise.getBlock());
  };
  for (RelayOp relay : relaysOf(frame.kernel))
    take(b.eq(wanted, formOf(relay)), [&] {
      if (relay.getRing() != frame.layout.widened)
        obeyRelay(b, frame, rings, relay);
    });
  for (size_t i = 0; i < forms.size(); ++i) {
    turnTo(forms[i]);
    // Without an `rtile.rows`, TMA copies all that is aligned.
    if (!rowsOf(form) || window().step)
      continue;
    Value whole = b.eq(b.rem(window().columns, pieceColumnsOf(tileOf(form))), 0);
    take(b.bitAnd(b.eq(wanted, i + 1), b.bitAnd(b.ne(number(kAligned), 0), whole)),
         [&] { obeyPush(/*inPieces=*/true); });
  }
  for (Operation *op : writesOf(frame.kernel))
    take(b.eq(wanted, formOfWrite(op)), [&] {
      if (auto sum = dyn_cast<AccumulateOp>(op))
        obey(sum);
      else
        obey(cast<SignalOp>(op));
    });
  // That code is long and seldom runs, so forms share it where they can.
  DenseSet<Operation *> served;
  for (size_t i = 0; i < forms.size(); ++i) {
    if (served.contains(forms[i]))
      continue;
    turnTo(forms[i]);
    Value isMeant = b.eq(wanted, i + 1);
    for (size_t j = i + 1; j < forms.size(); ++j) {
      if (!areAlike(form, forms[j]))
        continue;
      served.insert(forms[j]);
      alike.emplace_back(j + 1, forms[j]);
      isMeant = b.bitOr(isMeant, b.eq(wanted, j + 1));
    }
    take(isMeant, [&] { obeyPush(/*inPieces=*/false); });
  }
}

void Copiers::emit() {
  bindArguments(frame.kernel, frame.arguments, kGlobalSpace);
  SmallVector<PushOp> forms = formsOf(frame.kernel);
  for (PushOp push : forms) {
    // Beside several consumers, there are registers for one tile's entries at most. Halves spend
    // them on a lookahead, since they have no third stage to hide the lookup.
    if (keepsItsRows(push))
      keptRows.try_emplace(push, b, b.getI64Type(), roundsOf(push));
    else if (isGathered(push) && (frame.layout.keepsEntries() || frame.layout.halves))
      lookaheads.add(b, push, lookupsOf(push));
  }
  auto nextOrder = [&](ValueRange) {
    order = rings.awaitFull(SharedLayout::kOrders);
    Value wanted = number(kForm);
    obeyOrder(forms, wanted);
    rings.release(order);
    return b.ne(wanted, 0);
  };
  b.loopWhile({}, nextOrder, [](ValueRange) { return Values(); });
}

void sendOrder(Emitter &b, RingCursors &rings, const Values &fields) {
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  for (auto [field, value] : llvm::enumerate(fields))
    b.store(value, fieldOf(b, order, field));
  rings.publish(order);
}

} // namespace

bool isOrderedEarly(PushOp push) {
  auto suits = [&](Operation *user) {
    auto other = dyn_cast<PushOp>(user);
    return !isa<StashOp, RelayOp>(user) &&
           (!other || (other.getView() == push.getView() && isGathered(other) &&
                       matchPattern(other.getIndices().back(), m_Zero())));
  };
  return rowsOf(push) && rowsOf(push).getTable() &&
         holds<LeadOp>(push->getParentOfType<KernelOp>()) &&
         llvm::all_of(push.getRing().getUsers(), suits);
}

void orderCopy(Emitter &b, RingCursors &rings, PushOp push, const IRMapping &scalars, Value aligned,
               const Stage &stage) {
  SmallVector<PushOp> forms = formsOf(push->getParentOfType<KernelOp>());
  auto *form = llvm::find_if(forms, [&](PushOp other) { return haveOneForm(other, push); });
  Values fields = {b.i32(form - forms.begin() + 1), b.narrow(aligned),
                   b.make<LLVM::PtrToIntOp>(b.getI32Type(), stage.data),
                   b.make<LLVM::PtrToIntOp>(b.getI32Type(), stage.full)};
  for (const Values &originals : {Values(push.getIndices()), scalarsOf(rowsOf(push))})
    for (Value original : originals)
      fields.push_back(scalars.lookup(original));
  sendOrder(b, rings, fields);
}

void orderRelay(Emitter &b, RingCursors &rings, RelayOp relay) {
  sendOrder(b, rings, {b.i32(formOf(relay))});
}

void orderSum(Emitter &b, RingCursors &rings, AccumulateOp op, const IRMapping &scalars) {
  Values fields = {b.i32(formOfWrite(op)), scalars.lookup(op.getIndex())};
  if (op.getTurn())
    fields.push_back(scalars.lookup(op.getTurn()));
  sendOrder(b, rings, fields);
}

void orderSignal(Emitter &b, RingCursors &rings, SignalOp op, const IRMapping &scalars) {
  sendOrder(
      b, rings,
      {b.i32(formOfWrite(op)), scalars.lookup(op.getIndex()), scalars.lookup(op.getAmount())});
}

void dismissCopiers(Emitter &b, RingCursors &rings) { sendOrder(b, rings, {b.i32(0)}); }

void emitCopiers(Emitter &b, const KernelFrame &frame) { Copiers(b, frame).emit(); }

void emitWideners(Emitter &b, const KernelFrame &frame) {
  RingCursors rings(b, frame.layout, frame.memory, frame.trapOnStall);
  RelayOp relay = *llvm::find_if(
      relaysOf(frame.kernel), [&](RelayOp each) { return each.getRing() == frame.layout.widened; });
  auto nextOrder = [&](ValueRange) {
    Stage order = rings.awaitFull(SharedLayout::kOrders);
    Value wanted = uniform(b, b.load(b.getI32Type(), fieldOf(b, order, kForm)));
    b.when(b.eq(wanted, formOf(relay)), [&] { obeyRelay(b, frame, rings, relay); });
    rings.release(order);
    return b.ne(wanted, 0);
  };
  b.loopWhile({}, nextOrder, [](ValueRange) { return Values(); });
}

} // namespace raddle::nvidia

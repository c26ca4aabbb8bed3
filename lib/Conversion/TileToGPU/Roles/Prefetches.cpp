#include "Conversion/TileToGPU/Roles/Prefetches.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"
#include "mlir/Dialect/SCF/IR/SCF.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// A kernel's vectors and matrices of integers, such as lengths and page tables.
class Indices final : KernelLowering {
public:
  explicit Indices(Emitter &builder) : KernelLowering(builder, kPredicated) {}

  void forEach(const KernelFrame &frame,
               function_ref<void(TypedValue<ViewType>, const Window &)> visit) {
    KernelOp kernel = frame.kernel;
    bindArguments(kernel, frame.arguments, kGlobalSpace);
    for (Value argument : kernel.getBody()->getArguments()) {
      auto view = dyn_cast<ViewType>(argument.getType());
      if (view && view.getElementType().isInteger() && view.getElementBytes() >= 4 &&
          view.getRank() <= 2)
        visit(cast<TypedValue<ViewType>>(argument),
              windowAt(argument, Values(view.getRank(), b.i32(0))));
    }
  }

private:
  void lowerTileOp(Operation *) override { llvm_unreachable("no op is lowered here"); }
};

bool isPageTable(Value view) {
  return llvm::any_of(view.getUsers(), [&](Operation *user) {
    return isa<RowsOp>(user) && cast<RowsOp>(user).getTable() == view;
  });
}

/// Whether `op` does nothing but find scalars and views.
bool onlyLooks(Operation &op) {
  auto looks = [](Operation *each) {
    auto read = dyn_cast<ReadOp>(each);
    return WalkResult(success(
        read ? !read.getView().getDefiningOp<LocalOp>()
             : isScalarOp(each) || isa<DimOp, RowsOp, SliceOp, scf::IfOp, scf::YieldOp>(each)));
  };
  return !op.walk(looks).wasInterrupted();
}

/// The producer's way to its first step, without its effects.
class FirstStep final : KernelLowering {
public:
  FirstStep(Emitter &builder, const KernelFrame &frame, Value thread, int64_t threads)
      : KernelLowering(builder, kPredicated), frame(frame), thread(thread), threads(threads) {}

  void emit() {
    KernelOp kernel = frame.kernel;
    bindArguments(kernel, frame.arguments, kGlobalSpace);
    follow(*kernel.getBody());
  }

private:
  /// Stops at the first loop, whose first turn it follows, or at a result that it cannot have.
  void follow(Block &block) {
    for (Operation &op : block) {
      if (onlyLooks(op))
        lowerOp(op);
      else if (auto push = dyn_cast<PushOp>(op); push && push->getParentOfType<StreamOp>())
        prefetchTile(push);
      else if (auto producer = dyn_cast<ProducerOp>(op))
        return follow(*producer.getBody());
      else if (auto work = dyn_cast<ForWorkOp>(op))
        return enter(work);
      else if (auto stream = dyn_cast<StreamOp>(op))
        return enter(stream);
      else if (isa<AwaitOp>(op) || (op.getNumResults() != 0 && !isa<RingOp>(op)))
        return;
    }
  }

  /// A launch with a queue has had a planning kernel, which does this for it.
  void enter(ForWorkOp work) {
    Value item = b.make<NVVM::BlockIdXOp>(b.getI32Type()), wanted = b.lt(item, frame.items);
    scalars.map(Value(work.getBody()->getArgument(0)), item);
    if (Value queue = queueOf(frame.kernel))
      wanted = b.bitAnd(wanted, b.eq(isGiven(queue), 0));
    b.when(wanted, [&] { follow(*work.getBody()); });
  }

  void enter(StreamOp stream) {
    scalars.map(Value(stream.getStep()), b.i32(0));
    for (auto [carried, init] : llvm::zip(stream.getCarried(), stream.getInits()))
      scalars.map(Value(carried), scalar(init));
    b.when(b.gt(scalar(stream.getSteps()), 0), [&] { follow(*stream.getBody()); });
  }

  void lowerTileOp(Operation *op) override {
    scalars.map(op->getResults(), lowerBranches(cast<scf::IfOp>(op)));
  }

  /// A thread takes a row, whose part of each panel is as long as a line of the cache.
  void prefetchTile(PushOp push) {
    TileType tile = storedTile(push.getRing().getType().getTile());
    Window from = windowOf(push.getView(), push.getIndices());
    if (from.step)
      return;
    // The producer reports a bad page.
    if (from.pages)
      from.pages->status = nullptr;
    for (int64_t first = 0; first < tile.getRows(); first += threads) {
      Value row = b.add(thread, first);
      Line line = from.line(b, b.min(row, tile.getRows() - 1), 0);
      for (int64_t column = 0; column < tile.getColumns(); column += panelColumnsOf(tile))
        b.when(b.bitAnd(line.has(b, column), b.lt(row, tile.getRows())),
               [&] { prefetchToL2(b, line.address(b, column)); });
    }
  }

  const KernelFrame &frame;
  Value thread;
  int64_t threads;
};

} // namespace

void emitPrefetches(Emitter &b, const KernelFrame &frame) {
  for (const auto &[box, map] : frame.tensorMaps)
    b.make<NVVM::PrefetchOp>(nullptr, nullptr, map.address, Value(), /*tensormap=*/true);
  Indices(b).forEach(frame, [&](Value view, const Window &entries) {
    if (frame.kernel->hasAttr(kBriefAttr) && !isPageTable(view))
      return;
    constexpr int64_t kLineEntries = 16;
    Value lane = b.add(b.mul(b.make<NVVM::BlockIdXOp>(b.getI32Type()), kWarpThreads),
                       b.rem(threadIndex(b), kWarpThreads));
    Value lines = b.max(b.ceilDiv(entries.columns, kLineEntries), 1);
    Line line = entries.line(b, b.div(lane, lines), b.mul(b.rem(lane, lines), kLineEntries));
    b.when(line.has(b, 0), [&] { prefetchToL2(b, line.start); });
  });
}

void readIndicesEarly(Emitter &b, const KernelFrame &frame) {
  // The L1 is filled by sectors, and `prefetch.global.L1` is no help.
  constexpr int64_t kSectorBytes = 32;
  Value seen = b.i32(0), lane = b.rem(threadIndex(b), kWarpThreads);
  Indices(b).forEach(frame, [&](TypedValue<ViewType> view, const Window &entries) {
    ViewType type = view.getType();
    if (type.getRank() == 2 ? !isPageTable(view) : view == queueOf(frame.kernel))
      return;
    Line line = entries.line(b, 0, b.mul(lane, kSectorBytes / type.getElementBytes()));
    seen = b.bitOr(seen, predicatedLoad(b, line.has(b, 0), b.getI32Type(), line.start));
  });
  // ptxas would drop loads whose results had no use. This one changes nothing.
  b.when(b.eq(seen, INT32_MIN), [&] { b.make<NVVM::NanosleepOp>(b.i32(0)); });
}

void prefetchFirstStep(Emitter &b, const KernelFrame &frame, Value thread, int64_t threads) {
  FirstStep(b, frame, thread, threads).emit();
}

} // namespace raddle::nvidia

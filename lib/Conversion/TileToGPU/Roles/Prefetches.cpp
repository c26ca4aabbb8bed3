#include "Conversion/TileToGPU/Roles/Prefetches.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// A kernel's vectors and matrices of integers, such as lengths and page tables.
class Indices final : KernelLowering {
public:
  explicit Indices(Emitter &builder) : KernelLowering(builder, kPredicated) {}

  void forEach(const KernelFrame &frame, function_ref<void(ViewType, const Window &)> visit) {
    KernelOp kernel = frame.kernel;
    bindArguments(kernel, frame.arguments, kGlobalSpace);
    for (Value argument : kernel.getBody()->getArguments()) {
      auto view = dyn_cast<ViewType>(argument.getType());
      if (view && view.getElementType().isInteger() && view.getElementBytes() >= 4 &&
          view.getRank() <= 2)
        visit(view, windowAt(argument, Values(view.getRank(), b.i32(0))));
    }
  }

private:
  void lowerTileOp(Operation *) override { llvm_unreachable("no op is lowered here"); }
};

} // namespace

void emitPrefetches(Emitter &b, const KernelFrame &frame) {
  for (const auto &[box, map] : frame.tensorMaps)
    b.make<NVVM::PrefetchOp>(nullptr, nullptr, map.address, Value(), /*tensormap=*/true);
  Indices(b).forEach(frame, [&](ViewType, const Window &entries) {
    constexpr int64_t kLineEntries = 16;
    Value lane = b.add(b.mul(b.make<NVVM::BlockIdXOp>(b.getI32Type()), kWarpThreads),
                       b.rem(threadIndex(b), kWarpThreads));
    Value lines = b.max(b.ceilDiv(entries.columns, kLineEntries), 1);
    Line line = entries.line(b, b.div(lane, lines), b.mul(b.rem(lane, lines), kLineEntries));
    b.when(line.has(b, 0), [&] { prefetchToL2(b, line.start); });
  });
}

void readIndicesEarly(Emitter &b, const KernelFrame &frame, Value thread) {
  // The L1 is filled by sectors, and `prefetch.global.L1` is no help.
  constexpr int64_t kSectorBytes = 32;
  Value seen = b.i32(0);
  Indices(b).forEach(frame, [&](ViewType view, const Window &entries) {
    Line line = entries.line(b, 0, b.mul(thread, kSectorBytes / view.getElementBytes()));
    seen = b.bitOr(seen, predicatedLoad(b, line.has(b, 0), b.getI32Type(), line.start));
  });
  // ptxas would drop loads whose results had no use. This one changes nothing.
  b.when(b.eq(seen, INT32_MIN), [&] { b.make<NVVM::NanosleepOp>(b.i32(0)); });
}

} // namespace raddle::nvidia

// Scans, whose steps the lanes of a warp share, or in a kernel with local arrays all its threads.
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Role.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

/// Whether `scan` writes a view that an earlier scan wrote, perhaps from another lane.
static bool mayOverwrite(ScanOp scan) {
  return llvm::any_of(scan.getBody()->getOps<WriteOp>(), [&](WriteOp write) {
    return llvm::any_of(write.getView().getUsers(), [&](Operation *user) {
      Operation *other = user->getParentOp();
      return isa<WriteOp>(user) && isa<ScanOp>(other) && other->getBlock() == scan->getBlock() &&
             other->isBeforeInBlock(scan);
    });
  });
}

void Role::lower(ScanOp op) {
  if (frame.layout.locals.empty()) {
    if (mayOverwrite(op))
      b.make<NVVM::SyncWarpOp>(b.i32(-1));
    return lowerScan(op,
                     {kWarpThreads, b.rem(threadIndex(b), kWarpThreads), fromLane, greatestOfWarp});
  }
  constexpr int64_t kWarps = kScanThreads / kWarpThreads;
  Value thread = threadIndex(b), lane = b.rem(thread, kWarpThreads),
        warp = b.div(thread, kWarpThreads);
  auto meet = [&] { synchronize(b, kScanBarrier, kScanThreads); };
  // The threads for which `gives` holds put `value` in slot `to`, and each thread gets slot `from`.
  auto pass = [&](Value value, Value gives, Value to, Value from) {
    Value slots = b.offset(frame.memory, b.getI8Type(), frame.layout.exchange);
    b.when(gives, [&] { b.store(value, b.offset(slots, b.getI64Type(), to)); });
    meet();
    Value got = b.load(value.getType(), b.offset(slots, b.getI64Type(), from));
    meet();
    return got;
  };
  auto read = [&](Emitter &, Value value, Value owner) {
    return pass(value, b.eq(thread, owner), b.i32(0), b.i32(0));
  };
  auto joinAll = [&](Combiner combiner, Value value) {
    Value inWarp = joinLanes(b, fromLane, lane, kWarpThreads, combiner, value);
    Value ofWarps = pass(inWarp, b.eq(lane, kWarpThreads - 1), warp, b.rem(lane, kWarps));
    ofWarps = joinLanes(b, fromLane, lane, kWarps, combiner, ofWarps);
    return std::pair(join(b, combiner, fromEarlierLane(b, fromLane, warp, ofWarps, 1),
                          fromEarlierLane(b, fromLane, lane, inWarp, 1)),
                     fromLane(b, ofWarps, b.i32(kWarps - 1)));
  };
  // What is read outside a scan must not meet the writes within it.
  meet();
  lowerScan(op, {kScanThreads, thread, read, nullptr, joinAll});
  meet();
}

} // namespace raddle::nvidia

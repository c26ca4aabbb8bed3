#include "Dialect/Tile/Transforms/EarlyAcquires.h"

#include "Dialect/Tile/Transforms/Allocation.h"

using namespace mlir;

namespace raddle::tile {

SmallVector<AcquireOp> earlyAcquiresOf(StreamOp stream) {
  Block &body = *stream.getBody();
  // Narrow dots wait for memory, and so would only keep their stages longer.
  auto isWideProductOfCodes = [](StartDotOp dot) {
    return isWideByteDot(dot) && dot.getTransposed();
  };
  auto dots = llvm::to_vector(body.getOps<StartDotOp>());
  if (dots.size() < 2 || !llvm::all_of(dots, isWideProductOfCodes))
    return {};
  // What the copiers gather needs a fence, beside which this makes ptxas spill.
  auto isAcquireOrTma = [](Operation *user) {
    auto push = dyn_cast<PushOp>(user);
    return push ? push.getBy() == Copier::Tma : isa<AcquireOp>(user);
  };
  // The producer must be able to push the next step's tiles while all of this step's are held.
  auto hasRoom = [&](AcquireOp acquire) {
    auto ring = acquire.getRing();
    return WalkResult(success(acquire->getBlock() == &body && ring.getType().getStages() > 1 &&
                              llvm::count_if(ring.getUsers(), llvm::IsaPred<AcquireOp>) == 1 &&
                              llvm::all_of(ring.getUsers(), isAcquireOrTma)));
  };
  if (body.walk(hasRoom).wasInterrupted())
    return {};
  return llvm::filter_to_vector(llvm::to_vector(body.getOps<AcquireOp>()), [&](AcquireOp acquire) {
    return acquire->isBeforeInBlock(dots[0]);
  });
}

} // namespace raddle::tile

#include "Conversion/TileToGPU/Roles/Halves.h"

#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static bool isNeededByBoth(Value result) {
  llvm::SetVector<Value> copies;
  copies.insert(result);
  for (size_t i = 0; i < copies.size(); ++i) {
    for (OpOperand &use : copies[i].getUses()) {
      Operation *user = use.getOwner();
      if (user->getParentOfType<LeadOp>())
        continue;
      auto stream = isa<YieldOp>(user) ? dyn_cast<StreamOp>(user->getParentOp()) : nullptr;
      if (!stream)
        return true;
      copies.insert(stream.getCarried()[use.getOperandNumber()]);
      copies.insert(stream.getResult(use.getOperandNumber()));
    }
  }
  return false;
}

Values handedOver(LeadOp lead) {
  Values results(lead.getResults());
  llvm::erase_if(results, std::not_fn(isNeededByBoth));
  return results;
}

/// Both halves hold a tile in the same layout, so each thread of the first hands its registers to
/// the same thread of the second. It does so four at a time, in rows that have a piece for each
/// thread.
void Consumer::lower(LeadOp op) {
  Values handed = handedOver(op);
  Value thread = b.rem(threadIndex(b), kGroupThreads);
  // Calls `move` on each run of the registers that are handed over, and its address.
  auto forRuns = [&](function_ref<void(MutableArrayRef<Value>, Value)> move) {
    int64_t row = frame.layout.exchange;
    for (Value result : handed) {
      MutableArrayRef<Value> all = registers[result];
      int64_t count = all.size() % kPieceWords == 0 ? kPieceWords : 1;
      for (; !all.empty(); all = all.drop_front(count), row += 4 * count * kGroupThreads)
        move(all.take_front(count),
             b.offset(frame.memory, b.getI8Type(), b.add(b.mul(thread, 4 * count), row)));
    }
  };
  auto lead = [&] {
    bind(op.getResults(), lowerBranch(op.getBody()));
    synchronize(b, kTakenBarrier, 2 * kGroupThreads);
    forRuns([&](MutableArrayRef<Value> run, Value address) {
      Value piece = b.make<LLVM::PoisonOp>(VectorType::get(std::ssize(run), run[0].getType()));
      for (auto [i, word] : llvm::enumerate(run))
        piece = b.make<LLVM::InsertElementOp>(piece, word, b.i32(i));
      b.store(piece, address);
    });
    arrive(b, kHandedBarrier, 2 * kGroupThreads);
    return flatten(op.getResults());
  };
  auto follow = [&] {
    for (Value result : op.getResults())
      define(result, [&](int64_t, int64_t) {
        return b.constant(heldTile(result.getType()).getElementType(), 0);
      });
    synchronize(b, kHandedBarrier, 2 * kGroupThreads);
    forRuns([&](MutableArrayRef<Value> run, Value address) {
      Value piece = b.load(VectorType::get(std::ssize(run), run[0].getType()), address);
      for (auto [i, word] : llvm::enumerate(run))
        word = b.make<LLVM::ExtractElementOp>(piece, b.i32(i));
    });
    arrive(b, kTakenBarrier, 2 * kGroupThreads);
    return flatten(op.getResults());
  };
  bind(op.getResults(), b.choose(b.eq(index, 0), lead, follow));
}

} // namespace raddle::nvidia

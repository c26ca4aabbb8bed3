#include "Conversion/TileToGPU/Ptx/EarlyStart.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace raddle::nvidia {
namespace {

/// Each address that is worked out early holds registers.
constexpr int kMostEarlyAddresses = 24;

bool isMergeableLoad(Operation *op) {
  auto code = dyn_cast<LLVM::InlineAsmOp>(op);
  return code && !code.getHasSideEffects() &&
         llvm::any_of(op->getOperandTypes(), llvm::IsaPred<LLVM::LLVMPointerType>);
}

bool mustWait(Operation *op) { return isMergeableLoad(op) || !isMemoryEffectFree(op); }

/// Moves what the next few accesses need, and memory has no part in, before `wait`.
void hoistAddresses(Operation *wait) {
  int accesses = 0;
  auto isEarly = [&](Value value) {
    Operation *source = value.getDefiningOp();
    return !source || source->getBlock() != wait->getBlock() || source->isBeforeInBlock(wait);
  };
  for (Operation *op = wait->getNextNode(), *next = nullptr; op; op = next) {
    next = op->getNextNode();
    if (op->getNumRegions() != 0 || op->hasTrait<OpTrait::IsTerminator>() ||
        (mustWait(op) && ++accesses == kMostEarlyAddresses))
      return;
    if (!mustWait(op) && llvm::all_of(op->getOperands(), isEarly))
      op->moveBefore(wait);
  }
}

/// Puts a wait on each path to an access from `op` on. `zero` is the result of one that has been
/// passed, or null.
void placeWaits(Operation *op, Value zero) {
  for (; op; op = op->getNextNode()) {
    for (Region &region : op->getRegions())
      for (Block &block : region)
        placeWaits(&block.front(), zero);
    if (op->getNumRegions() != 0 || !mustWait(op))
      continue;
    Emitter b(op->getLoc(), op);
    if (!zero) {
      zero = awaitGrid(b);
      hoistAddresses(zero.getDefiningOp());
    }
    // LLVM may move such a load anywhere after its operands, of which the first is its default of
    // 0.
    if (isMergeableLoad(op))
      op->setOperand(0, b.cast(zero, op->getOperand(0).getType()));
  }
}

} // namespace

void awaitEarlierLaunch(Emitter &b) {
  b.make<NVVM::GriddepcontrolOp>(NVVM::GridDepActionKind::launch_dependents);
  b.make<NVVM::GriddepcontrolOp>(NVVM::GridDepActionKind::wait);
}

void leadNextLaunch(Emitter &b) {
  b.make<NVVM::GriddepcontrolOp>(NVVM::GridDepActionKind::wait);
  b.make<NVVM::GriddepcontrolOp>(NVVM::GridDepActionKind::launch_dependents);
}

void followEarlierLaunch(Emitter &b) {
  b.make<NVVM::GriddepcontrolOp>(NVVM::GridDepActionKind::launch_dependents);
  // The L1 may hold what an address had before an earlier launch wrote it.
  b.make<NVVM::MembarOp>(NVVM::MemScopeKind::GPU);
}

void awaitCount(Emitter &b, Value address, Value amount, bool trapOnStall) {
  constexpr int64_t kPauseNanoseconds = 100, kMostPauses = 1 << 24;
  auto read = [&]() -> Value {
    return b.make<LLVM::LoadOp>(b.getI32Type(), address, /*alignment=*/4, false, false, false,
                                false, LLVM::AtomicOrdering::acquire, "device");
  };
  b.loopWhile(
      Values{read(), b.i32(0)}, [&](ValueRange seen) { return b.ne(seen[0], amount); },
      [&](ValueRange seen) {
        if (trapOnStall)
          b.when(b.eq(seen[1], kMostPauses), [&] { b.make<LLVM::Trap>(); });
        b.make<NVVM::NanosleepOp>(b.i32(kPauseNanoseconds));
        return Values{read(), b.add(seen[1], 1)};
      });
}

void awaitEarlierLaunchLate(Emitter &b, function_ref<void()> emit) {
  Operation *start = b.make<NVVM::GriddepcontrolOp>(NVVM::GridDepActionKind::launch_dependents);
  emit();
  placeWaits(start->getNextNode(), nullptr);
  // The next launch waits for this one alone, so this one must not end before the one before it.
  awaitGrid(b);
}

} // namespace raddle::nvidia

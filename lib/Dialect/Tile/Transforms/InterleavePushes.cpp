#include "Dialect/Tile/Transforms/Roles.h"
#include "mlir/Dialect/Arith/IR/Arith.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Tile/Transforms/Passes.h"
#include "llvm/ADT/SetVector.h"

using namespace mlir;

namespace raddle::tile {
#define GEN_PASS_DEF_INTERLEAVEPUSHES
#include "raddle/Dialect/Tile/Transforms/Passes.h.inc"

namespace {

/// The acquire that takes what `push` loads, if the two are in one block and have the ring alone.
AcquireOp acquireOf(PushOp push) {
  AcquireOp found;
  for (Operation *user : push.getRing().getUsers()) {
    if (user != push && (found || !isa<AcquireOp>(user) || user->getBlock() != push->getBlock()))
      return nullptr;
    found = user == push ? found : cast<AcquireOp>(user);
  }
  return found;
}

/// The ops of its block that hold the users of a stage, in order.
SmallVector<Operation *> orderedReadersOf(AcquireOp acquire) {
  SmallVector<Operation *> users = readersOf(acquire);
  llvm::append_range(users, acquire->getUsers());
  auto readers = llvm::map_to_vector(
      users, [&](Operation *user) { return acquire->getBlock()->findAncestorOpInBlock(*user); });
  llvm::sort(readers, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return readers;
}

/// The ops of a step that `push` needs, itself last. None if another step could not repeat them.
SmallVector<Operation *> recipeOf(PushOp push, StreamOp stream) {
  llvm::SetVector<Operation *> ops;
  ops.insert(push);
  for (size_t i = 0; i < ops.size(); ++i) {
    for (Value operand : ops[i]->getOperands()) {
      if (operand.getParentBlock() != stream.getBody() || operand == stream.getStep())
        continue;
      Operation *source = operand.getDefiningOp();
      if (!source || !(isScalarOp(source) || isa<ReadOp, DimOp, RowsOp>(source)))
        return {};
      ops.insert(source);
    }
  }
  SmallVector<Operation *> sorted(ops.getArrayRef());
  llvm::sort(sorted, [](Operation *a, Operation *b) { return a->isBeforeInBlock(b); });
  return sorted;
}

void runAhead(StreamOp stream) {
  SmallVector<SmallVector<Operation *>> recipes;
  int64_t stages = INT64_MAX;
  for (PushOp push : stream.getBody()->getOps<PushOp>()) {
    SmallVector<Operation *> recipe = recipeOf(push, stream);
    if (recipe.empty() || !acquireOf(push) || acquireOf(push)->use_empty())
      continue;
    recipes.push_back(recipe);
    stages = std::min(stages, push.getRing().getType().getStages());
  }
  if (recipes.empty())
    return;
  ImplicitLocOpBuilder b(stream.getLoc(), stream);
  auto repeat = [&](ArrayRef<Operation *> recipe, Value step) {
    IRMapping mapping;
    mapping.map(stream.getStep(), step);
    for (Operation *op : recipe)
      b.clone(*op, mapping);
  };
  // A push takes the stage that was released a step ago, so it seldom waits for another warp. With
  // one stage, it must wait for them all.
  Value ahead = arith::ConstantIntOp::create(b, std::max<int64_t>(stages - 1, 1), 32);
  auto first = StreamOp::create(b, TypeRange(), arith::MinSIOp::create(b, stream.getSteps(), ahead),
                                ValueRange());
  Block *body = b.createBlock(&first.getRegion(), {}, b.getI32Type(), stream.getStep().getLoc());
  for (ArrayRef<Operation *> recipe : recipes)
    repeat(recipe, body->getArgument(0));
  YieldOp::create(b);

  for (ArrayRef<Operation *> recipe : recipes) {
    auto push = cast<PushOp>(recipe.back());
    b.setInsertionPointAfter(push);
    for (Operation *user : push.getRing().getUsers())
      if (auto acquire = dyn_cast<AcquireOp>(user); acquire && stages == 1)
        b.setInsertionPointAfter(orderedReadersOf(acquire).back());
    Value remaining = arith::SubIOp::create(b, stream.getSteps(), stream.getStep());
    auto exists = scf::IfOp::create(
        b, arith::CmpIOp::create(b, arith::CmpIPredicate::sgt, remaining, ahead), false);
    b.setInsertionPointToStart(exists.thenBlock());
    repeat(recipe, arith::AddIOp::create(b, stream.getStep(), ahead));
    push.erase();
  }
}

/// Moves an acquire to its first reader, but past no other of its ring.
void postpone(AcquireOp acquire) {
  if (acquire->use_empty())
    return;
  Operation *place = orderedReadersOf(acquire).front();
  for (Operation *user : acquire.getRing().getUsers())
    if (Operation *other = acquire->getBlock()->findAncestorOpInBlock(*user);
        other && isa<AcquireOp>(user) && acquire->isBeforeInBlock(other) &&
        other->isBeforeInBlock(place))
      place = other;
  acquire->moveBefore(place);
}

struct InterleavePushes final : impl::InterleavePushesBase<InterleavePushes> {
  using Base::Base;

  void runOnOperation() override {
    KernelOp kernel = getOperation();
    auto isWide = [](Type type) { return type.isF32() || type.isF64(); };
    if (!hasRings(kernel) || (wideOnly && !multiplies(kernel, isWide)) ||
        roleOf<ProducerOp>(kernel))
      return;

    kernel.walk(runAhead);
    // The loads that follow can then start before the wait for this one.
    SmallVector<AcquireOp> acquires;
    kernel.walk([&](AcquireOp acquire) { acquires.push_back(acquire); });
    for (AcquireOp acquire : llvm::reverse(acquires))
      postpone(acquire);
    if (failed(assignRoles(kernel, /*producerPushes=*/false)))
      signalPassFailure();
  }
};

} // namespace
} // namespace raddle::tile

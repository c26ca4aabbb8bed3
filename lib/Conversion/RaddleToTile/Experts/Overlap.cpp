#include "Conversion/RaddleToTile/Experts/Overlap.h"

#include "Conversion/RaddleToTile/Experts/EarlyDealing.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"
#include "raddle/Dialect/Raddle/Transforms/Passes.h"
#include "raddle/Routing/Work.h"

using namespace mlir;

namespace raddle {

static MoeSortOp sortOf(GroupedMatmulOp matmul) {
  auto sort =
      matmul && matmul.getOffsets() ? matmul.getOffsets().getDefiningOp<MoeSortOp>() : nullptr;
  return sort && sort.getOffsets() == matmul.getOffsets() ? sort : nullptr;
}

/// The matmul that is launched next, if it takes the result of `first` with the same groups.
static GroupedMatmulOp nextMatmulOf(GroupedMatmulOp first) {
  Operation *next = first->getNextNode();
  while (standsForParts(next) || makesFunction(next) || isView(next) || isGraphScalar(next))
    next = next->getNextNode();
  auto second = dyn_cast<GroupedMatmulOp>(next);
  auto sameRows = [](BlocksAttr a, BlocksAttr b) { return a.getUpTo() == b.getUpTo(); };
  bool suits = second && first->hasOneUse() && second.getX() == first.getOut() &&
               !second.getGather() && second.getOffsets() == first.getOffsets() &&
               second.getDepth() != 0 && llvm::equal(first.getPlans(), second.getPlans(), sameRows);
  return suits ? second : nullptr;
}

static bool canOverlap(GroupedMatmulOp first, GroupedMatmulOp second, size_t which) {
  BlocksAttr plan = second.getPlans()[which];
  return plan.getFollows() && (!plan.getDealt() || dealsEarly(first, which));
}

GroupedMatmulOp leaderOf(MoeSortOp sort) {
  for (Operation *user :
       sort ? llvm::to_vector(sort.getOffsets().getUsers()) : SmallVector<Operation *>()) {
    auto first = dyn_cast<GroupedMatmulOp>(user);
    GroupedMatmulOp second = sortOf(first) == sort ? nextMatmulOf(first) : nullptr;
    if (second && llvm::any_of(llvm::seq(second.getPlans().size()),
                               [&](size_t which) { return canOverlap(first, second, which); }))
      return first;
  }
  return nullptr;
}

GroupedMatmulOp followerOf(GroupedMatmulOp first) {
  return first && leaderOf(sortOf(first)) == first ? nextMatmulOf(first) : nullptr;
}

bool overlapsIn(GroupedMatmulOp first, size_t plan) {
  GroupedMatmulOp second = followerOf(first);
  return second && canOverlap(first, second, plan);
}

Values placeProgress(Host &host, GroupedMatmulOp first) {
  Host::Progress &own = host.progress[sortOf(first)];
  own.counts = host.scratch("counts", first.getExperts(), host.getI32Type(), {});
  for (Value *queue : {&own.firstQueue, &own.secondQueue})
    *queue = host.scratch("queue", kQueueWords, host.getI32Type(), {});
  host.temporaries.pop_back_n(3);
  return {own.counts, own.firstQueue, own.secondQueue};
}

Host::Progress progressOf(Host &host, GroupedMatmulOp matmul) {
  return host.progress.lookup(sortOf(matmul));
}

} // namespace raddle

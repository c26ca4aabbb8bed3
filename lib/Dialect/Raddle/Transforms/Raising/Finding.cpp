#include "Dialect/Raddle/Transforms/Raising/Finding.h"

#include "llvm/ADT/MapVector.h"

using namespace mlir;

namespace raddle::raising {

static llvm::Error tryToTake(AttentionMatch &match, function_ref<void(const Attention &)> take) {
  if (std::string obstacle = obstacleTo(match); !obstacle.empty())
    return llvm::createStringError(obstacle);
  llvm::Expected<Heads> heads = Heads::of(match);
  if (!heads)
    return heads.takeError();
  llvm::Expected<Recipe> recipe = Recipe::of(match, *heads);
  if (!recipe)
    return recipe.takeError();
  take({match, *heads, *recipe});
  return llvm::Error::success();
}

void findAttention(func::FuncOp graph, function_ref<void(const Attention &)> take,
                   function_ref<void(Operation *, StringRef)> leave) {
  llvm::MapVector<Operation *, std::string> reasons;
  for (Operation *softmax : softmaxesIn(graph))
    reasons[softmax] = "its result does not go straight into a product with values, along the "
                       "axis that it sums over";
  for (linalg::LinalgOp op : llvm::to_vector(graph.getOps<linalg::LinalgOp>()))
    if (std::unique_ptr<AttentionMatch> match = matchAttention(op))
      reasons[match->softmax] = llvm::toString(tryToTake(*match, take));
  for (const auto &[softmax, reason] : reasons)
    if (!reason.empty())
      leave(softmax, reason);
}

} // namespace raddle::raising

#include "Conversion/RaddleToTile/Experts/EarlyWeights.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;

namespace raddle {

GroupedMatmulOp weighingMatmulOf(MoeCombineOp combine) {
  auto matmul = combine.getRows().getDefiningOp<GroupedMatmulOp>();
  // Only a sort says which choice of which token each row is.
  auto sort = combine.getPlaces().getDefiningOp<MoeSortOp>();
  bool weighs = matmul && matmul->hasOneUse() && matmul.getType().getElementType().isF16() &&
                combine.getWeights() && sort && combine.getPlaces() == sort.getPlaces();
  return weighs ? matmul : nullptr;
}

Values earlyWeightsOf(GroupedMatmulOp matmul) {
  auto combine = matmul->hasOneUse() ? dyn_cast<MoeCombineOp>(*matmul->user_begin()) : nullptr;
  if (!combine || weighingMatmulOf(combine) != matmul)
    return {};
  auto sort = combine.getPlaces().getDefiningOp<MoeSortOp>();
  return {combine.getWeights(), sort.getTokens(), sort.getChoices()};
}

static Value isSmall(Emitter &b, Value weight) { return b.lt(b.make<math::AbsFOp>(weight), 1.0); }

Value earlyFactor(Emitter &b, Value weight) { return b.select(isSmall(b, weight), weight, 1.0); }

Value lateFactor(Emitter &b, Value weight) { return b.select(isSmall(b, weight), 1.0, weight); }

} // namespace raddle

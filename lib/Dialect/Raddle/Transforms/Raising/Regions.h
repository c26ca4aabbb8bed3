// Writes terms as the region of a mask or of a score function.
#pragma once

#include "Dialect/Raddle/Transforms/Raising/Recipe.h"

namespace raddle::raising {

/// A table without axes, or a scalar, is first made an array of one element.
WhereMaskOp buildPredicate(mlir::ImplicitLocOpBuilder &b, const Recipe &recipe, const Heads &heads);
ScoreOp buildScore(mlir::ImplicitLocOpBuilder &b, const Recipe &recipe, const Heads &heads);

} // namespace raddle::raising

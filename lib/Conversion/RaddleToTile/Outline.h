// What an op's kernels follow from, so that those of equal layers are written once.
#pragma once

#include "mlir/IR/Operation.h"

#include <vector>

namespace raddle {

using Outline = std::vector<const void *>;

/// Two ops have one outline if they differ only in which arrays and scalars they are given. It
/// covers the ops that make their masks, scores, views of parts and constants, and says which of
/// all those operands are the same.
Outline outlineOf(mlir::Operation *op);

} // namespace raddle

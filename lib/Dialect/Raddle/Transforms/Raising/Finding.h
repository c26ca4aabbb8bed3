// What becomes of each softmax in a graph. Raising and the front ends share this.
#pragma once

#include "Dialect/Raddle/Transforms/Raising/Recipe.h"

namespace raddle::raising {

struct Attention {
  const AttentionMatch &match;
  const Heads &heads;
  const Recipe &recipe;
};

/// Calls `take` for each attention in turn, which may replace its result. Then calls `leave` for
/// each other softmax, with the reason.
void findAttention(mlir::func::FuncOp graph, llvm::function_ref<void(const Attention &)> take,
                   llvm::function_ref<void(mlir::Operation *, llvm::StringRef)> leave);

} // namespace raddle::raising

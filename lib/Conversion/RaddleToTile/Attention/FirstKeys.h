// Work items that bring each sequence's first keys and values to the L2, beside the one that plans.
//
// Memory would idle while a decode is planned. Whatever the plan will be, it reads these keys, and
// its other loads do not evict them, since they are marked as read `once`.
#pragma once

#include "Conversion/RaddleToTile/Lists/Warming.h"

namespace raddle {

bool warmsFirstKeys(const AttentionProblem &problem);

/// How many such items a call has.
mlir::Value countFirstKeys(Host &host, const AttentionProblem &problem, const Warmed &warmed,
                           mlir::Value sequences, mlir::Value capacity);

/// The work of one, counted from the first of them. `keysOf` gives a sequence's first slot to be
/// read, and the end of those.
void buildFirstKeys(TileBuilder &b, const AttentionProblem &problem, const Warmed &warmed,
                    mlir::Value item, mlir::Value sequences,
                    llvm::function_ref<std::pair<mlir::Value, mlir::Value>(mlir::Value)> keysOf);

} // namespace raddle

// Block maps: for each block of queries, the blocks of keys that a mask's predicate does not hide.
#pragma once

#include "Conversion/RaddleToTile/Sequence.h"
#include "raddle/Routing/Work.h"

namespace raddle {

/// A row of a map is a count, then that many entries. Each is twice a step of the rows' Span, plus
/// 1 if the predicate may hide part of that block.
inline constexpr int64_t kMapCount = 0, kMapEntries = 1;

/// The row of the map for the tile from `row` on. `head` is a KV head on the split route.
mlir::Value mapRowOf(TileBuilder &b, const AttentionProblem &problem, bool split, const Rows &rows,
                     mlir::Value row, mlir::Value head);

/// The map of one route of `op`. It is built unless an earlier op has built an equal one.
mlir::Value buildBlockMap(Host &host, AttentionOp op, bool split,
                          const SequenceArguments &sequences, const CallSizes<mlir::Value> &sizes);

} // namespace raddle

// The two kernels of top_keys. The first scores the keys of some rows, and the second chooses.
#pragma once

#include "Conversion/RaddleToTile/Attention/Sequence.h"
#include "Conversion/RaddleToTile/Quantized/Stored.h"

namespace raddle {

/// The order of a key that the mask hides. NaN's is one more.
inline constexpr int32_t kHiddenOrder = INT32_MIN;

/// What both kernels are given.
struct RankingArguments : SequenceArguments {
  ArgumentList list();
  /// The query whose scores are row `row` of `orders`.
  Token tokenOf(TileBuilder &b, mlir::Value row) const {
    return findToken(b, qOffsets, queries, b.add(firstToken, row));
  }
  /// That query's batch and row in an array that is shaped like q.
  std::pair<mlir::Value, mlir::Value> placeOf(TileBuilder &b, const Token &token) const {
    return {qOffsets ? b.i32(0) : token.rows.batch, b.add(token.rows.first, token.query)};
  }

  mlir::Value qOffsets, queries;
  /// `[rows,capacity]`: the `orderOf` each key's score, by position, for the queries from
  /// `firstToken` on. Only the keys within a query's band are written.
  mlir::Value orders, firstToken;
};

struct ScoringArguments : RankingArguments {
  ArgumentList list();

  /// q is `[B,Lq,H,D]` here, so that a query's heads are a matrix.
  Stored q, k;
  mlir::Value weights, pageTable;
  /// The work items of each row.
  mlir::Value parts;
  Values maskTables;
};

void buildScoring(TileBuilder &b, TopKeysOp op, const ScoringArguments &arguments);

/// A work item is one row. `lists` has four axes.
void buildChoice(TileBuilder &b, TopKeysOp op, const RankingArguments &arguments,
                 mlir::Value lists);

} // namespace raddle

// Blocks: a first kernel cuts all queries, or all keys, into blocks, and finds which blocks of the
// other side each one meets under the mask's band.
//
// Queries are cut from their sequence's first on. So are ragged keys, and other keys from slot 0.
// Ragged sequences leave gaps in the numbers of blocks, and the rows outside every sequence have
// blocks too, since they get a gradient of 0.
#pragma once

#include "Conversion/RaddleToTile/Gradient/Call.h"

namespace raddle::gradient {

enum class Side : uint8_t { Queries, Keys };

/// Blocks of `own` rows of one side, which meet blocks of `met` rows of the other.
struct Cut {
  Cut(Side side, int64_t own, int64_t met) : side(side), own(own), met(met) {}
  Cut(Side side, SweepAttr sweep) : Cut(side, sweep.getOwn(), sweep.getMet()) {}

  bool byKeys() const { return side == Side::Keys; }
  int64_t queries() const { return byKeys() ? met : own; }
  int64_t keys() const { return byKeys() ? own : met; }

  Side side;
  int64_t own, met;
};

struct Block {
  static Block read(TileBuilder &b, mlir::Value list, mlir::Value number);

  /// The queries of its sequence.
  Rows rows;
  /// Its first query within the sequence, or its first slot; and where those of its sequence end.
  mlir::Value own, end;
  /// The run of blocks that it meets.
  mlir::Value firstMet, mets;
};

/// The number of the first block of `height` queries that a sequence has.
mlir::Value firstQueryBlockOf(TileBuilder &b, const Arguments &in, const Rows &rows,
                              int64_t height);
mlir::Value firstKeyBlockOf(TileBuilder &b, const Arguments &in, const Sequence &sequence,
                            int64_t height);
/// The slot from which a sequence's keys are cut.
mlir::Value firstCutOf(TileBuilder &b, const Arguments &in, const Sequence &sequence);
/// The first block of keys that the queries from `query` on meet, and how many they do.
std::pair<mlir::Value, mlir::Value> keysMetBy(TileBuilder &b, const Arguments &in,
                                              const Sequence &sequence, const Cut &cut,
                                              mlir::Value query);

struct BlockList {
  /// `[blocks,words]`.
  mlir::Value blocks;
  /// A queue in which all items exist. Any number of launches may use it, one after another.
  mlir::Value queue;
};

BlockList listBlocks(Call &call, const Cut &cut);

} // namespace raddle::gradient

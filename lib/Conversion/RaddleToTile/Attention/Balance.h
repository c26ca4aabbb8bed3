// Shares a batch's keys evenly among the multiprocessors, with as few cuts as can be.
//
// The sequences are laid end to end, and that line is cut into chunks of one length, one for each
// multiprocessor. Their pieces are then listed by how far into its chunk each one starts. A block
// that ends a piece and claims the next entry so gets one that was due at about that time:
//
//     sequences   aaaaaaaa bbb cccccccc ddddd
//     chunks      aaaaaa | aabbbc | cccccc | cddddd
//     list        a0 a1 c1 c2   d0 b0 c0
#pragma once

#include "Conversion/RaddleToTile/Attention/WorkList.h"

namespace raddle {

/// A sequence's blocks of rows on the split route, and its steps of keys.
struct SplitSize {
  mlir::Value blocks, steps;
};

/// A sequence's partitions.
struct Share {
  mlir::Value count;
  Cuts cuts;
  /// In a balanced batch, how far into its chunk the first one starts, as a number below `kBins`.
  mlir::Value bin;
};

class Balance {
public:
  using Value = mlir::Value;
  /// Scans the sequences, and returns what its body gives for the last.
  using Scan = llvm::function_ref<Value(llvm::function_ref<Value(SplitSize)>)>;
  static constexpr int64_t kBins = 128;

  /// Measures the batch, for `filling` entries that run at a time. `bins` is a local array. The
  /// `abreast` blocks of rows that most sequences have read the same keys, so they run side by
  /// side, and a chunk takes as many multiprocessors.
  Balance(TileBuilder &b, const AttentionProblem &problem, Value bins, Value filling, Value abreast,
          Value mostParts, Scan scan);

  /// These two are for the steps of one more scan. `place` gives the entry of the first block of
  /// the first partition, and that of the second partition, which the others follow.
  Share shareOf(SplitSize size) const;
  std::pair<Value, Value> place(Value blocks, const Share &share) const;

  Value entries() const { return allEntries; }

private:
  /// The sequence's length on the line.
  Value weightOf(SplitSize size) const;

  TileBuilder &b;
  /// Starting an item takes as long as this many steps.
  int64_t startSteps;
  Value bins, abreast, mostParts, chunkSteps, allEntries;
};

} // namespace raddle

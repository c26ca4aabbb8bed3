// Walks: which keys an item meets at each step.
#pragma once

#include "Conversion/RaddleToTile/Attention/Items.h"

namespace raddle {

/// The keys of one step.
struct KeyBlock {
  mlir::Value key;
  /// Its entry of the block map, whose low bits say which halves of a predicate may cut the block.
  mlir::Value entry;
};

/// A run of adjacent blocks of keys, or the blocks that a row of the block map or a sorted list
/// names. Where single keys are gathered, it is a run of the sorted list's own entries.
struct Walk {
  /// Reads the entry for a step. Without a map, every block may be cut.
  mlir::Value entryOf(const Kernel &kernel, mlir::Value step) const;
  KeyBlock blockOf(const Kernel &kernel, mlir::Value step, mlir::Value entry) const;

  mlir::Value steps;
  /// The first slot that any of the item's rows sees. Those before it may hold anything.
  mlir::Value firstSeen;
  /// The key of the run's first block, from which the map counts too.
  mlir::Value firstKey;
  /// With a block map or listed blocks: the item's row there, and the step there at which the item
  /// starts.
  mlir::Value mapRow, firstStep;
  /// The slot after the last that any of the item's rows sees. It is null for a list.
  mlir::Value end = nullptr;
};

/// Under `invariant(all)`, an item's walk is cut again, into `count` partitions from number `first`
/// on.
struct PartitionRun {
  mlir::Value first, count;
};
PartitionRun partitionsOf(const Kernel &kernel, const Item &item, const Sequence &sequence,
                          const Walk &walk);
/// The steps of a walk that lie in one invariant partition.
Walk cutByPosition(const Kernel &kernel, const Sequence &sequence, Walk walk,
                   mlir::Value partition);

Walk walkKeys(const Kernel &kernel, const Item &item, const Sequence &sequence);

} // namespace raddle

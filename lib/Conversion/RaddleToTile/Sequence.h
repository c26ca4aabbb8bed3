// One sequence of a call, as kernels read it from the device: its rows, its slots, and its mask.
#pragma once

#include "Conversion/RaddleToTile/Host.h"

namespace raddle {

struct SequenceArguments {
  ArgumentList list();

  mlir::Value start, lengths, starts, kvOffsets;
  /// The slots that a sequence can have.
  mlir::Value capacity;
};

/// The rows of a sequence. `batch` is negative for those outside every sequence.
struct Rows {
  mlir::Value batch, first, count;
};

/// For step `step` of a scan: the rows of sequence `step - 1` of `total` ragged ones. The first
/// step has those before the first sequence, and step `B + 1` those after the last. Each row is in
/// one step, whatever the offsets hold; a sequence with bad ones is a fault, and counts as outside.
Rows scanOffsets(TileBuilder &b, mlir::Value offsets, mlir::Value step, mlir::Value total);

struct Sequence {
  /// Reads the lengths, and reports bad ones.
  Sequence(TileBuilder &b, AttentionOp op, const SequenceArguments &arguments, Rows rows);

  /// The slots from the first that query `first` sees, up to the last that one before `end` sees.
  std::pair<mlir::Value, mlir::Value> keysOf(TileBuilder &b, mlir::Value first,
                                             mlir::Value end) const;

  Rows rows;
  /// The sequence has the slots from `firstSlot` up to `length`.
  mlir::Value firstSlot, length;
  /// Query `i` sees slot `j` when `lower <= j - i <= upper`. Null is no limit.
  mlir::Value lower, upper;

private:
  void findSlots(TileBuilder &b, const SequenceArguments &in);
  void findBand(TileBuilder &b, AttentionOp op, mlir::Value start);
};

} // namespace raddle

// The host's side of an op's sequences: their sizes, the checks of those, and the mask's tables.
#pragma once

#include "Conversion/RaddleToTile/Attention/Sequence.h"
#include "Conversion/RaddleToTile/Quantized/Stored.h"
#include "raddle/Routing/Scratch.h"

namespace raddle {

/// As `Host::rowsOf`, for q, k or v.
Stored headsOf(Host &host, mlir::Value original);

/// Refuses the call unless `scratch` is within its `max_scratch_bytes`.
void requireFit(Host &host, const Scratch<Emitter> &scratch, int64_t cap);

/// An op's scale, of type `real`, or the default for null. A call with a bad one is refused.
mlir::Value checkedScale(Host &host, mlir::Value original, mlir::Type real, int64_t headDim);
/// What `q.k` is multiplied by before a softcap, which may be null. A call with a bad one is
/// refused.
mlir::Value checkedFactor(Host &host, mlir::Value scale, mlir::Value softcap);

struct Batch {
  /// `q` and `k` are views of four axes. `extent` is empty, or the two sizes of a built mask. It
  /// launches the kernels that turn lists into tables.
  Batch(Host &host, const Sequences &op, mlir::Value q, mlir::Value k, const Values &extent = {});

  SequenceArguments arguments;
  mlir::Value qOffsets, pageTable;
  CallSizes<mlir::Value> sizes;
  /// The views of the tables of the mask's formula.
  Values maskTables;
  /// The scratch that those take.
  Scratch<Emitter> tableScratch;

private:
  void checkSizes(Host &host, const Sequences &op, mlir::Value k) const;
  void checkArrays(Host &host, const Sequences &op, const Values &extent);
  void makeTables(Host &host, const Sequences &op, mlir::Value q);
};

} // namespace raddle

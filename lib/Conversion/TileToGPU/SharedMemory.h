// Rings in shared memory: their layout, and the barriers that guard their stages.
//
// A tile is stored as panels of 64 columns. A panel's rows are 128 bytes, and the 16-byte pieces
// of row `r` are permuted by `r % 8`: the 128-byte swizzle that both TMA and wgmma know.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "raddle/Dialect/Tile/IR/Ops.h"
#include "llvm/ADT/MapVector.h"

namespace raddle::sm90 {

inline constexpr int64_t kPanelColumns = 64;
inline constexpr int64_t kPanelRowBytes = 128;
inline constexpr int64_t kSwizzleRows = 8;

/// Byte offsets of one ring. Each stage has a barrier for "full", then one for "free".
struct RingLayout {
  int64_t stages, stageBytes, data, barriers;
};

struct SharedLayout {
  explicit SharedLayout(tile::KernelOp kernel);

  /// The null value's ring carries claimed work items from the producer to the consumers.
  llvm::MapVector<mlir::Value, RingLayout> rings;
  int64_t bytes = 0;
};

/// One use of one stage.
struct Stage {
  mlir::Value data, full, free;
};

/// One role's position in each ring. Every copy of a role's code needs its own.
class RingCursors {
public:
  RingCursors(Emitter &b, const SharedLayout &layout, mlir::Value memory, bool trapOnStall);

  /// Sets up the barriers; for one thread to run before the block synchronises.
  static void initialize(Emitter &b, const SharedLayout &layout, mlir::Value memory,
                         int64_t consumers);

  Stage awaitFree(mlir::Value ring) { return advance(ring, /*filling=*/true); }
  Stage awaitFull(mlir::Value ring) { return advance(ring, /*filling=*/false); }
  /// Marks a stage as full; for one thread.
  void publish(const Stage &stage);
  /// For every consumer warp, whole.
  void release(const Stage &stage);

private:
  Stage advance(mlir::Value ring, bool filling);
  void await(mlir::Value barrier, mlir::Value parity);

  struct Cursor {
    mlir::Value stage, phase;
  };
  Emitter &b;
  const SharedLayout &layout;
  mlir::Value memory;
  bool trapOnStall;
  llvm::DenseMap<mlir::Value, Cursor> cursors;
};

} // namespace raddle::sm90

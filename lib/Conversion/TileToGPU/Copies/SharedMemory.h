// Rings in shared memory: their layout, and the barriers that guard their stages.
#pragma once

#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Fragment.h"
#include "Dialect/Tile/Transforms/Hardware.h"
#include "raddle/Routing/Target.h"

namespace raddle::nvidia {

/// A thread's own element of a tile in shared memory, and those at constant distances from it.
class SharedPlace {
public:
  SharedPlace(Emitter &b, tile::TileType type, mlir::Value data, mlir::Value row,
              mlir::Value column);

  /// `rows` is a multiple of 8. Within a panel, `columns` has no bit that the own column has.
  mlir::Value at(Emitter &b, int64_t rows, int64_t columns) const;

private:
  tile::TileType type;
  mlir::Value own;
};

/// Whether a relay takes the stages of `ring`.
bool isRelayed(mlir::Value ring);

/// The size of an order to the copiers.
inline constexpr int64_t kOrderBytes = 48;

/// One ring, with offsets in bytes. Each stage has a barrier for "full", then one for "free".
struct RingLayout {
  int64_t stages, stageBytes;
  /// The warps that release each stage.
  int64_t readers;
  int64_t data = 0, barriers = 0;
  /// From one stage to the next. The stages of twins take turns.
  int64_t stride = stageBytes;
  /// The threads that mark each stage as full.
  int64_t writers = 1;
};

/// What `-rtile-allocate` wrote on a kernel, and the places of its barriers and small rings.
struct SharedLayout {
  SharedLayout(tile::KernelOp kernel, Target target);

  FragmentShape shapeOf(mlir::Type tile) const;
  /// Whether the producer's warps have registers in which to keep entries of a page table.
  bool keepsEntries() const { return producerRegisters > 128; }

  /// The warps that do the relays into `ring`: the wideners if it is theirs, and else the copiers.
  Team teamOf(mlir::Value ring) const { return ring == widened ? kWideners : kCopiers; }

  /// Before the kernel's own rings come three from the producer: with its orders to the
  /// copiers, with the items that it claims for the consumers, and with what it sends them.
  static constexpr size_t kOrders = 0, kClaims = 1, kSends = 2;
  size_t numberOf(mlir::Value ring) const { return numbers.lookup(ring); }

  Target target;
  llvm::SmallVector<RingLayout> rings;
  llvm::DenseMap<mlir::Value, size_t> numbers;
  int64_t consumers;
  /// A kernel that loads its own tiles has no producer. Nor has one without rings, which may have a
  /// single warp.
  int64_t producerThreads, consumerThreads;
  /// Those of each thread of the producer and the copiers.
  int64_t producerRegisters;
  /// The ring that the wideners fill, or null if there are none.
  mlir::Value widened;
  /// If the copiers signal for the consumers, the ring that tells them when. It holds no data.
  std::optional<size_t> signals;
  /// Whether the producer hands the consumers their items.
  bool claims;
  /// Whether its two consumers are the halves of each item, and so both hold all rows.
  bool halves;
  /// Whether the kernel's rings go in step, and so share the first one's barriers. The consumers
  /// then wait only at a step's first acquire, and arrive only at its last release.
  bool inStep;
  /// Where each `rtile.local` lies.
  llvm::DenseMap<mlir::Value, int64_t> locals;
  /// Where consumers pass values to each other: the results of a lead, or each warp's part of a
  /// scan.
  int64_t exchange = 0;
  int64_t bytes = 0;
};

/// One use of one stage.
struct Stage {
  mlir::Value data, full, free;
  /// Its number in the ring.
  mlir::Value index = nullptr;
};

/// One role's position in each ring. Every copy of a role's code needs its own.
class RingCursors {
public:
  RingCursors(Emitter &b, const SharedLayout &layout, mlir::Value memory, bool trapOnStall);

  /// Sets up the barriers; for one thread to run before the block synchronises.
  static void initialize(Emitter &b, const SharedLayout &layout, mlir::Value memory);

  Stage awaitFree(size_t ring) { return advance(ring, /*filling=*/true); }
  Stage awaitFull(size_t ring) { return advance(ring, /*filling=*/false); }
  /// For a reader that passes every other stage to a second one. A barrier tells only two phases
  /// apart, so it first waits until the stage's last use is over.
  Stage awaitRefilled(size_t ring);
  /// Moves on to the next stage, for which another role will wait.
  Stage pass(size_t ring) { return advance(ring, /*filling=*/true, /*waits=*/false); }
  Stage stageAt(size_t ring, mlir::Value index);
  /// 0 or 1, by turns, for the stages that this role takes from a ring.
  mlir::Value parityOf(size_t ring);
  /// Marks a stage as full; for one thread.
  void publish(const Stage &stage);
  /// For every warp that reads the ring, whole.
  void release(const Stage &stage);

private:
  Stage advance(size_t ring, bool filling, bool waits = true);
  void await(mlir::Value barrier, mlir::Value parity);

  Emitter &b;
  const SharedLayout &layout;
  mlir::Value memory;
  bool trapOnStall;
  /// Stack slots, each with the cursors of several rings, since the producer has few registers.
  Values words;
};

} // namespace raddle::nvidia

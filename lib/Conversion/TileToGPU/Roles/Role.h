// The code of one role: its loop over work items, and control flow over values in registers.
#pragma once

#include "Conversion/Support/KernelLowering.h"
#include "Conversion/TileToGPU/Copies/SharedMemory.h"
#include "llvm/ADT/MapVector.h"

namespace raddle::nvidia {

/// A kernel's argument, and the rows that one TMA copy takes from it.
using Box = std::pair<mlir::Value, int64_t>;

Box boxOf(tile::PushOp push);
/// Whether TMA never does this push.
inline bool isGathered(tile::PushOp push) { return push.getBy() == tile::Copier::Copiers; }
/// Whether the copiers do not wait for their copies of this push, and so cannot fence them. The
/// consumers then must.
bool isFencedLate(tile::PushOp push);
/// Whether it is left to a stage's reader to fence a stash. The writer's fence would wait for its
/// stores, which have long ended when a deferred dot or the copiers come to them. The copiers of an
/// ordered sum are not asked, since other blocks wait for them.
bool isFencedLate(tile::StashOp stash);
/// The L2's policy for a kernel's pushes, or null.
mlir::Value cacheHint(Emitter &b, tile::KernelOp kernel);

/// Whether a kernel without a producer leaves it to the GPU to deal out its items.
bool hasBlockForEachItem(tile::KernelOp kernel);

/// Whether the special function unit's tanh is exact enough: it is if the dots are of 16-bit
/// floats, or of FP8.
bool takesCoarseTanh(tile::KernelOp kernel);

struct TensorMap {
  mlir::Value address, usable;
};

/// What every role of a kernel is given.
struct KernelFrame {
  tile::KernelOp kernel;
  const SharedLayout &layout;
  bool trapOnStall;

  mlir::Value memory;
  /// The values of `flatTypes(kernel)`.
  mlir::ValueRange arguments;
  mlir::Value items;
  /// The address of the counter from which items are claimed without a queue, or null.
  mlir::Value counter = nullptr;
  /// One for each box that is pushed.
  llvm::MapVector<Box, TensorMap> tensorMaps = {};
};

class Role : public KernelLowering {
public:
  void lower(mlir::Block &body);

protected:
  Role(Emitter &builder, const KernelFrame &frame);

  void lowerTileOp(mlir::Operation *op) override;
  /// Lowers an op that is neither a scalar nor control flow.
  virtual void lowerLeaf(mlir::Operation *op) = 0;
  /// The work item after `item`, where items are claimed.
  virtual Value claimNext(Value item) = 0;
  /// How many items exist, and the address of their counter.
  std::pair<Value, Value> work();
  /// How many blocks do the work.
  Value workingBlocks();
  /// Whether a block claims its first item too. The blocks of a launch that follows another start
  /// at different times, and the first items are the heaviest. And an item must not wait for its
  /// turn behind one whose block has yet to start.
  bool claimsFirst() const;
  /// The address of an element of a view of counts, and whether the view has it.
  std::pair<Value, Value> countAt(Value view, Value index);
  void lower(tile::AwaitOp op);
  /// `item` if it exists, else the number of the launch's items.
  Value unlessPast(Value item);
  /// Scalars and tiles as a list of registers, and back.
  Values flatten(mlir::ValueRange originals) override;
  void bind(mlir::ValueRange originals, mlir::ValueRange flat);

  const KernelFrame &frame;
  RingCursors rings;
  /// This thread's registers of each tile.
  llvm::DenseMap<Value, Values> registers;

private:
  void lower(tile::ScanOp op);
};

/// Emits the producer, for its whole warp.
void emitProducer(Emitter &b, const KernelFrame &frame, tile::ProducerOp role);
/// Emits the consumers; `index` says which of them this warpgroup is.
void emitConsumer(Emitter &b, const KernelFrame &frame, tile::ConsumersOp role, mlir::Value index);

} // namespace raddle::nvidia

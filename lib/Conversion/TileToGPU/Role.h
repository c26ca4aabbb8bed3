// The code of one role: its loop over work items, and control flow over values in registers.
#pragma once

#include "Conversion/Support/KernelLowering.h"
#include "Conversion/TileToGPU/SharedMemory.h"

namespace raddle::sm90 {

/// What every role of a kernel is given.
struct KernelFrame {
  tile::KernelOp kernel;
  const SharedLayout &layout;
  bool trapOnStall;
  int64_t consumers;
  mlir::Value memory;
  /// The values of `flatTypes(kernel)`.
  mlir::ValueRange arguments;
  mlir::Value items;
  /// The address of the counter from which items are claimed, or null.
  mlir::Value counter = nullptr;
  /// For each view and number of rows that is pushed, the address of its tensor map.
  llvm::MapVector<std::pair<mlir::Value, int64_t>, mlir::Value> tensorMaps = {};
};

class Role : public KernelLowering {
public:
  void lower(mlir::Block &body);

protected:
  Role(Emitter &builder, const KernelFrame &frame);

  /// Lowers an op that is neither a scalar nor control flow.
  virtual void lowerLeaf(mlir::Operation *op) = 0;
  /// The next work item, where items are claimed.
  virtual Value claimNext() = 0;

  const KernelFrame &frame;
  RingCursors rings;
  /// This thread's registers of each tile.
  llvm::DenseMap<Value, Values> registers;

private:
  void lowerTileOp(mlir::Operation *op) final;
  Values flatten(mlir::ValueRange originals);
  void bind(mlir::ValueRange originals, mlir::ValueRange flat);
};

/// Emits a producer for one thread, which starts TMA copies.
void emitCopyEngineProducer(Emitter &b, const KernelFrame &frame, tile::ProducerOp role);
/// Emits a producer for a warpgroup, which copies with predicated loads.
void emitPredicatedProducer(Emitter &b, const KernelFrame &frame, tile::ProducerOp role);
/// Emits the consumers; `index` says which of them this warpgroup is.
void emitConsumer(Emitter &b, const KernelFrame &frame, tile::ConsumersOp role, mlir::Value index);

} // namespace raddle::sm90

// Gives each tile a buffer in its thread's memory, and each op a loop nest over vectors.
#pragma once

#include "Conversion/Support/KernelLowering.h"
#include "Conversion/TileToCPU/Algebra.h"
#include "Conversion/TileToCPU/Codes.h"
#include "Conversion/TileToCPU/Ring.h"
#include "Conversion/TileToCPU/Sums.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "llvm/ADT/MapVector.h"

namespace raddle::cpu {

using mlir::Value;

/// Lowers a kernel into the body of a RaddleWorkItem. A tile or a stage maps to its buffer's
/// address.
class WorkItem final : KernelLowering {
public:
  WorkItem(Emitter &builder, mlir::ValueRange parameters, int64_t accumulators);

  /// Returns the bytes of its buffers.
  int64_t lower(tile::KernelOp kernel);

private:
  void lowerTileOp(mlir::Operation *op) override;

  Value reserve(int64_t size);
  Buffer allocate(tile::TileType type);
  Buffer allocateTransposed(tile::TileType type);
  Buffer transposed(const Buffer &buffer, bool wanted);
  Buffer define(Value tile);
  Buffer bufferOf(Value tile) {
    return {tile::heldTile(tile.getType()), scalar(tile), strides.lookup(tile)};
  }
  std::optional<Buffer> optionalBuffer(Value tile);

  void lower(tile::ForWorkOp op);
  void lower(mlir::scf::IfOp op) { scalars.map(op.getResults(), lowerBranches(op)); }
  void lower(tile::StreamOp op);
  void lower(tile::ScanOp op);
  void lower(tile::LocalOp op) {
    scalars.map(op.getView(), reserve(4 * op.getType().getShape()[0]));
  }
  void lower(tile::HalfOp op) { scalars.map(op.getHalf(), half); }
  void lower(tile::LeadOp op);
  void lower(tile::ColumnsOp op);
  void lower(tile::RowOp op);
  void lower(tile::LoadOp op);
  void lower(tile::StoreOp op);
  void lower(tile::SplatOp op);
  void lower(tile::IotaOp op);
  Value readLanes(tile::ReadOp op, const Values &indices, int64_t lanes);
  void writeLanes(tile::WriteOp op, const Values &operands, int64_t lanes);
  void lower(tile::MapOp op);
  void lower(tile::ConvertOp op);
  void lower(tile::UnzipOp op);
  void lower(tile::StackOp op);
  void lower(tile::UnstackOp op);
  void lower(tile::UnpackOp op);
  void lower(tile::PackOp op) { pack(b, op.getFormat(), bufferOf(op.getInput()), define(op)); }
  /// A dot's factor, widened if it holds codes.
  Buffer factorOf(Value tile);
  void lower(tile::ReduceOp op);
  void lower(tile::ReviseOp op);
  template <typename Dot> void lowerDot(Dot op);
  void lower(tile::DotOp op);
  void finish(tile::StartDotOp op);

  void lowerItem(mlir::Block &body);
  const Ring &ringOf(Value ring) const { return rings.find(ring)->second; }
  void lower(tile::ConsumersOp op) { lowerBlock(*op.getBody()); }
  void lower(tile::RingOp op);
  void lower(tile::PushOp op);
  void lower(tile::StashOp op);
  void lower(tile::RelayOp op);
  void lower(tile::AcquireOp op);
  void lower(tile::FetchOp op) { copy(b, bufferOf(op.getStage()), define(op)); }
  void lower(tile::ReleaseOp op);
  void lower(tile::StartDotOp op) { inFlight[op->getBlock()].push_back(op); }
  void lower(tile::WaitOp op);
  void lower(tile::SignalOp op);
  void lower(tile::AwaitOp op);
  Line sumAt(Value sums, Value index) {
    return windowAt(sums, {scalar(index), b.i32(0)}).line(b, 0, 0);
  }
  void lower(tile::AccumulateOp op);
  void lower(tile::CollectOp op) { collect(b, sumAt(op.getSums(), op.getIndex()), define(op)); }

  Value words, item, memory;
  /// Which half of the item is running, if it has halves.
  Value half;
  /// Of the tiles that may be read in place, or that are some columns of another.
  llvm::DenseMap<Value, Value> strides;
  llvm::DenseMap<Value, Upcoming> upcoming;
  /// The buffers of the tiles that take a carried tile's place.
  llvm::DenseMap<Value, Value> inherited;
  llvm::MapVector<Value, Ring> rings;
  /// Each stage's number in its ring.
  llvm::DenseMap<Value, Value> stageNumbers;
  /// The dots of each block that have started and not yet run, oldest first.
  llvm::DenseMap<mlir::Block *, llvm::SmallVector<tile::StartDotOp>> inFlight;
  /// Whether the item is running again because it misused a ring.
  Value spoiled;
  int64_t accumulators;
  int64_t bytes = 0;
};

} // namespace raddle::cpu

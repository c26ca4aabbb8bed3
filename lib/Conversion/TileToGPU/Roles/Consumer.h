// The consumers' lowering. Its parts are in the files Consumer*.cpp.
#pragma once

#include "Conversion/TileToGPU/Registers/Fragment.h"
#include "Conversion/TileToGPU/Roles/Role.h"

namespace raddle::nvidia {

class Consumer final : public Role {
public:
  Consumer(Emitter &builder, const KernelFrame &frame, Value index);

private:
  Value claimNext(Value) override;
  void lowerTileOp(mlir::Operation *op) override;
  void lowerLeaf(mlir::Operation *op) override;

  FragmentShape shapeOf(mlir::Type tile) const { return frame.layout.shapeOf(tile); }
  Fragment fragmentOf(Value tile);
  void define(Value tile, Fragment::Generator generator);
  /// Where in a tile this thread's first row and first column lie.
  Value firstRow(tile::TileType type);
  Value firstColumn(tile::TileType type);

  void lower(tile::MapOp op);
  void lowerEveryElement(tile::MapOp op);
  /// Lowers a map whose `columnOps` the lanes of a warp compute together. `shared` are the results
  /// of those that the rest needs.
  void lowerSharingColumns(tile::MapOp op, const llvm::DenseSet<mlir::Operation *> &columnOps,
                           mlir::ValueRange shared);
  void lower(tile::ConvertOp op);
  void lower(tile::SplatOp op);
  void lower(tile::IotaOp op);
  void lower(tile::UnzipOp op);
  void lower(tile::StackOp op);
  void lower(tile::UnstackOp op);
  void lower(tile::ReduceOp op);
  void lower(tile::ReviseOp op);

  llvm::SmallVector<Values> readDealtCodes(tile::UnpackOp op);
  llvm::SmallVector<Values> readCodes(tile::UnpackOp op);
  Values widenScaledE2M1(tile::UnpackOp op);
  void lower(tile::UnpackOp op);
  void lower(tile::PackOp op);
  /// Whether the two halves each widen part of the tile, straight into the stage that it is stashed
  /// to.
  bool isWidenedTogether(tile::UnpackOp op) const;
  /// Does so, and returns that stage.
  Stage widenTogether(tile::UnpackOp op, llvm::function_ref<Stage()> awaitFree);

  void lower(tile::HalfOp op) { scalars.map(op.getHalf(), index); }
  void lower(tile::LeadOp op);
  void lower(tile::ColumnsOp op);

  void lower(tile::ReceiveOp op);
  void lower(tile::SignalOp op);
  /// Does the acquires of EarlyAcquires.h for `step`, if the stream has that step.
  void acquireEarly(tile::StreamOp stream, Value step);
  void lower(tile::AcquireOp op);
  void lower(tile::FetchOp op);
  void lower(tile::RowOp op);
  void awaitReads(const Stage &stage, mlir::ValueRange witnesses);
  void lower(tile::ReleaseOp op);
  void awaitFirstReads(tile::StreamOp stream);
  /// An i32 of 0 that ptxas cannot drop, and one that it cannot hoist either.
  Value opaqueZero();
  Value freshZeroFor(tile::StartDotOp op);
  Values firstOperandOf(tile::StartDotOp op);
  Values startOf(tile::StartDotOp op);
  void lower(tile::StartDotOp op);
  void lower(tile::WaitOp op);
  void lower(tile::TakeTurnOp op);
  void lower(tile::PassTurnOp op);
  void passTurn();

  void lower(tile::DotOp op);
  Values multiplyHalves(tile::DotOp op, Values sums);
  Values multiplySingles(tile::DotOp op, Values sums);
  Values multiplyDoubles(tile::DotOp op, Values sums);

  void lower(tile::PushOp op);
  void lower(tile::StashOp op);
  void storeToStage(Value tile, const Stage &stage);

  /// The element of a sum at which this thread's first piece lies; see Sums.h.
  Value firstPieceOfSum(tile::TileType type);
  void storeAsSum(Value tile, const Stage &stage);
  void lower(tile::CollectOp op);

  void prefetch(tile::PrefetchOp op) override;
  void lower(tile::LoadOp op);
  void lower(tile::StoreOp op);
  /// The line of `window` at each of this thread's rows of a tile, from `column` on.
  llvm::SmallVector<Line> linesOf(const Window &window, tile::TileType type, Value column);
  /// The line at each of this thread's columns, for a tile that is transposed in memory.
  llvm::SmallVector<Line> linesAcross(const Window &window, tile::TileType type);
  Values loadElements(tile::TileType type, const Window &from);
  Values loadPieces(tile::TileType type, const Window &from);
  /// Stores the tile's columns from `from` on, `together` at a time.
  void storeElements(Value tile, const Window &to, int64_t together, int64_t from = 0);
  void storeTransposed(Value tile, const Window &to);
  void storeTransposedPieces(Value tile, const Window &to);
  void storePieces(Value tile, const Window &to);
  void storeBytePieces(Value tile, const Window &to);

  /// Which consumer this is.
  Value index;
  llvm::DenseMap<Value, Stage> stages;
  /// For each early acquire, the stack slot with the number of its stage.
  llvm::DenseMap<Value, Value> nextStages;
  /// The position of its own pushes and stashes in each ring.
  std::optional<RingCursors> fills;
};

} // namespace raddle::nvidia

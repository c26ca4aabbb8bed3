// What the targets' lowerings share: how arguments reach a kernel, and its scalars and addresses.
#pragma once

#include "Conversion/Support/ScalarCosts.h"
#include "Conversion/Support/Subroutines.h"
#include "Conversion/Support/Window.h"
#include "mlir/Dialect/SCF/IR/SCF.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle {

/// The scalars that stand for a kernel's arguments. A view is its address, its dynamic sizes, and
/// its dynamic strides. A kernel that can fault ends with the status word's
/// address.
llvm::SmallVector<mlir::Type> flatTypes(tile::KernelOp kernel);

/// Emits those scalars for `launch`, and the check of its item count.
Values flattenLaunch(tile::LaunchOp launch, tile::KernelOp kernel, Emitter &host);

/// Reads the value that another lane has.
using LaneRead = llvm::function_ref<mlir::Value(Emitter &b, mlir::Value value, mlir::Value lane)>;

mlir::Value join(Emitter &b, tile::Combiner combiner, mlir::Value x, mlir::Value y);
/// The value of the lane that is `distance` before `lane`, or 0 if there is none.
mlir::Value fromEarlierLane(Emitter &b, LaneRead read, mlir::Value lane, mlir::Value value,
                            int64_t distance);
/// Joins the values of the lanes up to `lane`, which is one of `count`.
mlir::Value joinLanes(Emitter &b, LaneRead read, mlir::Value lane, int64_t count,
                      tile::Combiner combiner, mlir::Value value);

/// Walks a kernel and emits its scalar ops. A target supplies the rest.
class KernelLowering {
public:
  KernelLowering(const KernelLowering &) = delete;
  KernelLowering &operator=(const KernelLowering &) = delete;
  virtual ~KernelLowering() = default;

protected:
  using Value = mlir::Value;

  KernelLowering(Emitter &builder, const Predication &target, ScalarCosts costs = {})
      : b(builder), target(target), costs(costs) {}

  /// Takes the values of `flatTypes(kernel)`.
  void bindArguments(tile::KernelOp kernel, mlir::ValueRange flat, unsigned addressSpace);
  /// Lowers every op of `block` but its terminator.
  void lowerBlock(mlir::Block &block);
  void lowerOp(mlir::Operation &op);
  /// Lowers a block, which may be null, and gives what it yields.
  Values lowerBranch(mlir::Block *block);
  Values lowerBranches(mlir::scf::IfOp op);
  /// The values that a branch yields for `originals`.
  virtual Values flatten(mlir::ValueRange originals) { return loweredValuesOf(originals); }
  virtual void lowerTileOp(mlir::Operation *op) = 0;
  virtual void prefetch(tile::PrefetchOp) {}
  /// Gives what `emit` makes of `op`: in place, or by a call if `op` is costly and its block long.
  Value inlineOrCall(mlir::Operation &op, llvm::function_ref<Value()> emit);

  /// The threads that run a scan's steps side by side, and which of them this one is.
  struct Lanes {
    int64_t count;
    Value index;
    LaneRead read;
    /// The greatest of an integer that each lane has. May be null.
    Value (*greatest)(Emitter &b, Value value) = nullptr;
    /// If given, it joins the values of the lanes before this one, and those of all. Lanes without
    /// a step then change no memory, and give it 0.
    llvm::function_ref<std::pair<Value, Value>(tile::Combiner, Value)> joinAll = nullptr;
  };
  void lowerScan(tile::ScanOp op, const Lanes &lanes);
  /// Whether this launch has a queue. One that has none is given an empty view.
  Value isGiven(Value queue) { return windowAt(queue, {b.i32(1)}).line(b, 0, 0).has(b, 0); }
  /// How many of the launch's `items` exist, and the address of the queue's counter or null.
  std::pair<Value, Value> readQueue(Value queue, Value items);

  Value scalar(Value original) const { return scalars.lookup(original); }
  Values loweredValuesOf(mlir::ValueRange originals) const;

  Window windowOf(Value view, mlir::ValueRange indices, bool column = false);
  /// Like `windowOf`, for indices that are lowered already.
  Window windowAt(Value view, Values at, bool column = false);
  Value readAt(tile::ReadOp op, const Values &at);
  void writeAt(tile::WriteOp op, Value value, const Values &at);

  Emitter &b;
  const Predication &target;
  ScalarCosts costs;
  /// An `rtile.local` maps to its address.
  mlir::IRMapping scalars;

private:
  struct View {
    Value base;
    Values sizes, strides;
  };
  View viewOf(Value original);
  Window matrixOf(const View &view, mlir::Type element, mlir::ValueRange outer);
  Window matrixOf(tile::RowsOp op);
  Value sizeOf(Value view, uint64_t axis);

  /// Runs `access` on the address of a local array's element, or gives 0 if it has no such element.
  Value changeLocal(Value local, Value index, llvm::function_ref<Value(Value address)> access);
  Value readLocal(Value local, Value index);
  Value update(tile::UpdateOp op);
  Value ifStepping(Value condition) { return hasStep ? b.bitAnd(condition, hasStep) : condition; }

  llvm::DenseMap<Value, View> views;
  /// Within a scan whose lanes have a `joinAll`: whether this lane has a step. Otherwise null.
  Value hasStep;
  Value status;
  llvm::DenseMap<mlir::Block *, bool> isLong;
  Subroutines subroutines;
};

} // namespace raddle

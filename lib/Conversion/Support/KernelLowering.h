// What the targets' lowerings share: how arguments reach a kernel, and its scalars and addresses.
#pragma once

#include "Conversion/Support/ScalarCosts.h"
#include "Conversion/Support/Subroutines.h"
#include "Conversion/Support/Window.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle {

/// The scalars that stand for a kernel's arguments. A view is its address, its dynamic sizes, and
/// its dynamic strides. A kernel that can fault ends with the status word's
/// address.
llvm::SmallVector<mlir::Type> flatTypes(tile::KernelOp kernel);

/// Emits those scalars for `launch`, and the check of its item count.
Values flattenLaunch(tile::LaunchOp launch, tile::KernelOp kernel, Emitter &host);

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
  virtual void lowerTileOp(mlir::Operation *op) = 0;
  /// Gives what `emit` makes of `op`: in place, or by a call if `op` is costly and its block long.
  Value inlineOrCall(mlir::Operation &op, llvm::function_ref<Value()> emit);

  /// The threads that run a scan's steps side by side, and which of them this one is.
  struct Lanes {
    int64_t count;
    Value index;
    /// The value that another lane has.
    Value (*read)(Emitter &b, Value value, Value lane);
    /// The greatest of an integer that each lane has. May be null.
    Value (*greatest)(Emitter &b, Value value) = nullptr;
  };
  void lowerScan(tile::ScanOp op, const Lanes &lanes);
  /// How many of the launch's `items` exist, and the address of the queue's counter or null.
  std::pair<Value, Value> readQueue(Value queue, Value items);

  Value scalar(Value original) const { return scalars.lookup(original); }

  Window windowOf(Value view, mlir::ValueRange indices, bool column = false);
  /// Like `windowOf`, for indices that are lowered already.
  Window windowAt(Value view, Values at, bool column = false);
  Value readAt(tile::ReadOp op, const Values &at);
  void writeAt(tile::WriteOp op, Value value, const Values &at);

  Emitter &b;
  const Predication &target;
  ScalarCosts costs;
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

  llvm::DenseMap<Value, View> views;
  Value status;
  llvm::DenseMap<mlir::Block *, bool> isLong;
  Subroutines subroutines;
};

} // namespace raddle

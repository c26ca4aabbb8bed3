// What the targets' lowerings share: how arguments reach a kernel, and its scalars and addresses.
#pragma once

#include "Conversion/Support/Emitter.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Tile/IR/Ops.h"

namespace raddle {

/// The scalars that stand for a kernel's arguments. A view is its address, its dynamic sizes, and
/// the strides of all axes but the last.
llvm::SmallVector<mlir::Type> flatTypes(tile::KernelOp kernel);

/// Emits those scalars for `launch`, and the check of its item count.
Values flattenLaunch(tile::LaunchOp launch, Emitter &host);

/// One row in memory, from some column on.
struct Line {
  mlir::Value has(Emitter &b, Term i) const { return b.within(b.add(column, i), columns); }
  mlir::Value address(Emitter &b, Term i) const { return b.offset(start, element, i); }

  mlir::Type element;
  mlir::Value start;
  /// `columns` is 0 where the row is out of range.
  mlir::Value column, columns;
};

/// The matrix in memory that an access touches, and where in it the tile starts.
struct Window {
  /// The line that starts at the tile's element `(r, c)`.
  Line line(Emitter &b, Term r, Term c) const;

  mlir::Type element;
  mlir::Value base, rowStride;
  /// `rows` is 0 where an index of an outer axis is out of range.
  mlir::Value rows, columns;
  mlir::Value row, column;
};

/// Walks a kernel and emits its scalar ops. A target supplies the rest.
class KernelLowering {
public:
  KernelLowering(const KernelLowering &) = delete;
  KernelLowering &operator=(const KernelLowering &) = delete;
  virtual ~KernelLowering() = default;

protected:
  using Value = mlir::Value;

  explicit KernelLowering(Emitter &builder) : b(builder) {}

  /// Takes the values of `flatTypes(kernel)`.
  void bindArguments(tile::KernelOp kernel, mlir::ValueRange flat, unsigned addressSpace);
  /// Lowers every op of `block` but its terminator.
  void lowerBlock(mlir::Block &block);
  virtual void lowerTileOp(mlir::Operation *op) = 0;

  Value scalar(Value original) const { return scalars.lookup(original); }
  Window windowOf(Value view, mlir::ValueRange indices, bool column = false);
  /// Reads the element at `address` where `condition` holds, and is 0 elsewhere.
  virtual Value loadIf(Value condition, mlir::Type element, Value address) = 0;

  Emitter &b;
  mlir::IRMapping scalars;

private:
  struct View {
    Value base;
    Values sizes, strides;
  };
  llvm::DenseMap<Value, View> views;
};

} // namespace raddle

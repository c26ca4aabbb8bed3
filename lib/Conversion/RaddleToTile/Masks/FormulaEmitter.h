// Emits a formula: its value for one query and key, or bounds on it over a block of them.
#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

namespace raddle {

/// The variables, as `i32` and floats. Those that a formula does not use may be null.
using Variables = std::array<mlir::Value, Formula::kVariables>;

/// For a boolean, `low` says that it must hold and `high` that it may. Null for an unknown float.
struct Bounds {
  mlir::Value low, high;
};

/// An element that has been read already for one of a formula's lookups.
struct ReadElement {
  mlir::Operation *lookup = nullptr;
  mlir::Value element;
};

class FormulaEmitter {
public:
  /// Without `tables`, which are views, only bounds can be emitted.
  FormulaEmitter(TileBuilder &builder, const Formula &formula, mlir::ValueRange tables)
      : b(builder), formula(formula), tables(tables) {}

  /// Integers are computed in 32 bits wherever their ranges allow.
  mlir::Value at(mlir::Value target, const Variables &variables, ReadElement known = {}) const;
  /// The view that `op` reads, and the indices in it, wrapped and clamped.
  mlir::Value tableOf(LookupOp op) const;
  Values placeOf(LookupOp op, const Variables &variables) const;
  /// Variables that do not vary within a block must be the same in `first` and `last`.
  /// `measure` is asked for the bounds of each value that has no rule, and may give null ones. If
  /// such a value is part of an integer that follows only the query or only the key, it is asked
  /// for that whole integer instead.
  Bounds over(mlir::Value target, const Variables &first, const Variables &last,
              llvm::function_ref<Bounds(mlir::Value)> measure = nullptr);

private:
  bool fitsNarrow(mlir::Value original) const;
  mlir::Value apply(mlir::Operation *op, Values operands) const;
  Values clampIndices(LookupOp op, mlir::ValueRange indices) const;
  /// Turns a table's element into the result of `op`.
  mlir::Value asResult(LookupOp op, mlir::Value element) const;
  mlir::Value lookUp(LookupOp op, mlir::ValueRange indices) const;
  mlir::Value floorMod(mlir::Value a, mlir::Value divisor) const;
  /// A quotient or a remainder by a positive constant, in fewer instructions. Null for other ops.
  mlir::Value divideByConstant(mlir::Operation *op, mlir::Value dividend) const;
  /// The ops whose bounds those of `target` need, each with whether its operands' bounds give them.
  llvm::SmallVector<std::pair<mlir::Operation *, bool>> opsToBound(mlir::Value target,
                                                                   bool measures) const;
  /// The least and the greatest element between the bounds of the indices.
  Bounds boundLookup(LookupOp op, llvm::ArrayRef<Bounds> indices);
  Bounds unknown(mlir::Value original);
  Bounds boundBoolean(mlir::Operation *op, llvm::ArrayRef<Bounds> in);
  Bounds boundInteger(mlir::Operation *op, llvm::ArrayRef<Bounds> in);

  TileBuilder &b;
  const Formula &formula;
  Values tables;
};

} // namespace raddle

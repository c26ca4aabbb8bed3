// What the ops that meet queries with a cache's keys have in common.
#pragma once

#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

/// The operands that say which rows and slots each sequence has, and which keys its rows see. Those
/// that an op lacks are null.
struct Sequences {
  Sequences(AttentionOp op);
  Sequences(AttentionGradOp op);
  Sequences(TopKeysOp op);

  /// Such as "(C15) ": what this op calls the constraint of `raddle.attention` with that number.
  std::string constraint(int number) const;
  /// An error about that constraint.
  mlir::InFlightDiagnostic error(int number) const { return op->emitOpError(constraint(number)); }
  /// The bias and the mask's arrays, each with its name.
  llvm::SmallVector<std::pair<llvm::StringRef, mlir::Value>> broadcastArrays() const;
  /// All `raddle.mask.select` of the mask.
  llvm::SmallVector<SelectMaskOp> selects() const;
  /// Checks all these operands but q and k, whose ranks must be right.
  mlir::LogicalResult verify() const;

  mlir::Operation *op;
  mlir::Value q, k, mask, start, lengths, starts, pageTable, qOffsets, kvOffsets, bias;
  /// The select whose keys alone are read, so that the rest of the mask can take it as true.
  SelectMaskOp walked;
  mlir::Value score;
};

} // namespace raddle

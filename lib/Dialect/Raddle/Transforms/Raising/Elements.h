// Follows one element of a tensor back through the upstream ops that compute it.
#pragma once

#include "mlir/Dialect/Linalg/IR/Linalg.h"

namespace raddle {

/// The element of a tensor at some indices, or a scalar in a `linalg` op's body at some loops.
struct Element {
  bool operator==(const Element &) const = default;
  /// Of the op that defines it.
  Element operand(unsigned number) const { return {value.getDefiningOp()->getOperand(number), at}; }

  mlir::Value value;
  llvm::SmallVector<mlir::AffineExpr> at;
};

/// An element whose index along each axis is the dimension of that number.
Element elementOf(mlir::Value tensor);

/// `element`, then each that it is a copy of: through reshapes, broadcasts and transposes, into
/// and out of bodies, and with `casts` through changes of a float's width.
llvm::SmallVector<Element> trailOf(const Element &element, bool casts);

/// The last of those, with casts.
inline Element sourceOf(const Element &element) { return trailOf(element, /*casts=*/true).back(); }

/// The float that an element is everywhere.
std::optional<double> constantOf(const Element &element);

/// The element of a tensor that a scalar is, but for casts.
std::optional<Element> tensorOf(const Element &element);

/// Whether a front end has no array for a value. It says so with an empty name as the location.
bool isInner(mlir::Value value);

/// The tensors in an element's trail that attention may read, the earliest first.
llvm::SmallVector<Element> arraysOf(const Element &element);

struct Reduction {
  mlir::Operation *combiner;
  Element term, start;
};

/// If the element is the result of an op with one reduction, whose loop is to be `index`.
std::optional<Reduction> reductionOf(const Element &element, mlir::AffineExpr index);

/// Erases the ops of other dialects whose tensors nothing uses.
void eraseDeadTensors(mlir::ModuleOp module);

} // namespace raddle

// Finds attention that is spelled in upstream ops: a product, arithmetic, a softmax and a product.
#pragma once

#include "Dialect/Raddle/Transforms/Raising/Terms.h"
#include "mlir/Dialect/Func/IR/FuncOps.h"

namespace raddle::raising {

/// Each array is an element, at the places.
struct AttentionMatch {
  AttentionMatch(mlir::linalg::LinalgOp root, const Element &v)
      : root(root), terms(v.value), v(v) {}

  /// The second product, and its result's axes in the order of heads, queries and channels.
  mlir::linalg::LinalgOp root;
  llvm::SmallVector<int64_t> order;
  mlir::Operation *softmax = nullptr;
  /// Whether a row whose scores are all -inf gives 0, and not NaN.
  bool isSafe = false;
  Terms terms;
  Term *scores = nullptr;
  Element v;
  /// The tensors between the two products.
  llvm::SmallVector<mlir::Value> between;
};

/// If `op` multiplies the result of a softmax with values.
std::unique_ptr<AttentionMatch> matchAttention(mlir::linalg::LinalgOp op);

/// Why that is no attention that one kernel could compute, or nothing.
std::string obstacleTo(const AttentionMatch &match);

/// The last op of each softmax.
llvm::SmallVector<mlir::Operation *> softmaxesIn(mlir::func::FuncOp graph);

} // namespace raddle::raising

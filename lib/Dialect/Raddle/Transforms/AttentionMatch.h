// Finds attention that is spelled in upstream ops.
#pragma once

#include "Dialect/Raddle/Transforms/Elements.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

namespace raddle {

/// The dimensions in which a match gives indices. The first counts the heads of all sequences.
enum Place : uint8_t { kFlatHead, kQuery, kKey, kDepth, kWidth };

/// Each array is an element, at those dimensions.
struct AttentionMatch {
  Element q, k, v;
  /// The score is multiplied by this, and by `factor` if there is one.
  double scale = 1;
  mlir::Value factor;
  std::optional<Element> bias;
  /// Booleans, each with the value at which it shows a key.
  llvm::SmallVector<std::pair<Element, bool>> masks;
  /// For positions that start at 0.
  Band band;
};

/// If `op` is the last step of attention, whose result is `[...,Lq,Dv]`.
std::optional<AttentionMatch> matchAttention(mlir::linalg::LinalgOp op);

} // namespace raddle

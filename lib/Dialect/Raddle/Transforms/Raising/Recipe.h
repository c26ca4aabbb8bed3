// Sorts the arithmetic before a softmax into the parts of `raddle.attention`.
#pragma once

#include "Dialect/Raddle/Transforms/Raising/Heads.h"
#include "raddle/Dialect/Raddle/IR/Formula.h"

namespace raddle::raising {

/// What the ops give a row whose keys are all hidden. `raddle.attention` gives it 0.
enum class HiddenRows : uint8_t { Zero, NaN, Mean };

struct Recipe {
  static llvm::Expected<Recipe> of(AttentionMatch &match, const Heads &heads);

  /// The product is multiplied by this, and by `factor` if there is one.
  double scale = 1;
  mlir::Value factor;
  std::optional<double> softcap;
  /// Null, or a function of `given`, which is the product after those steps.
  Term *score = nullptr, *given = nullptr;
  /// It is first multiplied by `biasFactor`.
  std::optional<Broadcast> bias;
  double biasFactor = 1;

  /// A key is seen where all of these say so. Positions start at 0.
  Band band;
  /// Booleans, each with the value at which it shows a key.
  llvm::SmallVector<std::pair<Broadcast, bool>> arrays;
  Term *predicate = nullptr;

  HiddenRows hiddenRows = HiddenRows::Zero;
};

} // namespace raddle::raising

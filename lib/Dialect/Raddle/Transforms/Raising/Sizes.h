// What is known of a graph's dynamic sizes before a call.
#pragma once

#include "mlir/Dialect/Arith/IR/Arith.h"

namespace raddle::raising {

/// A number times some unknowns, which are sorted and may repeat.
struct Size {
  bool operator==(const Size &) const = default;

  int64_t factor = 1;
  llvm::SmallVector<unsigned, 2> unknowns = {};
};

std::optional<Size> operator*(const Size &a, const Size &b);

class Sizes {
public:
  /// An axis of a tensor, or with `kScalar` an integer.
  struct Unknown {
    mlir::Value value;
    int64_t axis;
  };
  static constexpr int64_t kScalar = -1;

  Size of(mlir::Value value, int64_t axis = kScalar) { return find({value, axis}, 0); }
  /// The result of a comparison, if the sizes decide it.
  std::optional<bool> decide(mlir::Value condition) { return decide(condition, 0); }

  /// Takes two sizes as equal from now on, if they differ in just one axis of an argument each.
  /// Gives those axes.
  std::optional<std::pair<Unknown, Unknown>> equate(Size a, Size b);

  /// Takes the integer `computed` as `given` from now on, if it is a minimum or a maximum, such as
  /// a slice's clamped end, and `given` follows the arguments. Gives the op that computes it.
  mlir::Operation *assume(mlir::Value computed, mlir::Value given);

  Unknown unknown(unsigned number) const { return unknowns[number]; }
  /// Whether all its unknowns are axes of the graph's arguments.
  bool followsArguments(const Size &size) const;

private:
  Size find(Unknown wanted, int depth);
  std::optional<Size> ofAxis(mlir::Operation *op, Unknown wanted, int depth);
  std::optional<Size> ofScalar(mlir::Operation *op, int depth);
  std::optional<bool> decide(mlir::Value condition, int depth);
  std::optional<bool> isLess(const Size &a, const Size &b) const;

  llvm::SmallVector<Unknown> unknowns;
  llvm::DenseMap<std::pair<mlir::Value, int64_t>, unsigned> numbers;
  llvm::DenseMap<std::pair<mlir::Value, int64_t>, Size> known;
  llvm::DenseMap<mlir::Value, mlir::Value> assumed;
};

} // namespace raddle::raising

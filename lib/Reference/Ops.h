// The meaning of each op.
#pragma once

#include "raddle/Dialect/Raddle/IR/Sequences.h"
#include "raddle/Reference/Interpreter.h"

#include <map>

namespace raddle::reference {

/// The arrays of a graph's values. A reference to one stays valid.
class Environment {
public:
  Array &operator[](mlir::Value value) { return arrays[value.getAsOpaquePointer()]; }

  /// Entry `i` of an array of integers, a scalar's own value, or `otherwise` for null.
  int64_t entry(mlir::Value value, int64_t i, int64_t otherwise = 0) {
    return value ? (*this)[value].integers[(*this)[value].shape.empty() ? 0 : i] : otherwise;
  }

private:
  std::map<const void *, Array> arrays;
};

/// The number of row `i` of head `h` of sequence `b`, in `[B,H,L,D]` or in `[total,H,D]`.
inline int64_t rowNumber(const Array &array, int64_t b, int64_t h, int64_t i) {
  const std::vector<int64_t> &shape = array.shape;
  return shape.size() == 3 ? i * shape[1] + h : (b * shape[1] + h) * shape[2] + i;
}

inline llvm::MutableArrayRef<double> rowOf(Array &array, int64_t b, int64_t h, int64_t i) {
  return llvm::MutableArrayRef(array.reals)
      .slice(rowNumber(array, b, h, i) * array.shape.back(), array.shape.back());
}

inline int64_t batchOf(const Array &array) { return array.shape.size() == 3 ? 1 : array.shape[0]; }
inline int64_t lengthOf(const Array &array) { return array.shape[array.shape.size() == 3 ? 0 : 2]; }

/// A slot of sequence `b`, in a cache that has a page table unless `table` is null.
inline llvm::MutableArrayRef<double> slotOf(Environment &values, mlir::Value cache,
                                            mlir::Value table, int64_t b, int64_t h, int64_t slot) {
  Array &array = values[cache];
  if (!table)
    return rowOf(array, b, h, slot);
  return rowOf(array, values.entry(table, b * values[table].shape[1] + slot / array.shape[2]), h,
               slot % array.shape[2]);
}

/// The indices of `values`, best first. Ties go to the lower index, and NaN comes last.
std::vector<int64_t> ranked(llvm::ArrayRef<double> values);

inline constexpr double kNothing = -std::numeric_limits<double>::infinity();

/// Wide enough that no position overflows.
using Position = __int128;

/// Booleans, as 0 and 1, and integers are `integer`.
struct Scalar {
  int64_t integer = 0;
  double real = 0;
  /// Within a score function: the derivative of `real` with respect to the score.
  double slope = 0;
};

template <typename Integer> Integer floorDiv(Integer a, Integer b) {
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

/// The result of an `arith` or `math` op, or of one element of it; none for other ops.
std::optional<Scalar> compute(mlir::Operation *op, llvm::ArrayRef<Scalar> in);

/// The slope of such an op's result, which is `result`.
double slopeOf(mlir::Operation *op, llvm::ArrayRef<Scalar> in, double result);

/// Runs an op of another dialect, and says whether it could.
bool runUpstream(mlir::Operation *op, Environment &values);

/// A query and a key. `past` is the number of keys less that of queries, `heads` that of query
/// heads, and `firstRow` is where a ragged sequence starts.
struct Pair {
  Position b, h, p, j, row, slot, past, heads = 1, firstRow = 0;
};

class Mask {
public:
  /// Null sees every key.
  explicit Mask(mlir::Value mask);
  bool sees(const Pair &pair, Environment &values) const;

private:
  mlir::Value mask;
  /// Its ops, the last first.
  llvm::SmallVector<mlir::Operation *> ops;
};

/// Applies a softcap, which may be null, and the op's score function and bias.
Scalar changeScore(const Sequences &op, mlir::Value softcap, double score, const Pair &pair,
                   Environment &values);

double applyActivation(mlir::Value activation, llvm::ArrayRef<double> given, Environment &values);

/// Gives a `raddle.quantized`, a `raddle.concat` or a `raddle.channels` the values that its arrays
/// stand for now.
void refresh(mlir::Value view, Environment &values);
/// Writes the row of `cache` that has this number, by the rule of each part.
void writeRow(mlir::Value cache, int64_t row, llvm::ArrayRef<double> given, Environment &values);

void run(QuantizeOp op, Environment &values);
void run(DequantizeOp op, Environment &values);
void run(BlockTableOp op, Environment &values);
void run(BuildMaskOp op, Environment &values);
void run(AttentionOp op, Environment &values);
void run(AttentionGradOp op, Environment &values);
void run(TopKeysOp op, Environment &values);
void run(MergeOp op, Environment &values);
void run(RopeOp op, Environment &values);
void run(AppendOp op, Environment &values);
void run(CopyOp op, Environment &values);
void run(CopySlotsOp op, Environment &values);
void run(MoeRouteOp op, Environment &values);
void run(MoeSortOp op, Environment &values);
void run(MoeDispatchOp op, Environment &values);
void run(GroupedMatmulOp op, Environment &values);
void run(MoeActivateOp op, Environment &values);
void run(MoeCombineOp op, Environment &values);

} // namespace raddle::reference

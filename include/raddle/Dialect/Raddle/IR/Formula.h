// A mask, a change to scores or an activation, as one block of scalar ops, and what is known of it
// before a call.
#pragma once

#include "mlir/Interfaces/InferIntRangeInterface.h"
#include "raddle/Dialect/Raddle/IR/Sequences.h"

#include <memory>

namespace raddle {

/// The keys with `-right <= p - j <= left`.
struct Band {
  /// Leaves the keys that are also in `other`.
  void narrow(const Band &other);

  std::optional<int64_t> left, right;
};

/// The band of a causal, window or band op.
std::optional<Band> bandOf(mlir::Value mask);

/// The ops that a mask is made of, each after its operands.
llvm::SmallVector<mlir::Operation *> opsOf(mlir::Value mask);

/// The `depths` of a tree in the mask, or null.
mlir::Value depthsOf(mlir::Value mask);

/// Whether a mask is the same for every sequence and head, and ignores rows and slots.
bool dependsOnPositionsAlone(mlir::Value mask);

/// Where a formula uses `p`, row 0 has a position of at most this magnitude.
inline constexpr int64_t kMostOrigin = int64_t{1} << 29;

class Formula {
public:
  /// The block's first arguments. `kQuery` is a row of its sequence, and `kSlot` is where key `j`
  /// lies in the sequence's cache. An activation's numbers are `kScore` and `kUp`. `kHeads` counts
  /// the query heads, and `kFirstRow` is where a ragged sequence starts in q.
  enum Variable : uint8_t {
    kB,
    kH,
    kP,
    kJ,
    kQuery,
    kSlot,
    kLq,
    kLk,
    kScore,
    kUp,
    kHeads,
    kFirstRow,
    kVariables
  };

  /// It takes null for no mask. `granted` is a part of the mask that counts as true.
  static Formula ofMask(mlir::Value mask, mlir::MLIRContext *context,
                        mlir::Value granted = nullptr);
  /// The mask of an op, but for the select that it walks.
  static Formula ofMask(const Sequences &user);
  static Formula ofScore(const Sequences &user, bool withBias = true);
  /// The bias alone.
  static Formula ofBias(AttentionOp user);
  static Formula ofActivation(mlir::Value activation);

  /// The ops that `value` needs, in order. Their tables are the arguments after the variables.
  llvm::SmallVector<mlir::Operation *> opsFor(mlir::Value value) const;
  /// Reports an error on `user` if the formula would take too long to compile.
  mlir::LogicalResult checkSize(mlir::Operation *user) const;
  /// False for null.
  bool uses(mlir::Value value, Variable variable) const;
  /// Whether `value` can differ within a block of one head's rows and keys.
  bool varies(mlir::Value value) const;
  /// Whether `value` changes from one query to the next.
  bool followsQuery(mlir::Value value) const { return uses(value, kP) || uses(value, kQuery); }
  /// Whether `value` changes from one key to the next.
  bool followsKey(mlir::Value value) const { return uses(value, kJ) || uses(value, kSlot); }
  /// Whether `op` reads integers or booleans from a table at indices such as `p // 128`, so that a
  /// block of queries and keys covers few of its elements.
  bool readsByBlock(mlir::Operation *op) const;
  /// A lookup among the ops of `value` that a kernel can load as tiles, or null. Its last two
  /// indices are the query and the key, and its table has contiguous rows of booleans or of floats
  /// up to f32.
  LookupOp matrixIn(mlir::Value value) const;
  /// The tensor that `op` reads.
  mlir::Value tableOf(LookupOp op) const;
  /// The least and the greatest value of an integer, in any call.
  std::pair<int64_t, int64_t> rangeOf(mlir::Value value) const;
  /// Whether bounds on an op's operands give useful bounds on its result, which varies.
  bool hasIntervalRule(mlir::Operation *op) const;
  /// Whether `value` needs an op that varies and has no such rule.
  bool lacksIntervalRules(mlir::Value value) const;

  /// The tensors of the graph that it reads. A `raddle.mask.select` among them stands for a table
  /// of booleans, which is shaped like its lists but has a column for each block of keys.
  llvm::SmallVector<mlir::Value> tables;
  /// The whole; null if it is absent.
  mlir::Value result;
  /// For a score: the derivative of the score function with respect to `kScore`, or null if that
  /// is 1.
  mlir::Value slope;

  // A mask is also the conjunction of these. Each row then sees one run of keys, less `rest`.
  Band band;
  /// `j` is not in an earlier chunk than `p`, for each of these sizes.
  llvm::SmallVector<int64_t> chunks;
  mlir::Value rest;
  /// `rest` is in turn the conjunction of these two, either of which may be null. `blockwise` holds
  /// the conjuncts that read by block, as a block-sparse mask does, and `pairwise` the others.
  mlir::Value pairwise, blockwise;
  /// Whether positions are depths in a tree. No row then lies before row 0, so `band` and `chunks`
  /// are those of row 0 for all rows, and `rest` is the whole mask.
  bool byDepth = false;

private:
  friend class FormulaBuilder;
  explicit Formula(mlir::Type real);
  void analyze();
  void splitConjuncts();

  std::unique_ptr<mlir::Block> block;
  /// A bit for each variable.
  llvm::DenseMap<mlir::Value, unsigned> used;
  llvm::DenseMap<mlir::Value, std::pair<int64_t, int64_t>> ranges;
};

} // namespace raddle

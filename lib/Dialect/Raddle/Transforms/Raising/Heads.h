// How the arrays of a match become the four axes that `raddle.attention` takes.
#pragma once

#include "Dialect/Raddle/Transforms/Raising/AttentionMatch.h"
#include "llvm/Support/Error.h"

namespace raddle::raising {

/// A tensor that holds q, k or v.
struct HeadArray {
  mlir::Value tensor;
  /// Its axes, in the order of the heads' own, the rows and the channels.
  llvm::SmallVector<int64_t> order;
  /// The query heads that share each of its heads.
  int64_t sharing;

  llvm::SmallVector<int64_t> shape() const;
};

/// A tensor that a bias or a mask can be, with the axes of `[B,Hq,Lq,Lk]` that each of its own is.
struct Broadcast {
  mlir::Value tensor;
  llvm::SmallVector<mlir::ReassociationIndices> groups;
};

class Heads {
public:
  static llvm::Expected<Heads> of(const AttentionMatch &match);

  /// The earliest copy of an element that broadcasts.
  std::optional<Broadcast> broadcastOf(const Element &element) const;
  /// The index in terms of the sequence, as `kFlatHead`, and of its query head, as `kDepth`.
  mlir::AffineExpr split(mlir::AffineExpr index) const;
  /// Whether each query has a key within that distance, which is null if there is no limit.
  bool reachesKeys(std::optional<int64_t> left) const;

  HeadArray q, k, v;
  /// The constant factors of q and k, which those arrays are without.
  double scale = 1;
  /// The type in which attention takes all three.
  mlir::Type element;
  int64_t flatHeads = 1, queryHeads = 1;

private:
  mlir::AffineExpr flatHead() const;
  /// Whether the two are equal for each flat head.
  bool agrees(mlir::AffineExpr index, mlir::AffineExpr expected) const;
  std::optional<HeadArray> headsIn(const Element &element, Place row, Place channel) const;
  std::optional<HeadArray> find(const Element &element, Place row, Place channel, bool mayShare);
  std::optional<llvm::SmallVector<mlir::ReassociationIndices>>
  groupsOf(const Element &element) const;

  mlir::MLIRContext *context = nullptr;
  bool hasOneQuery = false;
};

/// A product of sizes, which is dynamic if any is.
int64_t productOf(llvm::ArrayRef<int64_t> sizes);

} // namespace raddle::raising

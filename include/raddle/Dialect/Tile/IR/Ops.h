// The `rtile` dialect: kernels on tiles, and their host functions.
#pragma once

#include "mlir/Bytecode/BytecodeOpInterface.h"
#include "mlir/IR/BuiltinOps.h"
#include "mlir/IR/BuiltinTypes.h"
#include "mlir/IR/Dialect.h"
#include "mlir/IR/OpImplementation.h"
#include "mlir/IR/SymbolTable.h"
#include "mlir/Interfaces/InferTypeOpInterface.h"
#include "mlir/Interfaces/SideEffectInterfaces.h"
#include "mlir/Interfaces/ViewLikeInterface.h"

#include "raddle/Dialect/Tile/IR/Dialect.h.inc"
#include "raddle/Dialect/Tile/IR/Enums.h.inc"

namespace raddle::tile {

/// The fields of a ScheduleAttr, by name.
struct Schedule {
  int64_t stages = 2;
  bool prefetch = false, overlap = false, hold = false, turns = false, claim = false, once = false;
  int64_t ahead = 0, resident = 1;
  bool defer = false, stagger = false;
};

// The traits that Base.td describes. MLIR's traits are built by its own op class alone.
// NOLINTBEGIN(bugprone-crtp-constructor-accessibility)
template <typename Op> struct InHost : mlir::OpTrait::TraitBase<Op, InHost> {};
template <typename Op> struct InConsumers : mlir::OpTrait::TraitBase<Op, InConsumers> {};
// NOLINTEND(bugprone-crtp-constructor-accessibility)

} // namespace raddle::tile

#define GET_TYPEDEF_CLASSES
#include "raddle/Dialect/Tile/IR/Types.h.inc"
#define GET_ATTRDEF_CLASSES
#include "raddle/Dialect/Tile/IR/Attrs.h.inc"
#define GET_OP_CLASSES
#include "raddle/Dialect/Tile/IR/Ops.h.inc"

namespace raddle::tile {

/// Attributes of a host function's arguments.
inline constexpr llvm::StringLiteral kNameAttr = "raddle.name";
inline constexpr llvm::StringLiteral kOutputAttr = "rtile.out";
inline constexpr llvm::StringLiteral kWrittenAttr = "rtile.written";
inline constexpr llvm::StringLiteral kSharedAttr = "rtile.shared";
inline constexpr llvm::StringLiteral kReplacesAttr = "rtile.replaces";
inline constexpr llvm::StringLiteral kRowStridesAttr = "rtile.row_strides";
inline constexpr llvm::StringLiteral kHoldsAttr = "rtile.holds";

/// Attributes of two kernels whose launches overlap.
inline constexpr llvm::StringLiteral kLeadsAttr = "rtile.leads", kFollowsAttr = "rtile.follows";

/// The attribute of a kernel whose launches often take only microseconds, and then have no queue.
inline constexpr llvm::StringLiteral kBriefAttr = "rtile.brief";

/// The attribute of a division that must be rounded as IEEE 754 says.
inline constexpr llvm::StringLiteral kExactAttr = "rtile.exact";

/// The attribute of a map that multiplies a tile by a column which is mostly all ones.
inline constexpr llvm::StringLiteral kMostlyOnesAttr = "rtile.mostly_ones";

inline int64_t codesPerByte(CodeFormat format) {
  switch (format) {
  case CodeFormat::E4M3:
  case CodeFormat::E5M2:
  case CodeFormat::Int8:
    return 1;
  case CodeFormat::E2M1:
  case CodeFormat::UInt4:
    return 2;
  }
  llvm_unreachable("all formats are listed");
}

/// A dealt unpack orders this many values among themselves.
inline constexpr int64_t kDealtTerms = 32;
/// The index that `index` becomes if each such run is a matrix of `columns`, which is transposed.
/// `m` is the arithmetic: an Emitter, or Numbers.
template <typename M> auto transposedInRun(M &m, typename M::Value index, int64_t columns) {
  auto first = m.mul(m.div(index, kDealtTerms), kDealtTerms), within = m.sub(index, first);
  auto row = m.div(within, columns), column = m.sub(within, m.mul(row, columns));
  return m.add(first, m.add(m.mul(column, kDealtTerms / columns), row));
}
/// The value that such an unpack puts in `column`, and the column in which it puts `term`.
template <typename M> auto dealtTerm(M &m, typename M::Value column) {
  return transposedInRun(m, column, 8);
}
template <typename M> auto dealtColumn(M &m, typename M::Value term) {
  return transposedInRun(m, term, 4);
}

/// The rows of a tile that one consumer holds.
inline constexpr int64_t kConsumerRows = 64;
/// The rows that one warp holds. Without dots, a kernel may have fewer warps than a consumer.
inline constexpr int64_t kWarpRows = 16;

/// The adjacent rows that an `rtile.stack` takes from each of its tiles in turn.
inline constexpr int64_t kStackedRows = 8;

/// The sets of values that may be sent and not yet received.
inline constexpr int64_t kSendStages = 2;

/// The columns of a partial reduction.
inline constexpr int64_t kPartialColumns = 8;

/// A kernel's ProducerOp or ConsumersOp; null until its roles are split.
template <typename Role> Role roleOf(KernelOp kernel) {
  auto roles = kernel.getBody()->getOps<Role>();
  return roles.empty() ? Role() : *roles.begin();
}

/// Reports an error unless the kernel's roles are split.
mlir::LogicalResult requireRoles(KernelOp kernel);

/// Whether there is an `Op` anywhere in `root`.
template <typename Op> bool holds(mlir::Operation *root) {
  return root->walk([](Op) { return mlir::WalkResult::interrupt(); }).wasInterrupted();
}

/// Whether each item of the kernel has two halves; see HalfOp.
bool hasHalves(KernelOp kernel);

/// The tile or stage that an `rtile.columns` is taken from, or else `tile` itself.
mlir::Value wholeOf(mlir::Value tile);

/// The ops that use a tile or a stage, with the users of each `rtile.columns` in that op's place.
llvm::SmallVector<mlir::Operation *> readersOf(mlir::Value tile);

/// The values of a kernel that may differ between the halves of an item.
llvm::DenseSet<mlir::Value> valuesByHalf(KernelOp kernel);

/// The queue of a kernel's work, or null.
mlir::Value queueOf(KernelOp kernel);

inline bool hasRings(KernelOp kernel) { return !kernel.getBody()->getOps<RingOp>().empty(); }

/// Whether one of the kernel's `rtile.accumulate` has a turn.
bool accumulatesInOrder(KernelOp kernel);

/// Whether an `rtile.accumulate` takes the stages of `ring`.
bool isAccumulated(mlir::Value ring);

/// Whether the kernel's consumers fill its rings themselves.
bool loadsItsOwnTiles(KernelOp kernel);

/// Whether one of the kernel's dots multiplies elements of a type that is `wanted`.
bool multiplies(KernelOp kernel, llvm::function_ref<bool(mlir::Type)> wanted);

/// The tile that a tile, stage or pending type holds; null for other types.
TileType heldTile(mlir::Type type);

/// Whether `op` takes or gives a tile, in any of those three forms.
bool touchesTiles(mlir::Operation *op);

/// Whether `type` is a scalar that every target has.
bool isScalar(mlir::Type type);

/// Whether a kernel or a host function can take a scalar of `type`.
bool isArgumentScalar(mlir::Type type);

/// Whether `op` computes on such scalars, and every target can do so without a library.
bool isScalarOp(mlir::Operation *op);

/// The argument or scratch array that `view` is, or is made from.
mlir::Value rootView(mlir::Value view);

/// Whether `view` is an `rtile.slice`, or is made from one.
bool isSliced(mlir::Value view);

/// Whether a kernel may write to its argument `view`.
bool isWritten(mlir::Value view);

/// The first op that may write to `view` or to a view made from it, or null.
mlir::Operation *writerOf(mlir::Value view);

/// Whether a kernel may read its argument `view`.
bool isRead(mlir::Value view);

/// The ops that use `view`, or a view made from it.
llvm::SmallVector<mlir::Operation *> viewUsers(mlir::Value view);

/// Whether `op` belongs in host functions alone.
bool isHostOp(mlir::Operation *op);

} // namespace raddle::tile

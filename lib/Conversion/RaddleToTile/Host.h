// A host function under construction, and each op's part of it.
#pragma once

#include "Conversion/RaddleToTile/Outline.h"
#include "Conversion/RaddleToTile/TileBuilder.h"
#include "mlir/IR/IRMapping.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"

#include <map>

namespace raddle {

/// The arguments of a kernel, with their names. Null ones are left out.
using ArgumentList = llvm::SmallVector<std::pair<llvm::StringRef, mlir::Value *>>;

class Host : public TileBuilder {
public:
  Host(mlir::Block &body, mlir::SymbolTable &symbols);

  /// What stands for a value of the graph; null for null, and for a result that nothing needs.
  Value viewOf(Value original) const { return original ? views.lookupOrNull(original) : nullptr; }
  Values viewsOf(mlir::ValueRange originals) const;
  /// The view of an array as `[B,H,L,D]`, and of an `lse` as `[B,H,L,1]`. A ragged array is one
  /// batch.
  Value rowsOf(Value original);
  Value logsOf(Value original);

  Value size(Value view, int64_t axis) { return wide(dim(view, axis)); }
  /// Refuses the call unless `view`, if it is one, has `wanted` along `axis`. The message has a
  /// `{}` for each of the two sizes.
  void requireSize(Value view, int64_t axis, Value wanted, llvm::StringRef message);
  /// The number of sequences that offsets give; the call is refused if they have no entry.
  Value sequencesOf(Value offsets, llvm::StringRef name);
  /// An array in the workspace, with an i64 in `sizes` for each dynamic axis.
  Value scratch(llvm::StringRef name, llvm::ArrayRef<int64_t> shape, Type element,
                const Values &sizes, bool aligned = false);

  /// The schedule of a kernel without dots whose registers let few of its blocks run at once.
  tile::ScheduleAttr claiming();

  /// Adds a kernel that `build` writes on `arguments`, which become the kernel's own, and launches
  /// it. `plan` is a PlanAttr, a BlocksAttr, a ScheduleAttr or null.
  tile::KernelOp launch(llvm::StringRef name, mlir::Attribute plan, Value items,
                        const ArgumentList &arguments,
                        llvm::function_ref<void(TileBuilder &)> build);

  /// As `launch`, for an op with one kernel of that name. If an earlier op had the same outline and
  /// such arguments, this launches its kernel.
  tile::KernelOp launchFor(const Outline &outline, llvm::StringRef name, mlir::Attribute plan,
                           Value items, const ArgumentList &arguments,
                           llvm::function_ref<void(TileBuilder &)> build);

  /// The size of a tensor of the graph, as an i64, even before it has a view.
  Value sizeOf(Value tensor, int64_t axis);

  mlir::IRMapping views;
  /// The scratch arrays of the op that is being lowered, which end with it.
  Values temporaries;
  /// The block maps so far, by their operands and numbers: the sizes of the call, and the map.
  using MapKey = std::pair<std::vector<const void *>, std::vector<int64_t>>;
  std::map<MapKey, std::pair<Values, Value>> maps;
  /// For the sort of a layer whose matmuls overlap; see Experts/Overlap.h.
  struct Progress {
    Value counts, firstQueue, secondQueue;
  };
  llvm::DenseMap<mlir::Operation *, Progress> progress;

private:
  mlir::SymbolTable &symbols;
  mlir::Operation *function;
  std::map<Outline, tile::KernelOp> written;
};

void lower(AttentionOp op, Host &host);
void lower(AttentionGradOp op, Host &host);
void lower(TopKeysOp op, Host &host);
void lower(MergeOp op, Host &host);
void lower(RopeOp op, Host &host);
void lower(AppendOp op, Host &host);
void lower(BlockTableOp op, Host &host);
void lower(BuildMaskOp op, Host &host);
void lower(CopyOp op, Host &host);
void lower(CopySlotsOp op, Host &host);
void lower(QuantizeOp op, Host &host);
void lower(DequantizeOp op, Host &host);
void lower(MoeRouteOp op, Host &host);
void lower(MoeSortOp op, Host &host);
void lower(MoeDispatchOp op, Host &host);
void lower(GroupedMatmulOp op, Host &host);
void lower(MoeActivateOp op, Host &host);
void lower(MoeCombineOp op, Host &host);
void lowerView(mlir::Operation *op, Host &host);
void lowerScalar(mlir::Operation *op, Host &host);
/// Whether `op` is a scalar op that a kernel or a host function can hold, or a `tensor.dim`.
bool isGraphScalar(mlir::Operation *op);
/// Emits such an op, in which an `index` becomes an i64.
mlir::Value emitScalar(Emitter &b, mlir::Operation *op, const Values &operands);

} // namespace raddle

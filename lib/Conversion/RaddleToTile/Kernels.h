// The kernels. Each is given its arguments by name, and written on tiles.
#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"
#include "raddle/Dialect/Raddle/IR/Ops.h"

namespace raddle {

/// The arguments of a kernel, with their names. Null ones are left out.
using ArgumentList = llvm::SmallVector<std::pair<llvm::StringRef, mlir::Value *>>;

/// On the host or inside the kernel. Those that an op does not need are null. `lse` is
/// `[B,Hq,Lq,1]`.
struct AttentionArguments {
  ArgumentList list();

  mlir::Value q, k, v, out, lse, start, lengths, starts, table;
  /// A key's weight is `exp2(prescale * q.k * rate - shift)`. The rate is positive, so that it
  /// commutes with a row's maximum and keeps -inf; a scale that is not goes in `prescale`, which
  /// only edge blocks apply. `exactRate` is the rate rounded up to a power of two. Rows with a
  /// large shift use it, so that their largest exponent is exactly 0; f32 has by then lost the
  /// differences between scores that the rate would weigh.
  mlir::Value prescale, rate, exactRate;
  /// The slots that a sequence can have.
  mlir::Value capacity;
  /// A work item is one of `blocks` blocks of rows of a head. Under a mask, `group` heads at a time
  /// have their items sorted.
  mlir::Value blocks, group;
  /// On the split route, the rows are those of all the query heads that share a KV head, and an
  /// item has one of `parts` runs of keys. Several parts write to `partOut` `[P,B,Hq,Lq,Dv]` and
  /// `partLse` `[P,B,Hq,Lq,1]`, and one part to `out` and `lse`.
  mlir::Value parts, partOut, partLse;
};

int64_t headsPerKVHead(AttentionOp op);

void buildAttention(TileBuilder &b, AttentionOp op, PlanAttr plan,
                    const AttentionArguments &arguments);

struct MergeArguments {
  ArgumentList list();

  /// `[B,H,L,P,Dv]` and `[B,H,L,P]`.
  mlir::Value partOut, partLse;
  mlir::Value out, lse;
};

/// A work item of the merge has this many channels of one row.
inline constexpr int64_t kMergeChannels = 64;

void buildMerge(TileBuilder &b, const MergeArguments &arguments);

} // namespace raddle

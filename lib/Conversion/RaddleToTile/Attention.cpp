// The host's side of an attention op: its checks, its choice of a route, and its launches.
#include "Conversion/RaddleToTile/Attention.h"

#include "Conversion/RaddleToTile/Kernels.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle-c/module_format.h"
#include "raddle/Routing/Router.h"

#include <numbers>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using enum AttentionOp::Axis;

void checkSizes(const AttentionArguments &call, TileBuilder &b) {
  auto requireEqual = [&](Value view, Value other, int64_t axis, StringRef message) {
    if (!view || !isa<ViewType>(view.getType()))
      return;
    Values sizes = {b.wide(b.dim(view, axis)), b.wide(b.dim(other, axis))};
    b.make<RequireOp>(b.eq(sizes[0], sizes[1]), message, sizes);
  };
  if (call.table) {
    requireEqual(call.v, call.k, kBatch, "(C6) v has {} pages, but k has {}");
  } else {
    requireEqual(call.k, call.q, kBatch, "(C6) k has batch size {}, but q has {}");
    requireEqual(call.v, call.q, kBatch, "(C6) v has batch size {}, but q has {}");
  }
  requireEqual(call.v, call.k, kRow, "(C9) v has length {}, but k has {}");
  requireEqual(call.start, call.q, kBatch, "(C13) q_start has {} entries, but q has batch size {}");
  requireEqual(call.lengths, call.q, kBatch,
               "(C15) kv_lengths has {} entries, but q has batch size {}");
  requireEqual(call.starts, call.q, kBatch,
               "(C15) kv_starts has {} entries, but q has batch size {}");
  requireEqual(call.table, call.q, kBatch, "(C16) page_table has {} rows, but q has batch size {}");
}

void splitScale(Value scale, AttentionArguments &call, TileBuilder &b) {
  b.make<RequireOp>(b.le(b.make<math::AbsFOp>(scale), 1e30),
                    "scale must be finite, and at most 1e30 in magnitude", ValueRange());
  Value positive = b.gt(scale, 1e-30);
  call.prescale = b.named("prescale", b.select(positive, 1.0, scale));
  call.rate = b.named("rate", b.mul(b.select(positive, scale, 1.0), std::numbers::log2e));
  constexpr int32_t kMantissa = (1 << 23) - 1;
  Value bits = b.make<arith::BitcastOp>(b.getI32Type(), call.rate);
  call.exactRate =
      b.named("exact_rate", b.make<arith::BitcastOp>(b.getF32Type(),
                                                     b.bitAnd(b.add(bits, kMantissa), ~kMantissa)));
}

class Launcher {
public:
  Launcher(AttentionOp op, TileBuilder &host, SymbolTable &symbols)
      : op(op), b(host), symbols(symbols), function(host.getBlock()->getParentOp()) {}

  void launchTiled(AttentionArguments call);
  void launchSplit(AttentionArguments call);

private:
  /// Adds a kernel that `build` writes on `arguments`, which become the kernel's own, and launches
  /// it.
  void launch(StringRef name, PlanAttr plan, Value items, const ArgumentList &arguments,
              function_ref<void(TileBuilder &)> build);
  Value size(Value view, int64_t axis) { return b.wide(b.dim(view, axis)); }
  Value countParts(const AttentionArguments &call, Value units);

  AttentionOp op;
  TileBuilder &b;
  SymbolTable &symbols;
  Operation *function;
};

void Launcher::launch(StringRef name, PlanAttr plan, Value items, const ArgumentList &arguments,
                      function_ref<void(TileBuilder &)> build) {
  TileBuilder builder(b.getLoc(), op.getContext());
  ScheduleAttr schedule;
  if (plan)
    schedule =
        ScheduleAttr::get(op.getContext(), plan.getStages(), plan.getPrefetch(), plan.getOverlap(),
                          plan.getHold(), plan.getTurns(), plan.getClaim());
  auto kernel = builder.make<KernelOp>(name, schedule);
  symbols.insert(kernel, Block::iterator(function));
  Block *body = builder.createBlock(&kernel.getRegion());
  Values operands;
  for (auto [argumentName, value] : arguments) {
    if (!*value)
      continue;
    operands.push_back(*value);
    *value = builder.named(argumentName, body->addArgument(value->getType(), builder.getLoc()));
  }
  build(builder);
  b.make<LaunchOp>(kernel.getSymName(), b.named("items", items), operands);
}

void Launcher::launchTiled(AttentionArguments call) {
  PlanAttr plan = op.getPlanAttr();
  Value heads = b.mul(size(call.q, kBatch), size(call.q, kHead));
  call.blocks = b.named("blocks", b.ceilDiv(b.dim(call.q, kRow), plan.getRows()));
  if (op.getMask()) {
    RankedTensorType k = op.getK().getType(), v = op.getV().getType();
    int64_t keyBytes =
        (k.getDimSize(kChannel) + v.getDimSize(kChannel)) * k.getElementTypeBitWidth() / 8;
    Value fitting = b.max(b.div(kHeadGroupBytes / keyBytes, b.max(call.capacity, 1)), 1);
    Value group = b.min(b.mul(b.wide(fitting), headsPerKVHead(op)), heads);
    call.group = b.named("group", b.cast(group, b.getI32Type()));
  }
  launch("attention_kernel", plan, b.mul(heads, b.wide(call.blocks)), call.list(),
         [&](TileBuilder &builder) { buildAttention(builder, op, plan, call); });
}

/// The router's `countPartitions`, at run time.
Value Launcher::countParts(const AttentionArguments &call, Value units) {
  if (op.getPartitions())
    return b.i64(*op.getPartitions());
  Value reach = b.wide(call.capacity);
  if (std::optional<int64_t> window = op.getWindowSize())
    reach = b.min(reach, b.add(size(call.q, kRow), std::min(*window, RADDLE_MAX_AXIS)));
  Value steps = b.ceilDiv(reach, op.getSplitAttr().getPlan().getKeys());
  Value wanted = b.max(b.div(op.getSplitAttr().getFill(), b.max(units, 1)), 1);
  return b.select(b.lt(steps, kLeastStepsToSplit), 1, b.min(wanted, steps));
}

void Launcher::launchSplit(AttentionArguments call) {
  PlanAttr plan = op.getSplitAttr().getPlan();
  Value rows = b.mul(size(call.q, kRow), headsPerKVHead(op));
  b.make<RequireOp>(b.le(rows, RADDLE_MAX_AXIS),
                    "the split route takes at most 2^29 rows for a KV head, got {}", rows);
  Value blocks = b.ceilDiv(rows, plan.getRows());
  Value kvHeads = b.div(size(call.q, kHead), headsPerKVHead(op));
  Value units = b.mul(b.mul(size(call.q, kBatch), kvHeads), blocks),
        parts = countParts(call, units);
  call.blocks = b.named("blocks", b.cast(blocks, b.getI32Type()));
  call.parts = b.named("parts", b.cast(parts, b.getI32Type()));

  Value merges = b.gt(parts, 1);
  int64_t dynamic = ShapedType::kDynamic, heads = op.getQ().getType().getDimSize(kHead);
  int64_t channels = op.getV().getType().getDimSize(kChannel);
  Values sizes = {b.dim(call.q, kBatch), b.dim(call.q, kRow), b.select(merges, call.parts, 0)};
  auto scratch = [&](StringRef name, ArrayRef<int64_t> shape) {
    return b.named(name,
                   b.make<ScratchOp>(ViewType::get(b.getContext(), shape, b.getF32Type()), sizes));
  };
  MergeArguments merge = {scratch("part_out", {dynamic, heads, dynamic, dynamic, channels}),
                          scratch("part_lse", {dynamic, heads, dynamic, dynamic}), call.out,
                          call.lse ? rootView(call.lse) : nullptr};
  call.partOut = b.permute(merge.partOut, {3, 0, 1, 2, 4});
  call.partLse = b.permute(merge.partLse, {3, 0, 1, 2, -1});
  Value results = b.mul(b.mul(size(call.q, kBatch), heads), size(call.q, kRow));

  launch("split_kernel", plan, b.mul(units, parts), call.list(),
         [&](TileBuilder &builder) { buildAttention(builder, op, plan, call); });
  b.when(merges, [&] {
    launch("merge_kernel", nullptr,
           b.mul(results, llvm::divideCeilSigned(channels, kMergeChannels)), merge.list(),
           [&](TileBuilder &builder) { buildMerge(builder, merge); });
  });
}

} // namespace

void lowerAttention(AttentionOp op, const IRMapping &views, TileBuilder &host,
                    SymbolTable &symbols) {
  auto viewOf = [&](Value tensor) { return tensor ? views.lookupOrNull(tensor) : nullptr; };
  AttentionArguments call;
  call.q = viewOf(op.getQ());
  call.k = viewOf(op.getK());
  call.v = viewOf(op.getV());
  call.out = viewOf(op.getOut());
  if (Value lse = viewOf(op.getLse()))
    call.lse = host.permute(lse, {0, 1, 2, -1});
  call.start = viewOf(op.getQStart());
  call.lengths = viewOf(op.getKvLengths());
  call.starts = viewOf(op.getKvStarts());
  call.table = viewOf(op.getPageTable());
  checkSizes(call, host);
  auto headDim = static_cast<double>(op.getQ().getType().getDimSize(kChannel));
  splitScale(op.getScale() ? viewOf(op.getScale()) : host.f32(1 / std::sqrt(headDim)), call, host);
  call.capacity = host.dim(call.k, kRow);
  if (call.table) {
    Value slots = host.mul(host.wide(call.capacity), host.wide(host.dim(call.table, 1)));
    call.capacity = host.cast(host.min(slots, RADDLE_MAX_AXIS), host.getI32Type());
  }

  Launcher launcher(op, host, symbols);
  auto tiled = [&] { launcher.launchTiled(call); };
  auto split = [&] { launcher.launchSplit(call); };
  if (op.getPlan() && op.getSplit())
    host.when(host.le(host.dim(call.q, kRow), op.getSplitAttr().getQueries()), split, tiled);
  else
    op.getSplit() ? split() : tiled();
}

} // namespace raddle

#include "Conversion/RaddleToTile/Attention/Batch.h"

#include "Conversion/RaddleToTile/Masks/BlockTable.h"
#include "mlir/Dialect/Math/IR/Math.h"
#include "raddle/Dialect/Raddle/IR/Parts.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

Stored headsOf(Host &host, Value original) {
  Stored array(host, sourceOf(original));
  return isRagged(original) ? array.permuted(host, {-1, 1, 0, 2}) : array;
}

void requireFit(Host &b, const Scratch<Emitter> &scratch, int64_t cap) {
  Values bytes = {b.i64(cap), scratch.bytes};
  b.make<RequireOp>(b.le(bytes[1], bytes[0]),
                    "max_scratch_bytes is {}, but the call needs at least {}", bytes);
}

static Value isModest(Host &b, Value x) { return b.le(b.make<math::AbsFOp>(x), 1e30); }

Value checkedScale(Host &b, Value original, Type real, int64_t headDim) {
  Value scale =
      original ? b.viewOf(original) : b.constant(real, 1 / std::sqrt(static_cast<double>(headDim)));
  b.make<RequireOp>(isModest(b, scale), "scale must be finite, and at most 1e30 in magnitude",
                    ValueRange());
  return scale;
}

Value checkedFactor(Host &b, Value scale, Value softcap) {
  Value factor = b.named("factor", softcap ? b.div(scale, softcap) : scale);
  if (softcap)
    b.make<RequireOp>(
        b.bitAnd(b.gt(softcap, 0.0), b.bitAnd(isModest(b, softcap), isModest(b, factor))),
        "softcap must be positive, and both it and scale / softcap at most 1e30", ValueRange());
  return factor;
}

Batch::Batch(Host &b, const Sequences &op, Value q, Value k, const Values &extent)
    : qOffsets(b.viewOf(op.qOffsets)), pageTable(b.viewOf(op.pageTable)), tableScratch(b) {
  arguments.start = b.viewOf(op.start);
  arguments.lengths = b.viewOf(op.lengths);
  arguments.starts = b.viewOf(op.starts);
  arguments.kvOffsets = b.viewOf(op.kvOffsets);
  sizes = {qOffsets ? b.sequencesOf(qOffsets, op.constraint(19) + "q_offsets") : b.size(q, kBatch),
           b.size(q, kRow), b.size(k, kRow)};
  if (pageTable)
    sizes.capacity = b.min(b.mul(sizes.capacity, b.size(pageTable, 1)), RADDLE_MAX_AXIS);
  arguments.capacity = b.narrow(sizes.capacity);
  checkSizes(b, op, k);
  checkArrays(b, op, extent);
  makeTables(b, op, q);
}

void Batch::checkSizes(Host &b, const Sequences &op, Value k) const {
  auto require = [&](Value view, int number, StringRef text) {
    b.requireSize(view, 0, sizes.sequences, op.constraint(number) + text.str());
  };
  if (!pageTable && !arguments.kvOffsets)
    require(k, 6, "k has batch size {}, but q has {}");
  require(arguments.start, 13, "q_start has {} entries, but q has batch size {}");
  require(arguments.lengths, 15, "kv_lengths has {} entries, but q has batch size {}");
  require(arguments.starts, 15, "kv_starts has {} entries, but q has batch size {}");
  require(pageTable, 16, "page_table has {} rows, but q has batch size {}");
  b.requireSize(arguments.kvOffsets, 0, b.add(sizes.sequences, 1),
                op.constraint(19) + "kv_offsets has {} entries, but q's batch needs {}");
}

void Batch::checkArrays(Host &b, const Sequences &op, const Values &extent) {
  Values wanted = {sizes.sequences, b.i64(sizesOf(op.q)[kHead]), sizes.queries, sizes.capacity};
  Values covered(4, b.i64(RADDLE_MAX_AXIS));
  auto cover = [&](const Twine &name, int64_t axis, Value size, Value broadcasts) {
    constexpr StringLiteral kNames[] = {"batch size", "head count", "number of queries",
                                        "number of keys"};
    bool onDevice = axis == kRow ? static_cast<bool>(qOffsets)
                                 : axis == kChannel && (op.lengths || op.kvOffsets);
    if (!onDevice) {
      b.make<RequireOp>(
          b.bitOr(broadcasts, b.eq(size, wanted[axis])),
          (op.constraint(21) + name + " has a size of {} where the " + kNames[axis] + " is {}")
              .str(),
          Values{size, wanted[axis]});
      return;
    }
    covered[axis] = b.select(broadcasts, covered[axis], b.clamp(size, 0, covered[axis]));
    arguments.coveredRows = b.narrow(covered[kRow]);
    arguments.coveredSlots = b.narrow(covered[kChannel]);
  };
  for (auto [name, array] : op.broadcastArrays()) {
    int64_t rank = cast<ShapedType>(array.getType()).getRank();
    for (int64_t axis = 0; axis < rank; ++axis)
      cover(name, axis + 4 - rank, b.size(b.viewOf(array), axis),
            b.eq(b.dim(b.viewOf(array), axis), 1));
  }
  if (extent.empty())
    return;
  for (auto [axis, size] : {std::pair(kRow, extent[0]), std::pair(kChannel, extent[1])}) {
    // Such a size would broadcast, as a bias that was stored does.
    b.make<RequireOp>(b.bitOr(b.ne(size, 1), b.lt(wanted[axis], 2)),
                      "(C21b) a built mask is not stored, so it cannot broadcast", ValueRange());
    cover("the built mask", axis, size, b.constant(b.getI1Type(), 0));
  }
  arguments.start = arguments.start ? arguments.start : b.sub(extent[1], extent[0]);
}

void Batch::makeTables(Host &b, const Sequences &op, Value q) {
  constexpr int64_t kAny = ShapedType::kDynamic;
  Emitter &m = b;
  for (SelectMaskOp select : op.selects()) {
    Value lists = b.rowsOf(select.getIndices());
    b.requireSize(lists, kBatch, b.size(q, kBatch),
                  op.constraint(26) + "select has lists for {} sequences, but q has {}");
    b.requireSize(lists, kRow, sizes.queries,
                  op.constraint(26) + "select has lists for {} queries, but q has {}");
    Value named = b.mul(b.size(lists, kChannel), select.getBlock());
    b.make<RequireOp>(b.le(named, SelectMaskOp::kMostKeys),
                      "(C2) a list of select can name {} keys, but n * block may be at most 2^20",
                      named);
    if (select == op.walked)
      continue;
    int64_t heads = sizesOf(select.getIndices())[kHead];
    Value blocks = b.ceilDiv(sizes.capacity, select.getBlock());
    tableScratch.take(m, b.mul(countTokens(m, static_cast<bool>(qOffsets), sizes), blocks), heads);
    Value table =
        qOffsets ? b.scratch("listed", {kAny, heads, kAny}, b.getI1Type(), {sizes.queries, blocks})
                 : b.scratch("listed", {kAny, heads, kAny, kAny}, b.getI1Type(),
                             {sizes.sequences, sizes.queries, blocks});
    b.views.map(select.getMask(), table);
    launchBlockTable(b, qOffsets ? b.permute(table, {-1, 1, 0, 2}) : table, {nullptr}, {lists});
  }
  maskTables = b.viewsOf(Formula::ofMask(op).tables);
}

} // namespace raddle

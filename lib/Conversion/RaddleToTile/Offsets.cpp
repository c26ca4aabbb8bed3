#include "Conversion/RaddleToTile/Offsets.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

Value trustedOffset(TileBuilder &b, const OffsetRun &run, Value last, Term count, Value total) {
  auto [before, own, next, afterNext] = run;
  // An offset that stands above the two after it, while they continue from the one before it, is
  // the bad one. Otherwise the later offset takes the blame for a step backwards.
  Value standsOut = b.bitAnd(b.gt(own, b.max(next, afterNext)),
                             b.bitAnd(b.le(before, next), b.lt(before, afterNext)));
  standsOut = b.bitAnd(standsOut, b.lt(last, count));
  return b.select(b.bitAnd(b.within(own, b.add(total, 1)), b.eq(standsOut, 0)), own, 0);
}

Group findGroup(TileBuilder &b, Value offsets, int64_t groups, Value total, int64_t height,
                Value block) {
  auto [steps, each] = cutForScan(countedGroups(groups));
  Values found = b.scan(b.i32(steps), [&](Value step) -> Values {
    // Counted group `g` ends at offset `g`, which is `given[i + 1]` for the step's group `i`.
    Value first = b.mul(step, each);
    Values given, ends;
    for (int64_t i = -1; i < each + 2; ++i) {
      Value offset = b.make<ReadOp>(offsets, b.add(first, i));
      offset = b.narrow(b.clamp(offset, -1, b.cast(b.add(total, 1), offset.getType())));
      given.push_back(b.select(b.le(b.add(first, i), groups), offset, total));
    }
    for (int64_t i = 0; i < each; ++i) {
      Value end = trustedOffset(b, {given[i], given[i + 1], given[i + 2], given[i + 3]},
                                b.add(first, i + 2), groups + 1, total);
      ends.push_back(i == 0 ? end : b.max(ends.back(), end));
    }
    Values bounds = {b.prefix(Combiner::Max, ends.back())}, blocksBefore = {b.i32(0)};
    for (int64_t i = 0; i < each; ++i) {
      bounds.push_back(b.max(bounds[0], ends[i]));
      blocksBefore.push_back(
          b.add(blocksBefore[i], b.ceilDiv(b.sub(bounds[i + 1], bounds[i]), height)));
    }
    Value earlier = b.prefix(Combiner::Sum, blocksBefore.back()), own = b.sub(block, earlier);
    Values group(4, b.i32(0));
    Value blamed = b.i32(-1);
    for (int64_t i = each - 1; i >= 0; --i) {
      Value index = b.add(first, i - 1), real = b.within(index, groups);
      Value good = b.bitAnd(b.eq(given[i], bounds[i]), b.eq(given[i + 1], bounds[i + 1]));
      blamed = b.select(b.bitAnd(real, b.eq(good, 0)), index, blamed);
      Value has = b.bitAnd(b.le(blocksBefore[i], own), b.lt(own, blocksBefore[i + 1]));
      Values fields = {b.select(b.bitAnd(real, good), b.add(index, 1), 0), bounds[i], bounds[i + 1],
                       b.add(earlier, blocksBefore[i])};
      for (auto [field, value] : llvm::zip(group, fields))
        field = b.select(has, value, field);
    }
    b.make<FaultOp>(Fault::GroupOffsets, blamed, b.ne(blamed, -1));
    return llvm::map_to_vector(group, [&](Value field) { return b.soFar(Combiner::Max, field); });
  });
  return {b.named("expert", b.sub(found[0], 1)), b.named("begin", found[1]),
          b.named("end", found[2]), b.named("first_block", found[3])};
}

} // namespace raddle

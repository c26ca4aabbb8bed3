#include "Conversion/RaddleToTile/Attention/Arrays.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

constexpr int64_t kTmaAlignment = 16;

Value suitsTma(Host &b, Value view) {
  auto type = cast<ViewType>(view.getType());
  int64_t last = type.getRank() - 1;
  Value bits = b.make<AddressOp>(view);
  for (int64_t axis = 0; axis < last; ++axis) {
    Value stride = b.mul(b.make<StrideOp>(view, axis).getStride(), type.getElementBytes());
    bits = b.bitOr(bits, b.select(b.eq(b.dim(view, axis), 1), 0, stride));
  }
  Value even = b.eq(b.bitAnd(b.mul(b.size(view, last), type.getElementBytes()), 1), 0);
  return b.narrow(b.bitAnd(even, b.eq(b.bitAnd(bits, kTmaAlignment - 1), 0)));
}

ArrayTiles::ArrayTiles(const Kernel &kernel, const Item &item, const Sequence &sequence,
                       const Formula &formula, LookupOp lookup, ValueRange tables, Value aligned,
                       Value firstKey)
    : lookup(lookup), kernel(kernel) {
  TileBuilder &b = kernel.b;
  FormulaEmitter emitter(b, formula, tables);
  view = emitter.tableOf(lookup);
  Variables variables = sequence.variables(b, item.head, item.row, b.i32(0));
  origin = emitter.placeOf(lookup, variables);
  int64_t across = std::ssize(origin) - 1, down = across - 1;
  // A tile may reach past the array, but its own place must not be clamped.
  for (int64_t axis : {down, across})
    origin[axis] = emitter.at(lookup.getIndices()[axis], variables);
  auto has = [&](int64_t axis, Value first, Value end) {
    return b.bitAnd(b.le(b.i32(0), first), b.le(end, b.dim(view, axis)));
  };
  Value firstRow = b.sub(origin[down], item.row);
  covers = b.named("covers", b.bitAnd(has(down, firstRow, b.add(firstRow, item.sequence.count)),
                                      has(across, b.add(origin[across], sequence.firstSlot),
                                          b.add(origin[across], sequence.length))));
  if (!aligned)
    return;
  int64_t run = kTmaAlignment / cast<ViewType>(view.getType()).getElementBytes();
  Value startsWell = b.eq(b.bitAnd(b.add(origin[across], firstKey), run - 1), 0);
  comesAhead = b.named("ahead", b.bitAnd(b.ne(aligned, 0), startsWell));
}

Value ArrayTiles::withTile(Value key, function_ref<Value(Value)> use) const {
  TileBuilder &b = kernel.b;
  auto load = [&](bool ahead) -> Values {
    Values at = origin;
    at.back() = b.add(at.back(), key);
    return {b.named("array", b.loadTile(view, at, kernel.rows, kernel.keys, ahead))};
  };
  auto ahead = [&] { return load(true); };
  auto direct = [&] { return load(false); };
  auto orElements = [&](Value condition, function_ref<Values()> tile) {
    return b.choose(
        condition, [&] { return Values{use(tile()[0])}; }, [&] { return Values{use(nullptr)}; })[0];
  };
  if (!comesAhead)
    return orElements(covers, direct);
  // The copiers could bring a misaligned tile ahead too, but three warps are slower at it than all
  // the consumers together. Those can hold a whole tile's reads only beside the sums of a narrow
  // head.
  if (kernel.width > 64)
    return orElements(b.bitAnd(covers, comesAhead), ahead);
  return orElements(covers, [&] { return b.choose(comesAhead, ahead, direct); });
}

} // namespace raddle

#include "Conversion/RaddleToTile/Upstream/Product.h"

#include "Conversion/RaddleToTile/Upstream/Structured.h"
#include "raddle-c/module_format.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

void lowerProduct(linalg::LinalgOp op, BlocksAttr plan, Host &host) {
  Values sizes = sizesOfLoops(op, host);
  Value batches = sizes.size() == 4 ? sizes[0] : host.i64(1);
  Value down = host.ceilDiv(sizes.end()[-3], plan.getRows()),
        across = host.ceilDiv(sizes.end()[-2], plan.getColumns());
  Value items = host.mul(host.min(host.mul(down, across), 2 * RADDLE_MAX_ITEMS), batches);
  Value steps = host.narrow(host.ceilDiv(sizes.back(), plan.getDepth()));
  down = host.narrow(down);
  across = host.narrow(across);

  Value x = host.viewOf(op->getOperand(0)), w = host.viewOf(op->getOperand(1)),
        out = host.viewOf(op->getResult(0));
  Type real = sumType(x);
  Value first = uniformValue(op->getOperand(2)),
        start = first ? nullptr : host.viewOf(op->getOperand(2));
  first = first && !matchPattern(first, m_AnyZeroFloat()) ? host.cast(host.viewOf(first), real)
                                                          : nullptr;
  bool transposed =
      op.getIndexingMapsArray()[1].getResults().back().isFunctionOfDim(sizes.size() - 1);

  auto computeItem = [&](TileBuilder &b, Value item) {
    Value column = b.named("column", b.mul(b.takeCoordinate(item, across), plan.getColumns()));
    Value row = b.named("row", b.mul(b.takeCoordinate(item, down), plan.getRows()));
    auto at = [&](Value view, Value i, Value j) {
      return cast<ViewType>(view.getType()).getRank() == 3 ? Values{item, i, j} : Values{i, j};
    };
    auto addStep = [&](Value step, ValueRange sums) -> Values {
      Value k = b.mul(step, plan.getDepth());
      Value rows = b.named("x", b.loadTile(x, at(x, row, k), plan.getRows(), plan.getDepth()));
      if (transposed)
        return {b.dotTransposed(
            rows, b.loadTile(w, at(w, column, k), plan.getColumns(), plan.getDepth()), sums[0])};
      return {b.dot(rows, b.loadTile(w, at(w, k, column), plan.getDepth(), plan.getColumns()),
                    sums[0])};
    };
    Value sums = b.stream(steps, b.splat(plan.getRows(), plan.getColumns(), 0, real), addStep)[0];
    if (first)
      sums = b.map(sums, [&](ValueRange own) { return b.add(own[0], first); });
    if (start)
      sums = b.map(
          {sums, b.loadTile(start, at(start, row, column), plan.getRows(), plan.getColumns())},
          [&](ValueRange own) { return b.add(own[0], b.cast(own[1], real)); });
    b.storeTile(sums, out, at(out, row, column));
  };
  host.launch("product_kernel", plan, items,
              {{"x", &x},
               {"w", &w},
               {"start", &start},
               {"first", &first},
               {"out", &out},
               {"down", &down},
               {"across", &across},
               {"steps", &steps}},
              [&](TileBuilder &b) { b.forWork([&](Value item) { computeItem(b, item); }); });
}

} // namespace raddle

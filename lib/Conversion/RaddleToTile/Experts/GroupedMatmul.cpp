// The grouped matmul: one kernel, with a gather before it and an activation after it.
#include "Conversion/RaddleToTile/Experts/EarlyWeights.h"
#include "Conversion/RaddleToTile/Experts/ExpertRows.h"
#include "Conversion/RaddleToTile/Offsets.h"
#include "raddle/Routing/Matmul.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

class MatmulKernel {
public:
  MatmulKernel(Host &host, GroupedMatmulOp op, BlocksAttr plan);
  void launch(Host &host);

private:
  void computeItem(TileBuilder &b, const Group &group, Value item);
  Values multiply(TileBuilder &b, const Group &group, Value row, const Values &firstColumns);
  Value finish(TileBuilder &b, Value sums, const Group &group, Value row, Value firstColumn);
  /// The router's weight for each of the item's rows.
  Value readEarlyWeights(TileBuilder &b, Value row);

  /// The extents of a tile with some of the product's rows and columns.
  std::array<int64_t, 2> shape(int64_t rows, int64_t columns) const {
    return plan.getSwapped() ? std::array{columns, rows} : std::array{rows, columns};
  }

  GroupedMatmulOp op;
  BlocksAttr plan;
  RowSource source;
  Activation activation;
  Value w, offsets, bias, out;
  /// Empty, or the views of `earlyWeightsOf(op)`.
  Values early;
  /// The result's columns in one item, the items across it, and the columns of each tile of sums.
  int64_t width, across, sumColumns;
};

MatmulKernel::MatmulKernel(Host &host, GroupedMatmulOp op, BlocksAttr plan)
    : op(op), plan(plan), source(host, op.getX(), op.getGather(), op.getWeigh()),
      activation(host, op.getActivation(), op.getGate()), w(host.viewOf(op.getW())),
      offsets(host.viewOf(op.getOffsets())), bias(host.viewOf(op.getBias())), out(host.viewOf(op)),
      early(host.viewsOf(earlyWeightsOf(op))), width(plan.getColumns() / (op.getGate() ? 2 : 1)),
      across(llvm::divideCeilSigned(op.getType().getDimSize(1), width)),
      sumColumns(activation.columnsOfEach(width)) {}

Values MatmulKernel::multiply(TileBuilder &b, const Group &group, Value row,
                              const Values &firstColumns) {
  int64_t depth = plan.getDepth();
  bool transposed = op.getTransposed();
  // A row of x reaches only its own row of the product, so those of other groups do no harm.
  Value rows = source.rows(b, group.end);
  Value steps = b.select(b.lt(group.index, 0), 0, b.i32(llvm::divideCeil(op.getDepth(), depth)));
  auto [height, columns] = shape(plan.getRows(), sumColumns);
  Values zeros(firstColumns.size(), b.splat(height, columns, 0, sumType(w)));
  return b.stream(b.named("steps", steps), zeros, [&](Value step, ValueRange sums) {
    Value k = b.named("k", b.mul(step, depth));
    Values next = llvm::map_to_vector(firstColumns, [&](Value column) {
      return b.named("w", transposed ? b.loadTile(w, {group.index, column, k}, sumColumns, depth)
                                     : b.loadTile(w, {group.index, k, column}, depth, sumColumns));
    });
    Value x = b.named("x", b.loadTile(rows, {row, k}, plan.getRows(), depth));
    for (auto [tile, sum] : llvm::zip(next, sums))
      tile = plan.getSwapped() ? b.make<DotOp>(sum.getType(), tile, x, sum, true, !transposed)
                               : b.make<DotOp>(sum.getType(), x, tile, sum, transposed, false);
    return next;
  });
}

Value MatmulKernel::finish(TileBuilder &b, Value sums, const Group &group, Value row,
                           Value firstColumn) {
  if (source.weights) {
    auto [height, columns] = shape(plan.getRows(), 1);
    Value weights = source.weightsOf(b, b.iota(height, columns, row), b.gt(group.index, -1));
    sums = b.map({sums, weights}, [&](Elements x) { return b.mul(x[0], x[1]); });
  }
  if (!bias)
    return sums;
  auto [height, columns] = shape(1, sumColumns);
  TileType type = b.tileType(height, columns, cast<ViewType>(bias.getType()).getElementType());
  Value shift = b.make<LoadOp>(type, bias, Values{group.index, firstColumn}, plan.getSwapped());
  return b.map({sums, b.named("bias", shift)},
               [&](Elements x) { return b.add(x[0], b.cast(x[1], x[0].getType())); });
}

Value MatmulKernel::readEarlyWeights(TileBuilder &b, Value row) {
  auto [height, columns] = shape(plan.getRows(), 1);
  return b.named("weights", b.map(b.iota(height, columns, row), [&](Elements own) {
    Values at = {b.make<ReadOp>(early[1], own[0]), b.make<ReadOp>(early[2], own[0])};
    return b.cast(b.make<ReadOp>(early[0], at), sumType(w));
  }));
}

void MatmulKernel::computeItem(TileBuilder &b, const Group &group, Value item) {
  // The group's items run down each column of a band in turn.
  Value blocks = b.max(b.ceilDiv(b.sub(group.end, group.begin), plan.getRows()), 1);
  Value tallest = b.ceilDiv(blocks, b.ceilDiv(blocks, kMostBandBlocks));
  Value own = b.sub(item, b.mul(group.firstBlock, across));
  Value top = b.mul(b.div(own, b.mul(tallest, across)), tallest);
  Value within = b.sub(own, b.mul(top, across)), height = b.min(tallest, b.sub(blocks, top));
  Value row =
      b.named("row", b.add(group.begin, b.mul(b.add(top, b.rem(within, height)), plan.getRows())));
  Value column = b.named("column", b.mul(b.div(within, height), width));

  // Without groups, the last block starts early, since a tile that reaches past x loads slowly.
  Value firstOwn = offsets ? group.begin : row;
  if (!offsets)
    row = b.min(row, b.max(b.sub(group.end, plan.getRows()), 0));

  b.when(b.lt(group.begin, group.end), [&] {
    Values firstColumns = activation.firstColumns(b, column, op.getType().getDimSize(1));
    // They are read before the dots, which then hide the wait for them.
    Value weights = early.empty() ? nullptr : readEarlyWeights(b, row);
    Values tiles = multiply(b, group, row, firstColumns);
    for (auto [sums, firstColumn] : llvm::zip(tiles, firstColumns))
      sums = finish(b, sums, group, row, firstColumn);
    Value result = activation.apply(b, tiles);
    if (weights) {
      weights = b.map(weights, [&](Elements x) { return earlyFactor(b, x[0]); });
      result = b.map({result, weights}, [&](Elements x) { return b.mul(x[0], x[1]); });
    }
    result = b.convert(result, op.getType().getElementType());
    b.make<StoreOp>(result, b.rows(out, b.i32(0), firstOwn, group.end, nullptr),
                    Values{row, column}, /*column=*/false, plan.getSwapped());
  });
}

void MatmulKernel::launch(Host &host) {
  if (across == 0)
    return;
  // Each group can waste all but one row of a block. The items past the last block do nothing.
  Value rows = host.size(out, 0);
  Value blocks = host.div(
      host.add(rows, (offsets ? countedGroups(op.getExperts()) : 1) * (plan.getRows() - 1)),
      plan.getRows());
  out = host.permute(out, {-1, 0, 1});
  ArgumentList arguments = source.list();
  arguments.append({{"w", &w}, {"offsets", &offsets}, {"bias", &bias}, {"out", &out}});
  arguments.append(activation.list());
  for (auto [name, view] : llvm::zip(std::array{"out_weights", "out_tokens", "out_choices"}, early))
    arguments.emplace_back(name, &view);
  host.launch("matmul_kernel", plan, host.mul(host.min(blocks, rows), across), arguments,
              [&](TileBuilder &b) {
                b.forWork([&](Value item) {
                  Value total = b.dim(out, 1);
                  computeItem(b,
                              offsets ? findGroup(b, offsets, op.getExperts(), total,
                                                  plan.getRows(), b.div(item, across))
                                      : Group{b.i32(0), b.i32(0), total, b.i32(0)},
                              item);
                });
              });
}

void launchFirstThatFits(GroupedMatmulOp op, Host &host, ArrayRef<BlocksAttr> plans) {
  auto launch = [&] { MatmulKernel(host, op, plans[0]).launch(host); };
  if (plans.size() == 1)
    return launch();
  host.when(host.le(host.size(host.viewOf(op), 0), plans[0].getUpTo()), launch,
            [&] { launchFirstThatFits(op, host, plans.drop_front()); });
}

} // namespace

void lower(GroupedMatmulOp op, Host &host) {
  host.requireSize(host.viewOf(op.getOffsets()), 0, host.i64(op.getExperts() + 1),
                   "(C3) offsets has {} entries, but w's experts need {}");
  launchFirstThatFits(op, host, op.getPlans());
}

} // namespace raddle

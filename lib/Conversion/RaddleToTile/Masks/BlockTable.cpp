#include "Conversion/RaddleToTile/Masks/BlockTable.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

/// A work item clears one row of the table, and then marks the blocks of that row's lists.
static void buildTable(TileBuilder &b, Value table, ValueRange counts, ValueRange indices) {
  b.forWork([&](Value item) {
    Value matrix = b.div(item, b.dim(table, 2));
    Values row = {b.named("batch", b.div(matrix, b.dim(table, 1))),
                  b.named("head", b.rem(matrix, b.dim(table, 1))),
                  b.named("row", b.rem(item, b.dim(table, 2)))};
    auto at = [&](Value column) { return Values{row[0], row[1], row[2], column}; };
    Values lengths;
    for (auto [count, list] : llvm::zip(counts, indices))
      lengths.push_back(count
                            ? b.narrow(b.clamp(b.readIndex(count, row), 0, b.wide(b.dim(list, 3))))
                            : b.dim(list, 3));
    b.forSteps(b.dim(table, 3), [&](Value column) {
      b.make<WriteOp>(b.constant(b.getI1Type(), 0), table, at(column));
    });
    // One scan takes all the lists, so that their reads are in flight together.
    Value longest = b.i32(0);
    for (Value length : lengths)
      longest = b.max(longest, length);
    b.forSteps(longest, [&](Value entry) {
      Values blocks;
      for (auto [length, list] : llvm::zip(lengths, indices))
        blocks.push_back(b.select(b.lt(entry, length),
                                  b.narrow(b.clamp(b.readIndex(list, at(entry)), -1, INT32_MAX)),
                                  -1));
      for (Value block : blocks)
        b.make<WriteOp>(b.constant(b.getI1Type(), 1), table, at(block));
    });
  });
}

void launchBlockTable(Host &host, Value table, Values counts, Values indices) {
  Value matrices = host.min(host.mul(host.size(table, 0), host.size(table, 1)), INT32_MAX);
  Value items = host.mul(matrices, host.size(table, 2));
  ArgumentList arguments = {{"table", &table}};
  for (Value &list : llvm::concat<Value>(counts, indices))
    arguments.emplace_back("list", &list);
  host.launch("block_table_kernel", nullptr, items, arguments,
              [&](TileBuilder &b) { buildTable(b, table, counts, indices); });
}

void lower(BlockTableOp op, Host &host) {
  Value table = host.viewOf(op.getTable());
  Values counts = host.viewsOf(op.getCounts()), indices = host.viewsOf(op.getIndices());
  host.requireSize(table, 3, host.viewOf(op.getColumns()),
                   "(C2) the table has {} columns, but columns is {}");
  for (Value list : llvm::concat<Value>(counts, indices))
    for (int64_t axis : llvm::seq(3))
      host.requireSize(list, axis, host.size(table, axis),
                       "(C2) a list of blocks has a size of {} where the table has {}");
  launchBlockTable(host, table, counts, indices);
}

} // namespace raddle

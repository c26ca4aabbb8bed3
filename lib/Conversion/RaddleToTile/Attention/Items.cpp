#include "Conversion/RaddleToTile/Attention/Items.h"

using namespace mlir;

namespace raddle {

static Item locateTiled(const Kernel &kernel, Value number) {
  TileBuilder &b = kernel.b;
  const AttentionArguments &in = kernel.in;
  const AttentionProblem &problem = kernel.problem;
  int64_t heads = std::max<int64_t>(problem.queryHeads, 1);
  Value blocks = in.even.blocks, group = in.even.group;
  Value lq = b.dim(in.q.first(), kRow), lastRow = endOfTiles(b, problem, kernel.rows, lq);
  // A listed run of blocks is laid out like a batch of its one sequence.
  std::optional<TiledEntry> entry;
  if (in.work.entries) {
    entry =
        TiledEntry::from(readEntry(b, in.work, b.div(number, heads), TiledEntry::kWords, nullptr));
    number = b.add(b.mul(entry->index, heads), b.rem(number, heads));
    blocks = entry->blocks;
    group = entry->group;
    lq = entry->rows.count;
    lastRow =
        b.sub(endOfTiles(b, problem, kernel.rows, lq), b.mul(entry->blocksAfter, kernel.rows));
  }
  Item item;
  Value flatHead;
  if (!problem.uneven()) {
    flatHead = b.div(number, blocks);
    item.row = b.mul(b.rem(number, blocks), kernel.rows);
  } else {
    // Later rows see more keys, so they go first. Counting from the last item puts the short
    // group of heads first.
    Value allHeads = b.mul(b.dim(in.q.first(), kBatch), heads);
    Value remaining = b.sub(b.sub(b.mul(allHeads, blocks), 1), number);
    Value groupItems = b.mul(group, blocks);
    Value firstHead = b.mul(b.div(remaining, groupItems), group);
    Value inGroup = b.rem(remaining, groupItems);
    Value groupHeads = b.min(group, b.sub(allHeads, firstHead));
    flatHead = b.add(firstHead, b.rem(inGroup, groupHeads));
    item.row = b.sub(lastRow, b.mul(b.sub(blocks, b.div(inGroup, groupHeads)), kernel.rows));
  }
  b.named("row", item.row);
  item.head = b.named("head", entry ? flatHead : b.rem(flatHead, heads));
  item.kvHead = b.named("kv_head", b.div(item.head, problem.headsPerKVHead()));
  item.sequence = entry ? entry->rows : Rows{b.div(flatHead, heads), b.i32(0), lq};
  return item;
}

static Item locateSplit(const Kernel &kernel, Value number) {
  TileBuilder &b = kernel.b;
  const AttentionArguments &in = kernel.in;
  const AttentionProblem &problem = kernel.problem;
  int64_t kvHeads = std::max<int64_t>(problem.kvHeads, 1);
  Item item;
  item.fold = problem.headsPerKVHead();
  // Items that run together read the same slots of each head, which are often adjacent.
  item.kvHead = b.named("kv_head", b.rem(number, kvHeads));
  item.head = b.named("head", b.mul(item.kvHead, item.fold));
  number = b.div(number, kvHeads);
  auto even = [&] {
    Value partitions = in.even.partitions, each = b.mul(in.even.blocks, partitions);
    Value batch = b.div(number, each), lq = b.dim(in.q.first(), kRow);
    return SplitEntry{.rows = {batch, b.i32(0), lq},
                      .index = b.rem(number, each),
                      .partitions = partitions,
                      .cuts = {b.i32(0), b.i32(0)},
                      .firstPartial = b.mul(b.mul(batch, b.mul(lq, item.fold)), partitions)}
        .words();
  };
  auto entry =
      SplitEntry::from(readEntry(b, in.work, number, SplitEntry::kWords,
                                 in.even.partitions ? function_ref<Values()>(even) : nullptr));
  item.sequence =
      problem.ragged ? entry.rows : Rows{entry.rows.batch, b.i32(0), b.dim(in.q.first(), kRow)};
  Value blocks = b.ceilDiv(b.mul(item.sequence.count, item.fold), kernel.rows);
  item.row = b.named("row", b.mul(b.rem(entry.index, blocks), kernel.rows));
  Value part = b.div(entry.index, blocks);
  // The last partitions are the widest, so they go first.
  if (problem.allQueries)
    part = b.sub(b.sub(entry.partitions, 1), part);
  item.partition = {b.named("part", part), entry.partitions, entry.cuts, entry.firstPartial};
  return item;
}

static Item locateListed(const Kernel &kernel, const Listing &listing, Value number) {
  TileBuilder &b = kernel.b;
  const AttentionArguments &in = kernel.in;
  auto next = [&](Term count) { return b.takeCoordinate(number, count); };
  Item item;
  item.fold = listing.fold;
  // Items that run together read the same keys.
  item.row = b.named("row", b.mul(next(std::max<int64_t>(listing.rowBlocks, 1)), kernel.rows));
  Value group = next(listing.groups), parts = in.even.partitions;
  Value part = parts ? b.named("part", next(parts)) : nullptr, token = b.named("token", number);
  item.head = b.named("head", b.mul(group, item.fold));
  int64_t kvFold = kernel.problem.headsPerKVHead(),
          lists = std::max<int64_t>(listing.list.heads, 1);
  item.kvHead = b.named("kv_head", b.div(item.head, kvFold));
  if (parts)
    item.partition = {
        part, parts, {}, b.mul(b.add(b.mul(token, kvFold), b.rem(item.head, kvFold)), parts)};

  Value list = b.named("list", b.add(b.mul(token, lists), b.div(group, listing.groups / lists)));
  auto header = [&](ListField field) -> Value {
    return b.make<tile::ReadOp>(in.lists.headers, Values{list, b.i32(static_cast<int64_t>(field))});
  };
  Token own = kernel.problem.ragged
                  ? Token{{header(kListBatch), header(kListFirstRow), header(kListRows)}, nullptr}
                  : findToken(b, nullptr, b.dim(in.q.first(), kRow), token);
  own.query = own.query ? own.query : b.sub(token, own.rows.first);
  item.listed = {own, list, b.named("listed", header(kListLength))};
  item.sequence = {own.rows.batch, b.add(own.rows.first, own.query), b.i32(1)};
  return item;
}

Item locate(const Kernel &kernel, Value block, Value channel) {
  Item item = kernel.listing                     ? locateListed(kernel, *kernel.listing, block)
              : kernel.kind == KernelKind::Split ? locateSplit(kernel, block)
                                                 : locateTiled(kernel, block);
  kernel.b.named("batch", item.sequence.batch);
  kernel.b.named("lq", item.sequence.count);
  item.channel = channel;
  return item;
}

Values Place::at(Value column) const {
  Values indices = row;
  indices.push_back(column);
  return indices;
}

Place Item::placeIn(const Kernel &kernel, Value view, bool bounded) const {
  TileBuilder &b = kernel.b;
  bool ragged = kernel.problem.ragged;
  Values at = {ragged ? b.i32(0) : sequence.batch, head};
  Value first = b.mul(sequence.first, fold);
  if (fold > 1 || (bounded && (ragged || listed))) {
    view = b.rows(view, at, first, b.add(first, b.mul(sequence.count, fold)), nullptr, fold);
    at.clear();
  }
  at.push_back(b.add(first, row));
  return {view, at};
}

} // namespace raddle

#include "Conversion/RaddleToTile/Gradient/Blocks.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {

constexpr int64_t kBlockWords = 7;

Block Block::read(TileBuilder &b, Value list, Value number) {
  int64_t word = 0;
  auto next = [&](StringRef name) {
    return b.named(name, b.make<ReadOp>(list, Values{number, b.i32(word++)}));
  };
  return {{next("batch"), next("first_row"), next("lq")},
          next("own"),
          next("end"),
          next("first_met"),
          next("mets")};
}

static void write(TileBuilder &b, const Block &block, Value list, Value number) {
  const Rows &rows = block.rows;
  for (auto [word, value] : llvm::enumerate(Values{rows.batch, rows.first, rows.count, block.own,
                                                   block.end, block.firstMet, block.mets}))
    b.make<WriteOp>(value, list, Values{number, b.i32(word)});
}

/// `step` is that of `scanOffsets`.
static Value firstRaggedBlock(TileBuilder &b, Value first, Value step, int64_t height) {
  return b.add(b.div(first, height), step);
}

Value firstQueryBlockOf(TileBuilder &b, const Arguments &in, const Rows &rows, int64_t height) {
  return in.qOffsets ? firstRaggedBlock(b, rows.first, b.add(rows.batch, 1), height)
                     : b.mul(rows.batch, b.ceilDiv(b.dim(in.q, kRow), height));
}

Value firstKeyBlockOf(TileBuilder &b, const Arguments &in, const Sequence &sequence,
                      int64_t height) {
  Value batch = sequence.rows.batch;
  return in.kvOffsets ? firstRaggedBlock(b, sequence.firstSlot, b.add(batch, 1), height)
                      : b.mul(batch, b.ceilDiv(in.capacity, height));
}

Value firstCutOf(TileBuilder &b, const Arguments &in, const Sequence &sequence) {
  return in.kvOffsets ? sequence.firstSlot : b.i32(0);
}

static std::pair<Value, Value> slotsSeenBy(TileBuilder &b, const Sequence &sequence, const Cut &cut,
                                           Value query) {
  return sequence.keysOf(b, query, b.min(b.add(query, cut.queries()), sequence.rows.count));
}

std::pair<Value, Value> keysMetBy(TileBuilder &b, const Arguments &in, const Sequence &sequence,
                                  const Cut &cut, Value query) {
  auto [begin, end] = slotsSeenBy(b, sequence, cut, query);
  Value base = firstCutOf(b, in, sequence), first = b.div(b.sub(begin, base), cut.keys());
  return {first, b.sub(b.ceilDiv(b.sub(end, base), cut.keys()), first)};
}

/// The inverse of `keysMetBy`. Both ends of the keys that a block of queries sees rise with it.
static std::pair<Value, Value> queriesMetBy(TileBuilder &b, const Sequence &sequence,
                                            const Cut &cut, Value slot) {
  Values counts = b.scan(b.ceilDiv(sequence.rows.count, cut.queries()), [&](Value i) -> Values {
    auto [begin, end] = slotsSeenBy(b, sequence, cut, b.mul(i, cut.queries()));
    return {b.soFar(Combiner::Sum, b.narrow(b.le(end, slot))),
            b.soFar(Combiner::Sum, b.narrow(b.lt(begin, b.add(slot, cut.keys()))))};
  });
  return {counts[0], b.max(b.sub(counts[1], counts[0]), 0)};
}

/// The rows of the sequence that has block `number`, and the block's first row among them. There
/// are `total` rows in each sequence, or with `offsets` in all. A gap has none.
static std::pair<Rows, Value> findBlock(TileBuilder &b, Value offsets, Value total, int64_t height,
                                        Value number, Fault fault) {
  if (!offsets) {
    Value each = b.ceilDiv(total, height);
    return {{b.div(number, each), b.i32(0), total}, b.mul(b.rem(number, each), height)};
  }
  Values found = b.scan(b.add(b.dim(offsets, 0), 1), [&](Value step) -> Values {
    Rows rows = scanOffsets(b, offsets, step, total, fault);
    Value index = b.sub(number, firstRaggedBlock(b, rows.first, step, height));
    Value owns = b.within(index, b.ceilDiv(rows.count, height));
    return llvm::map_to_vector(
        Values{b.sub(rows.batch, kNoSequence), rows.first, rows.count, index},
        [&](Value field) { return b.soFar(Combiner::Max, b.select(owns, field, 0)); });
  });
  return {{b.add(found[0], kNoSequence), found[1], found[2]}, b.mul(found[3], height)};
}

static Block queryBlock(TileBuilder &b, AttentionGradOp op, const Arguments &in, const Cut &cut,
                        Value number) {
  auto [rows, own] =
      findBlock(b, in.qOffsets, b.dim(in.q, kRow), cut.own, number, Fault::QueryOffsets);
  auto [first, count] = keysMetBy(b, in, Sequence(b, op, in, rows), cut, own);
  return {rows, own, rows.count, first, count};
}

static Block keyBlock(TileBuilder &b, AttentionGradOp op, const Arguments &in, const Cut &cut,
                      Value number) {
  auto [keys, own] = findBlock(b, in.kvOffsets, in.capacity, cut.own, number, Fault::KeyOffsets);
  Value batch = keys.batch, total = b.dim(in.q, kRow), slot = b.add(keys.first, own);
  Rows rows = {batch, b.i32(0), b.select(b.lt(batch, 0), 0, total)};
  if (in.qOffsets) {
    rows = findSequence(b, in.qOffsets, total,
                        [&](const Rows &each) { return b.eq(each.batch, batch); });
    rows.batch = batch;
  }
  auto [first, count] = queriesMetBy(b, Sequence(b, op, in, rows), cut, slot);
  return {rows, slot, b.add(keys.first, keys.count), first, count};
}

BlockList listBlocks(Call &call, const Cut &cut) {
  Host &host = call.host;
  const CallSizes<Value> &sizes = call.batch.sizes;
  Value total = cut.byKeys() ? sizes.capacity : sizes.queries;
  Value count = (cut.byKeys() ? call.in.kvOffsets : call.in.qOffsets)
                    ? host.add(host.div(total, cut.own), host.add(sizes.sequences, 2))
                    : host.mul(sizes.sequences, host.ceilDiv(total, cut.own));
  BlockList list = {
      call.scratch("blocks", {ShapedType::kDynamic, kBlockWords}, host.getI32Type(), {count}),
      call.scratch("queue", 2, host.getI32Type(), {})};

  Arguments in;
  static_cast<SequenceArguments &>(in) = call.in;
  in.q = call.in.q;
  in.qOffsets = call.in.qOffsets;
  BlockList own = list;
  ArgumentList arguments = in.list();
  arguments.append({{"blocks", &own.blocks}, {"queue", &own.queue}});
  host.launch("blocks_kernel", nullptr, count, arguments, [&](TileBuilder &b) {
    b.forWork([&](Value number) {
      write(b, (cut.byKeys() ? keyBlock : queryBlock)(b, call.op, in, cut, number), own.blocks,
            number);
      b.when(b.eq(number, 0), [&] {
        b.make<WriteOp>(b.i32(INT32_MAX), own.queue, b.i32(0));
        b.make<WriteOp>(b.i32(0), own.queue, b.i32(1));
      });
    });
  });
  return list;
}

} // namespace raddle::gradient

// The copy_kv op.
#include "Conversion/RaddleToTile/Quantized/Writer.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

constexpr int64_t kCopyRows = 64, kCopyColumns = 64;

static void copyPlain(TileBuilder &b, Value past, Value present, const Values &matrix, Value row,
                      Value length) {
  Value steps = b.select(b.lt(row, length), b.ceilDiv(b.dim(past, kChannel), kCopyColumns), 0);
  auto live = [&](Value cache) { return b.rows(cache, matrix, b.i32(0), length, nullptr); };
  b.stream(steps, {}, [&](Value step, ValueRange) {
    Values at = {row, b.mul(step, kCopyColumns)};
    b.storeTile(b.loadTile(live(past), at, kCopyRows, kCopyColumns), live(present), at);
    return Values();
  });
}

static void copyParts(TileBuilder &b, const Stored &past, const Stored &present,
                      const Values &matrix, Value row, Value length) {
  b.when(b.lt(row, length), [&] {
    for (const Part &part : present.parts)
      Writer(part).writeAll(
          b, {matrix[0], matrix[1], row}, length, [&](Value first, int64_t columns) {
            return past.loadValues(b, {matrix[0], matrix[1], row, first}, kWarpRows, columns);
          });
  });
}

static int64_t rowsOfItem(const Stored &past, const Stored &present) {
  return past.isPlain() && present.isPlain() ? kCopyRows : kWarpRows;
}

static void buildCopy(TileBuilder &b, const Stored &past, const Stored &present, Value lengths,
                      Value capacity, Value blocks) {
  b.forWork([&](Value item) {
    Value flatHead = b.div(item, blocks), heads = b.dim(past.first(), kHead);
    Values matrix = {b.named("batch", b.div(flatHead, heads)),
                     b.named("head", b.rem(flatHead, heads))};
    Value row = b.named("row", b.mul(b.rem(item, blocks), rowsOfItem(past, present)));
    Value given = b.readIndex(lengths, matrix[0]),
          valid = b.within(given, b.add(b.wide(capacity), 1));
    b.make<FaultOp>(Fault::CopyLength, matrix[0], b.eq(valid, 0));
    Value length = b.named("length", b.select(valid, b.narrow(given), 0));
    if (past.isPlain() && present.isPlain())
      copyPlain(b, past.first(), present.first(), matrix, row, length);
    else
      copyParts(b, past, present, matrix, row, length);
  });
}

void lower(CopyOp op, Host &host) {
  Stored past(host, op.getPast()), present(host, op.getPresent());
  Value lengths = host.viewOf(op.getLengths()), batch = host.size(past.first(), kBatch);
  host.requireSize(present.first(), kBatch, batch,
                   "(C1) present has batch size {}, but past has {}");
  host.requireSize(lengths, 0, batch, "(C3) lengths has {} entries, but past has batch size {}");
  Value capacity = host.min(host.dim(past.first(), kRow), host.dim(present.first(), kRow));
  // Even without slots, each length is checked.
  Value blocks = host.max(host.ceilDiv(capacity, rowsOfItem(past, present)), 1);
  Value items = host.mul(host.mul(batch, host.size(past.first(), kHead)), host.wide(blocks));
  ArgumentList arguments = past.list("past");
  arguments.append(present.list("present"));
  arguments.append({{"lengths", &lengths}, {"capacity", &capacity}, {"blocks", &blocks}});
  host.launch("copy_kernel", nullptr, items, arguments,
              [&](TileBuilder &b) { buildCopy(b, past, present, lengths, capacity, blocks); });
}

} // namespace raddle

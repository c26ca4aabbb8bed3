// The copy_kv op.
#include "Conversion/RaddleToTile/Host.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

constexpr int64_t kCopyRows = 64, kCopyColumns = 64;

static void buildCopy(TileBuilder &b, Value past, Value present, Value lengths, Value capacity,
                      Value blocks) {
  b.forWork([&](Value item) {
    Value flatHead = b.div(item, blocks), heads = b.dim(past, kHead);
    Values matrix = {b.named("batch", b.div(flatHead, heads)),
                     b.named("head", b.rem(flatHead, heads))};
    Value row = b.named("row", b.mul(b.rem(item, blocks), kCopyRows));
    Value given = b.readIndex(lengths, matrix[0]),
          valid = b.within(given, b.add(b.wide(capacity), 1));
    b.make<FaultOp>(Fault::CopyLength, matrix[0], b.eq(valid, 0));
    Value length = b.named("length", b.select(valid, b.narrow(given), 0));
    Value steps = b.select(b.lt(row, length), b.ceilDiv(b.dim(past, kChannel), kCopyColumns), 0);
    auto live = [&](Value cache) { return b.rows(cache, matrix, b.i32(0), length, nullptr); };
    b.stream(steps, {}, [&](Value step, ValueRange) {
      Values at = {row, b.mul(step, kCopyColumns)};
      b.storeTile(b.loadTile(live(past), at, kCopyRows, kCopyColumns), live(present), at);
      return Values();
    });
  });
}

void lower(CopyOp op, Host &host) {
  Value past = host.viewOf(op.getPast()), present = host.viewOf(op.getPresent()),
        lengths = host.viewOf(op.getLengths());
  Value batch = host.size(past, kBatch);
  host.requireSize(present, kBatch, batch, "(C1) present has batch size {}, but past has {}");
  host.requireSize(lengths, 0, batch, "(C3) lengths has {} entries, but past has batch size {}");
  Value capacity = host.min(host.dim(past, kRow), host.dim(present, kRow));
  // Even without slots, each length is checked.
  Value blocks = host.max(host.ceilDiv(capacity, kCopyRows), 1);
  Value items = host.mul(host.mul(batch, host.size(past, kHead)), host.wide(blocks));
  host.launch("copy_kernel", nullptr, items,
              {{"past", &past},
               {"present", &present},
               {"lengths", &lengths},
               {"capacity", &capacity},
               {"blocks", &blocks}},
              [&](TileBuilder &b) { buildCopy(b, past, present, lengths, capacity, blocks); });
}

} // namespace raddle

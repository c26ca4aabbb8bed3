// The copy_slots op. A slot may be both a source and a destination, so one launch gathers the
// sources in scratch, and another scatters them.
#include "Conversion/RaddleToTile/Host.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

constexpr int64_t kColumns = 64;

/// An entry names one slot's matrix of heads by channels, or a page's matrix of slots by channels
/// for each head. `cache` has those matrices as its last two axes, and so has `staged`.
static void move(Host &host, CopySlotsOp op, Value cache, Value staged, bool gathers) {
  Value sources = host.viewOf(op.getSources()), destinations = host.viewOf(op.getDestinations());
  int64_t across = llvm::divideCeilSigned(op.getCache().getType().getDimSize(kChannel), kColumns);
  // Each entry is checked, even if the cache is empty.
  auto blocksOf = [&](TileBuilder &b) { return b.max(b.ceilDiv(b.dim(staged, 2), kWarpRows), 1); };
  auto matricesOf = [&](TileBuilder &b) { return b.max(b.dim(staged, 1), 1); };
  Value items = host.mul(host.mul(host.size(staged, 0), host.wide(matricesOf(host))),
                         host.wide(blocksOf(host)));
  auto copy = [&](TileBuilder &b, Value item) {
    Value row = b.named("row", b.mul(b.takeCoordinate(item, blocksOf(b)), kWarpRows));
    Value matrix = b.named("matrix", b.takeCoordinate(item, matricesOf(b)));
    Value from = b.readIndex(sources, item), to = b.readIndex(destinations, item);
    Value each = op.getPages() ? b.i64(1) : b.wide(b.dim(cache, 1));
    Value wanted = b.le(b.i64(0), b.min(from, to)),
          inside = b.lt(b.max(from, to), b.mul(b.wide(b.dim(cache, 0)), each));
    b.make<FaultOp>(Fault::Slot, item, b.bitAnd(wanted, b.eq(inside, 0)));
    Value valid = b.bitAnd(wanted, inside), own = b.select(valid, gathers ? from : to, 0);
    Value page = b.narrow(b.div(own, b.max(each, 1))),
          within = op.getPages() ? matrix : b.narrow(b.rem(own, b.max(each, 1)));
    b.stream(b.select(valid, b.i32(across), 0), {}, [&](Value step, ValueRange) {
      Value column = b.mul(step, kColumns);
      Values inCache = {page, within, row, column}, inStaged = {item, matrix, row, column};
      if (gathers)
        b.storeTile(b.loadTile(cache, inCache, kWarpRows, kColumns), staged, inStaged);
      else
        b.storeTile(b.loadTile(staged, inStaged, kWarpRows, kColumns), cache, inCache);
      return Values();
    });
  };
  host.launch(gathers ? "gather_slots_kernel" : "scatter_slots_kernel", nullptr, items,
              {{"cache", &cache},
               {"staged", &staged},
               {"sources", &sources},
               {"destinations", &destinations}},
              [&](TileBuilder &b) { b.forWork([&](Value item) { copy(b, item); }); });
}

void lower(CopySlotsOp op, Host &host) {
  Value cache = host.viewOf(op.getCache()), count = host.size(host.viewOf(op.getSources()), 0);
  host.requireSize(host.viewOf(op.getDestinations()), 0, count,
                   "(C2) destinations has {} entries, but sources has {}");
  if (!op.getPages())
    cache = host.permute(cache, {kBatch, kRow, kHead, kChannel});
  auto type = cast<ViewType>(cache.getType());
  constexpr int64_t kDynamic = ShapedType::kDynamic;
  Value staged = host.scratch(
      "staged", {kDynamic, kDynamic, kDynamic, type.getShape().back()}, type.getElementType(),
      {count, op.getPages() ? host.size(cache, 1) : host.i64(1), host.size(cache, 2)});
  for (bool gathers : {true, false})
    move(host, op, cache, staged, gathers);
}

} // namespace raddle

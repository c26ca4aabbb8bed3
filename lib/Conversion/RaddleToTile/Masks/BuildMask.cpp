// The build_mask op.
#include "Conversion/RaddleToTile/Host.h"
#include "Conversion/RaddleToTile/Masks/FormulaEmitter.h"

#include <limits>

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

constexpr int64_t kMaskColumns = 128;

static void buildMask(TileBuilder &b, const Formula &mask, Value out, Value origin,
                      ValueRange tables) {
  constexpr double kHidden = -std::numeric_limits<double>::infinity();
  FormulaEmitter emitter(b, mask, tables);
  auto variables = [&](Value query, Value key) {
    Variables all;
    all[Formula::kP] = b.add(origin, query);
    all[Formula::kJ] = key;
    return all;
  };
  b.forWork([&](Value item) {
    Value across = b.ceilDiv(b.dim(out, 1), kMaskColumns);
    Values at = {b.named("row", b.mul(b.div(item, across), kWarpRows)),
                 b.named("key", b.mul(b.rem(item, across), kMaskColumns))};
    Bounds seen =
        emitter.over(mask.result, variables(at[0], at[1]),
                     variables(b.add(at[0], kWarpRows - 1), b.add(at[1], kMaskColumns - 1)));
    auto fill = [&] {
      b.storeTile(b.make<SplatOp>(b.tileType(kWarpRows, kMaskColumns, b.getF32Type()),
                                  b.select(seen.low, b.f32(0), kHidden)),
                  out, at);
    };
    b.when(b.eq(seen.low, seen.high), fill, [&] {
      b.storeTile(b.map({b.iota(kWarpRows, 1, at[0]), b.iota(1, kMaskColumns, at[1])},
                        [&](TileBuilder::Elements x) {
                          return b.select(emitter.at(mask.result, variables(x[0], x[1])), b.f32(0),
                                          kHidden);
                        }),
                  out, at);
    });
  });
}

void lower(BuildMaskOp op, Host &host) {
  Value out = host.viewOf(op.getOut()), lq = host.viewOf(op.getLq()), lk = host.viewOf(op.getLk());
  host.requireSize(out, 0, lq, "(C1) the mask has {} rows, but lq is {}");
  host.requireSize(out, 1, lk, "(C1) the mask has {} columns, but lk is {}");
  Value origin = op.getQStart() ? host.viewOf(op.getQStart()) : host.sub(lk, lq);
  host.make<RequireOp>(host.eq(host.clamp(origin, -kMostOrigin, kMostOrigin), origin),
                       "q_start is {}, but a built mask takes at most 2^29 in magnitude", origin);
  origin = host.narrow(origin);
  Formula mask = Formula::ofMask(op.getMask(), op.getContext());
  Values tables = host.viewsOf(mask.tables);
  ArgumentList arguments = {{"out", &out}, {"origin", &origin}};
  for (Value &table : tables)
    arguments.emplace_back("table", &table);
  Value items = host.mul(host.ceilDiv(host.size(out, 0), kWarpRows),
                         host.ceilDiv(host.size(out, 1), kMaskColumns));
  host.launch("mask_kernel", nullptr, items, arguments,
              [&](TileBuilder &b) { buildMask(b, mask, out, origin, tables); });
}

} // namespace raddle

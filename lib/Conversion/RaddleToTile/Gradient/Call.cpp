#include "Conversion/RaddleToTile/Gradient/Call.h"

#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::gradient {

ArgumentList Arguments::list() {
  ArgumentList all = {{"q", &q},         {"k", &k},           {"v", &v},
                      {"d_out", &dOut},  {"terms", &terms},   {"q_offsets", &qOffsets},
                      {"scale", &scale}, {"factor", &factor}, {"softcap", &softcap}};
  all.append(SequenceArguments::list());
  all.append(dropout.list());
  for (Value &each : llvm::concat<Value>(maskTables, scoreTables))
    all.emplace_back("table", &each);
  return all;
}

int64_t queryHeadsOf(AttentionGradOp op) { return sizesOf(op.getQ())[kHead]; }
int64_t kvHeadsOf(AttentionGradOp op) { return sizesOf(op.getK())[kHead]; }
int64_t foldOf(AttentionGradOp op) {
  return std::max<int64_t>(queryHeadsOf(op) / std::max<int64_t>(kvHeadsOf(op), 1), 1);
}

static bool has16Bits(AttentionGradOp op) {
  return getElementTypeOrSelf(op.getQ()).getIntOrFloatBitWidth() == 16;
}

bool startsWithDelta(AttentionGradOp op) { return has16Bits(op) && op.getDropout().empty(); }

/// The scores' dot then starts late, which only long steps gain by.
bool startsWithShift(AttentionGradOp op) {
  return has16Bits(op) && !op.getSoftcap() && !changesScores(op) && termRowsOf(op) > 64;
}

Value countTiles(Host &b, Value view, int64_t rows, int64_t columns) {
  return b.mul(
      b.mul(b.size(view, kBatch), b.size(view, kHead)),
      b.mul(b.ceilDiv(b.size(view, kRow), rows), b.ceilDiv(b.size(view, kChannel), columns)));
}

Values placeOfTile(TileBuilder &b, Value view, int64_t rows, int64_t columns, Value number) {
  Value column =
      b.mul(b.takeCoordinate(number, b.ceilDiv(b.dim(view, kChannel), columns)), columns);
  Value row = b.mul(b.takeCoordinate(number, b.ceilDiv(b.dim(view, kRow), rows)), rows);
  Value head = b.takeCoordinate(number, b.dim(view, kHead));
  return {number, head, row, column};
}

static void checkSizes(AttentionGradOp op, Host &b) {
  auto requireLike = [&](StringRef constraint, StringRef name, Value array, StringRef otherName,
                         Value other, int64_t axes) {
    for (int64_t axis = 0; array && axis < axes; ++axis)
      b.requireSize(b.viewOf(array), axis, b.size(b.viewOf(other), axis),
                    (constraint + name + " has a size of {} along axis " + Twine(axis) + ", but " +
                     otherName + " has {}")
                        .str());
  };
  int64_t rowAxes = op.getQ().getType().getRank() - 1;
  requireLike("(C1) ", "out", op.getOut(), "q", op.getQ(), rowAxes);
  requireLike("(C1) ", "d_out", op.getDOut(), "q", op.getQ(), rowAxes);
  requireLike("(C2) ", "lse", op.getLse(), "q", op.getQ(), rowAxes);
  requireLike("(C2) ", "d_lse", op.getDLse(), "q", op.getQ(), rowAxes);
  requireLike("(C5) ", "v", op.getV(), "k", op.getK(), isRagged(op.getK()) ? 2 : 3);
  b.requireSize(b.viewOf(op.getSinks()), 0, b.i64(queryHeadsOf(op)),
                "(C5) sinks has {} entries, but q has {} heads");
}

/// A copy of k or v with 0 in the place of whatever is not finite.
static Value finiteCopyOf(Call &call, Value array) {
  constexpr int64_t kAny = ShapedType::kDynamic, kColumns = 64;
  Host &host = call.host;
  auto type = cast<ViewType>(array.getType());
  Value copy =
      call.scratch("finite", {kAny, type.getShape()[kHead], kAny, type.getShape()[kChannel]},
                   type.getElementType(), {host.size(array, kBatch), host.size(array, kRow)});
  Value to = copy;
  auto work = [&](TileBuilder &b, Value item) {
    Values at = placeOfTile(b, to, kWarpRows, kColumns, item);
    Value tile = b.convert(b.loadTile(array, at, kWarpRows, kColumns), sumType(array));
    b.storeTile(
        b.map(tile,
              [&](ValueRange x) { return b.select(b.eq(b.sub(x[0], x[0]), 0.0), x[0], 0.0); }),
        to, at);
  };
  host.launch("finite_kernel", host.claiming(), countTiles(host, copy, kWarpRows, kColumns),
              {{"from", &array}, {"to", &to}},
              [&](TileBuilder &b) { b.forWork([&](Value item) { work(b, item); }); });
  return copy;
}

Call::Call(AttentionGradOp op, Host &host)
    : op(op), host(host), batch(host, op, host.rowsOf(op.getQ()), host.rowsOf(op.getK())),
      taken(batch.tableScratch) {
  checkSizes(op, host);
  static_cast<SequenceArguments &>(in) = batch.arguments;
  in.q = host.rowsOf(op.getQ());
  in.k = host.rowsOf(op.getK());
  in.v = host.rowsOf(op.getV());
  // The keys that no list names may hold anything, but here they are multiplied with the others.
  if (!Sequences(op).selects().empty()) {
    in.k = finiteCopyOf(*this, in.k);
    in.v = finiteCopyOf(*this, in.v);
  }
  in.dOut = host.rowsOf(op.getDOut());
  in.qOffsets = batch.qOffsets;
  in.scale = checkedScale(host, op.getScale(), sumType(in.q), sizesOf(op.getQ())[kChannel]);
  in.softcap = host.viewOf(op.getSoftcap());
  in.factor = checkedFactor(host, in.scale, in.softcap);
  // The shift is then divided by it. So small a factor leaves nothing of the products either way.
  constexpr double kLeastFactor = 1e-20;
  if (startsWithShift(op))
    in.factor = host.select(host.lt(host.make<math::AbsFOp>(in.factor), kLeastFactor), kLeastFactor,
                            in.factor);
  in.dropout = Dropout(host, op.getDropout());
  in.maskTables = batch.maskTables;
  in.scoreTables = host.viewsOf(Formula::ofScore(op).tables);
}

Value Call::scratch(StringRef name, ArrayRef<int64_t> shape, Type element, const Values &sizes,
                    bool aligned) {
  constexpr int64_t kMostPadding = 256;
  Emitter &m = host;
  Value count = host.i64(1);
  const auto *given = sizes.begin();
  for (int64_t size : shape)
    count = host.mul(count, ShapedType::isDynamic(size) ? *given++ : host.i64(size));
  taken.take(m, count, element.getIntOrFloatBitWidth() / 8);
  taken.take(m, host.i64(1), aligned ? kMostPadding : 0);
  return host.scratch(name, shape, element, sizes, aligned);
}

Value Call::gradientOf(StringRef name) const {
  return host.rowsOf(AttentionGradOp(op).gradientOf(name));
}

} // namespace raddle::gradient

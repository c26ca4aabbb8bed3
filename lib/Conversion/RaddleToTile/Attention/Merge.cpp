// The merge op: a weighted mean of whole arrays.
#include "Conversion/RaddleToTile/Host.h"
#include "mlir/Dialect/Math/IR/Math.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {
namespace {

using Elements = TileBuilder::Elements;

/// One launch takes this many parts, which fit a GPU kernel's arguments and its registers.
constexpr size_t kMostParts = 8;
constexpr int64_t kColumns = 64;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

/// `[B,H,L,D]` and `[B,H,L,1]`.
struct Partial {
  Value out, lse;
};

void buildMerge(TileBuilder &b, ArrayRef<Partial> parts, Partial result) {
  b.forWork([&](Value item) {
    Value blocks = b.ceilDiv(b.dim(result.out, kRow), kWarpRows), heads = b.dim(result.out, kHead);
    Value flatHead = b.div(item, blocks);
    Values at = {b.named("batch", b.div(flatHead, heads)), b.named("head", b.rem(flatHead, heads)),
                 b.named("row", b.mul(b.rem(item, blocks), kWarpRows)), b.i32(0)};
    Values logs, weights;
    Type real = sumType(result.out);
    // A finite top gives rows that no part has a weight of 0, where -inf would give NaN.
    Value top = b.splat(kWarpRows, 1, lowestOf(real), real), total = b.splat(kWarpRows, 1, 0, real);
    for (const Partial &part : parts) {
      // FlashAttention-2 marks a row without keys by +inf.
      logs.push_back(b.map(b.loadTile(part.lse, at, kWarpRows, 1), [&](Elements x) {
        return b.select(b.eq(x[0], kInfinity), -kInfinity, x[0]);
      }));
      top = b.map({top, logs.back()}, [&](Elements x) { return b.max(x[0], x[1]); });
    }
    for (Value log : logs) {
      weights.push_back(b.map(
          {log, top}, [&](Elements x) -> Value { return b.make<math::ExpOp>(b.sub(x[0], x[1])); }));
      total = b.plus(total, weights.back());
    }
    if (result.lse)
      b.storeTile(
          b.map({top, total},
                [&](Elements x) { return b.add(x[0], b.make<math::LogOp>(x[1]).getResult()); }),
          result.lse, at);
    b.stream(b.ceilDiv(b.dim(result.out, kChannel), kColumns), {}, [&](Value step, ValueRange) {
      at.back() = b.mul(step, kColumns);
      Value mean = b.splat(kWarpRows, kColumns, 0, real);
      for (auto [part, weight] : llvm::zip(parts, weights)) {
        Value own = b.convert(b.loadTile(part.out, at, kWarpRows, kColumns), real);
        Value share = b.map({weight, total}, [&](Elements x) {
          return b.select(b.eq(x[0], 0.0), 0.0, b.div(x[0], x[1]));
        });
        mean = b.map({mean, own, share}, [&](Elements x) {
          return b.select(b.eq(x[2], 0.0), x[0], b.fma(x[1], x[2], x[0]));
        });
      }
      b.storeTile(mean, result.out, at);
      return Values();
    });
  });
}

void launchMerge(Host &b, SmallVector<Partial> parts, Partial result) {
  Value items = b.mul(b.mul(b.size(result.out, kBatch), b.size(result.out, kHead)),
                      b.ceilDiv(b.size(result.out, kRow), kWarpRows));
  ArgumentList arguments = {{"out", &result.out}, {"lse", &result.lse}};
  for (Partial &part : parts)
    arguments.append({{"part_out", &part.out}, {"part_lse", &part.lse}});
  b.launch("merge_op_kernel", nullptr, items, arguments,
           [&](TileBuilder &builder) { buildMerge(builder, parts, result); });
}

} // namespace

void lower(MergeOp op, Host &host) {
  SmallVector<Partial> parts;
  for (auto [out, lse] : llvm::zip(op.getOuts(), op.getLses())) {
    parts.push_back({host.rowsOf(out), host.logsOf(lse)});
    for (auto [view, name] :
         {std::pair(parts.back().out, "(C2) outs["), std::pair(parts.back().lse, "(C3) lses[")})
      for (auto [axis, size] : {std::pair(kBatch, "batch size"), std::pair(kRow, "length")})
        host.requireSize(
            view, axis, host.size(parts[0].out, axis),
            (name + Twine(parts.size() - 1) + "] has " + size + " {}, but outs[0] has {}").str());
  }
  Values sizes = {host.size(parts[0].out, kBatch), host.size(parts[0].out, kRow)};
  auto scratch = [&](StringRef name, int64_t channels) {
    return host.scratch(
        name, {ShapedType::kDynamic, sizesOf(op.getOut())[kHead], ShapedType::kDynamic, channels},
        sumType(parts[0].out), sizes);
  };
  while (parts.size() > kMostParts) {
    parts.push_back(
        {scratch("joined_out", sizesOf(op.getOut())[kChannel]), scratch("joined_lse", 1)});
    launchMerge(host, {parts.begin(), parts.begin() + kMostParts}, parts.back());
    parts.erase(parts.begin(), parts.begin() + kMostParts);
  }
  launchMerge(host, parts, {host.rowsOf(op.getOut()), host.logsOf(op.getLse())});
}

} // namespace raddle

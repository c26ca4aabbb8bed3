#include "Conversion/RaddleToTile/Attention/CodePairs.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle {

using Elements = TileBuilder::Elements;

std::pair<Value, Value> splitBits(TileBuilder &b, Value tile) {
  // The sign, the exponent and three more bits.
  constexpr int64_t kCodeBits = -(1 << 20);
  Value leading = b.map(tile, [&](Elements x) -> Value {
    Value bits = b.make<arith::BitcastOp>(b.getI32Type(), x[0]);
    return b.make<arith::BitcastOp>(b.getF32Type(), b.bitAnd(bits, kCodeBits));
  });
  return {leading, b.map({tile, leading}, [&](Elements x) { return b.sub(x[0], x[1]); })};
}

Value pairCodes(TileBuilder &b, Value tile) {
  auto [leading, rest] = splitBits(b, tile);
  TileType each = heldTile(tile.getType());
  Value both = b.make<StackOp>(b.tileType(2 * each.getRows(), each.getColumns(), b.getF32Type()),
                               leading, rest);
  return b.named("pairs", b.pack(CodeFormat::E4M3, both));
}

Value joinPairs(TileBuilder &b, Value products) {
  TileType both = heldTile(products.getType());
  TileType each = b.tileType(both.getRows() / 2, both.getColumns(), both.getElementType());
  return b.map(b.make<UnstackOp>(each, each, products).getResults(),
               [&](Elements x) { return b.add(x[0], x[1]); });
}

} // namespace raddle

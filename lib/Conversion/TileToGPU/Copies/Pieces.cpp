#include "Conversion/TileToGPU/Copies/Pieces.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"

using namespace mlir;

namespace raddle::nvidia {

Value gatherPiece(Emitter &b, tile::TileType type, const Line &line) {
  Type bits = b.getIntegerType(8 * type.getElementBytes());
  Value piece = b.make<LLVM::PoisonOp>(VectorType::get(pieceColumnsOf(type), bits));
  for (int64_t i = 0; i < pieceColumnsOf(type); ++i) {
    Value element = predicatedLoad(b, line.has(b, i), bits, line.address(b, i));
    piece = b.make<LLVM::InsertElementOp>(piece, element, b.i32(i));
  }
  return piece;
}

} // namespace raddle::nvidia

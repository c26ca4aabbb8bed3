#include "Conversion/TileToGPU/Copies/Pieces.h"

#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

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

void copyBytes(Emitter &b, int64_t size, Value valid, Value to, Value from) {
  // Only a whole piece may pass L1 by.
  using Cache = NVVM::LoadCacheModifierKind;
  b.make<NVVM::CpAsyncOp>(to, from, size, size == tile::kPieceBytes ? Cache::CG : Cache::CA, valid);
}

} // namespace raddle::nvidia

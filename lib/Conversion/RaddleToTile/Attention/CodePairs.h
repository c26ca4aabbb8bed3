// Numbers as pairs of E4M3 codes, which a dot in FP8 takes with the precision of bf16.
#pragma once

#include "Conversion/RaddleToTile/TileBuilder.h"

namespace raddle {

/// The four leading bits of each f32, and the rest.
std::pair<mlir::Value, mlir::Value> splitBits(TileBuilder &b, mlir::Value tile);

/// Each f32 of a tile as two E4M3 codes, whose sum has its eight leading bits. The two tiles of
/// codes are stacked, so that one dot takes both. Bits below 2^-9 are lost, so the largest number
/// should be near 2^8.
mlir::Value pairCodes(TileBuilder &b, mlir::Value tile);
/// The products of the numbers themselves, from those of their pairs.
mlir::Value joinPairs(TileBuilder &b, mlir::Value products);

} // namespace raddle

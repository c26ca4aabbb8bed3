// Writes values to a part: as they are, or as codes, with the scales that a rule chooses.
#pragma once

#include "Conversion/RaddleToTile/Quantized/Stored.h"

namespace raddle {

/// A row of the part is cut into chunks, which can be written in any order. Under a rule, a chunk
/// is a block. Tiles have `height` rows, which run along the last axis but one.
class Writer {
public:
  using Value = mlir::Value;
  /// Gives a tile of f32 or f64, from a column of the whole on.
  using Source = llvm::function_ref<Value(Value firstColumn, int64_t columns)>;

  /// Without an `array`, it writes only the scales.
  explicit Writer(const Part &part, int64_t height = tile::kWarpRows);

  int64_t chunks() const { return llvm::divideCeilSigned(part.size, span); }
  /// `row` has the indices of the first row. Rows from `endRow` on are left alone, if that is
  /// given.
  void write(TileBuilder &b, const Values &row, Value endRow, Value chunk, Source source) const;
  void writeAll(TileBuilder &b, const Values &row, Value endRow, Source source) const;

private:
  Value chooseScales(TileBuilder &b, Value largest) const;
  void writeScales(TileBuilder &b, Value scales, const Values &row, Value endRow,
                   Value chunk) const;
  /// `scales` is a column, or null for those that the part has.
  Value encodeTile(TileBuilder &b, Value values, Value scales, const Values &at) const;

  const Part &part;
  int64_t height;
  /// The columns of a chunk, and of a tile.
  int64_t span, width;
};

} // namespace raddle

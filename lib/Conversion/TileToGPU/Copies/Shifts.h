// Rows whose address is no multiple of 16 bytes. cp.async reads only aligned pieces, so such a row
// arrives in two steps. First the aligned pieces that cover it are copied, which leaves it too far
// to the right in its stage. Then one thread shifts it back. For a row of 16 elements that starts 3
// elements into a piece of 8:
//
//   memory     . . . 0 1 2 3 4 | 5 6 7 8 9 a b c | d e f . . . . .
//   copied     . . . 0 1 2 3 4 | 5 6 7 8 9 a b c
//   tail                                           d e f
//   shifted    0 1 2 3 4 5 6 7 | 8 9 a b c d e f
//
// The piece in which a row ends is its tail. It may reach past the array, or find no room in the
// stage, so the thread that shifts the row reads it element by element.
#pragma once

#include "Conversion/Support/Window.h"

namespace raddle::nvidia {

/// Starts to copy the aligned piece that holds element `i` of `line`, or zeros if the row ends
/// before that piece does. `i` is a whole number of pieces, and the line's column is not negative.
void copyCoveringPiece(Emitter &b, tile::TileType type, const Line &line, int64_t i,
                       mlir::Value to);

/// One thread's row of a tile.
class ShiftedRow {
public:
  /// Reads the tail of the row that starts at `line`.
  ShiftedRow(Emitter &b, tile::TileType type, const Line &line);

  /// Completes row number `row` of the stage at `data`, whose covering pieces have all landed.
  void finish(Emitter &b, mlir::Value data, mlir::Value row) const;

private:
  tile::TileType type;
  /// How many bytes into a piece the row starts.
  mlir::Value shift;
  /// The tail, and its first column in the stage as it was copied.
  mlir::Value tail, tailColumn;
};

} // namespace raddle::nvidia

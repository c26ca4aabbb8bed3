// Rows whose address is no multiple of 16 bytes. cp.async reads only aligned pieces, so such a row
// arrives in two steps. First the aligned pieces that cover it are copied, which leaves it too far
// to the right in its stage. Then one thread shifts it back. For a row that starts 3 elements into
// a piece of 8:
//
//   memory     . . . 0 1 2 3 4 | 5 6 7 8 9 a b c | d e f . . . . .
//   copied     . . . 0 1 2 3 4 | 5 6 7 8 9 a b c
//   shifted    0 1 2 3 4 5 6 7 | 8 9 a b c d e f
//
// The stage has no room for the end of the row, so its last piece is gathered from memory.
#pragma once

#include "Conversion/Support/Window.h"

namespace raddle::nvidia {

/// How many bytes into an aligned piece `line` starts, as an `i32`.
mlir::Value shiftOf(Emitter &b, const Line &line);

/// Starts to copy the aligned piece that holds element `i` of `line`, with zeros past the row's
/// end. `i` is a whole number of pieces, and the line's column is not negative.
void copyCoveringPiece(Emitter &b, tile::TileType type, const Line &line, int64_t i,
                       mlir::Value to);

/// Moves a row of the stage at `data` to the left by `shift` bytes, and ends it with `last`.
void shiftRow(Emitter &b, tile::TileType type, mlir::Value data, mlir::Value row, mlir::Value shift,
              mlir::Value last);

} // namespace raddle::nvidia

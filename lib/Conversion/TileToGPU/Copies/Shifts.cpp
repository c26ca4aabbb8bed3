#include "Conversion/TileToGPU/Copies/Shifts.h"

#include "Conversion/TileToGPU/Copies/Pieces.h"
#include "Conversion/TileToGPU/Copies/SharedMemory.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

constexpr int64_t kPieceWords = kPieceBytes / 4;

Value shiftOf(Emitter &b, const Line &line) {
  return b.bitAnd(b.make<LLVM::PtrToIntOp>(b.getI32Type(), line.start), kPieceBytes - 1);
}

void copyCoveringPiece(Emitter &b, TileType type, const Line &line, int64_t i, Value to) {
  int64_t each = type.getElementBytes();
  Value shift = shiftOf(b, line);
  Value left = b.clamp(b.sub(line.columns, line.column), -pieceColumnsOf(type), type.getColumns());
  Value bytes = b.select(line.present, b.add(b.mul(left, each), shift), 0);
  Value first = b.offset(line.start, b.getI8Type(), b.sub(0, shift));
  copyBytes(b, kPieceBytes, b.clamp(b.sub(bytes, i * each), 0, kPieceBytes), to,
            b.offset(first, b.getI8Type(), i * each));
}

/// The 16 bytes that start `shift` bytes into `low`, and go on in `high`.
static Value between(Emitter &b, Value low, Value high, Value shift) {
  Values words;
  for (Value piece : {low, high})
    for (int64_t i = 0; i < kPieceWords; ++i)
      words.push_back(b.make<LLVM::ExtractElementOp>(piece, b.i32(i)));
  // Registers cannot be indexed, so each bit of the shift selects among them.
  for (int64_t distance : {2, 1}) {
    Value moves = b.ne(b.bitAnd(shift, 4 * distance), 0);
    for (int64_t i = 0; i + distance < std::ssize(words); ++i)
      words[i] = b.select(moves, words[i + distance], words[i]);
    words.pop_back_n(distance);
  }
  Value result = low;
  for (int64_t i = 0; i < kPieceWords; ++i) {
    // A funnel shift takes its count modulo 32.
    Value word = b.make<LLVM::FshrOp>(words[i + 1], words[i], b.mul(shift, 8));
    result = b.make<LLVM::InsertElementOp>(result, word, b.i32(i));
  }
  return result;
}

void shiftRow(Emitter &b, TileType type, Value data, Value row, Value shift, Value last) {
  int64_t piece = pieceColumnsOf(type), across = panelColumnsOf(type);
  auto placeOf = [&](Term column) { return SharedPlace(b, type, data, row, b.i32(column)); };
  auto read = [&](const SharedPlace &panel, int64_t i) {
    return b.load(VectorType::get(kPieceWords, b.getI32Type()), panel.at(b, 0, i * piece));
  };
  // Reads run two pieces ahead, so that no step waits for shared memory.
  SharedPlace first = placeOf(0);
  b.loop(0, type.getColumns(), across, {read(first, 0), read(first, 1)},
         [&](Value column, ValueRange ahead) {
           SharedPlace own = placeOf(column),
                       next = placeOf(b.min(b.add(column, across), type.getColumns() - across));
           Values pieces = ahead;
           for (int64_t i = 0; i < kRowLanes; ++i) {
             pieces.push_back(read(i + 2 < kRowLanes ? own : next, (i + 2) % kRowLanes));
             b.store(between(b, pieces[i], pieces[i + 1], shift), own.at(b, 0, i * piece));
           }
           return Values(ArrayRef(pieces).take_back(2));
         });
  b.store(last, placeOf(type.getColumns() - piece).at(b, 0, 0));
}

} // namespace raddle::nvidia

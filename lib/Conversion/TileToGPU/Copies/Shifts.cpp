#include "Conversion/TileToGPU/Copies/Shifts.h"

#include "Conversion/TileToGPU/Copies/Pieces.h"
#include "Conversion/TileToGPU/Copies/SharedMemory.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static Value shiftOf(Emitter &b, const Line &line) {
  return b.bitAnd(b.make<LLVM::PtrToIntOp>(b.getI32Type(), line.start), kPieceBytes - 1);
}

void copyCoveringPiece(Emitter &b, TileType type, const Line &line, int64_t i, Value to) {
  Value early = b.div(shiftOf(b, line), type.getElementBytes());
  Value end = b.sub(i + pieceColumnsOf(type), early);
  copyOrClear(b, b.bitAnd(line.present, b.le(end, b.sub(line.columns, line.column))), to,
              b.offset(line.address(b, b.sub(0, early)), line.element, i), nullptr);
}

ShiftedRow::ShiftedRow(Emitter &b, TileType type, const Line &line)
    : type(type), shift(shiftOf(b, line)) {
  Value early = b.div(shift, type.getElementBytes());
  Value end = b.add(b.clamp(b.sub(line.columns, line.column), 0, type.getColumns()), early);
  tailColumn = b.sub(end, b.rem(end, pieceColumnsOf(type)));
  Line last = line;
  last.start = line.address(b, b.sub(tailColumn, early));
  last.column = b.add(line.column, b.sub(tailColumn, early));
  tail = b.make<LLVM::BitcastOp>(VectorType::get(kPieceWords, b.getI32Type()),
                                 gatherPiece(b, type, last));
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

void ShiftedRow::finish(Emitter &b, Value data, Value row) const {
  int64_t piece = pieceColumnsOf(type), across = panelColumnsOf(type);
  auto placeOf = [&](Term column) { return SharedPlace(b, type, data, row, b.i32(column)); };
  auto read = [&](const SharedPlace &panel, int64_t i) {
    return b.load(tail.getType(), panel.at(b, 0, i * piece));
  };
  Value hasRoom = b.lt(tailColumn, type.getColumns());
  b.when(hasRoom, [&] { b.store(tail, placeOf(tailColumn).at(b, 0, 0)); });
  Value pastTheStage = b.select(hasRoom, 0, tail);
  b.when(b.ne(shift, 0), [&] {
    // Reads run two pieces ahead, so that no step waits for shared memory.
    SharedPlace first = placeOf(0);
    b.loop(0, type.getColumns(), across, {read(first, 0), read(first, 1)},
           [&](Value column, ValueRange ahead) {
             Value isLast = b.eq(column, type.getColumns() - across);
             SharedPlace own = placeOf(column),
                         next = placeOf(b.select(isLast, column, b.add(column, across)));
             Values pieces = ahead;
             for (int64_t i = 0; i < kRowLanes; ++i) {
               pieces.push_back(read(i + 2 < kRowLanes ? own : next, (i + 2) % kRowLanes));
               Value high = i + 1 < kRowLanes ? pieces[i + 1]
                                              : b.select(isLast, pastTheStage, pieces[i + 1]);
               b.store(between(b, pieces[i], high, shift), own.at(b, 0, i * piece));
             }
             return Values(ArrayRef(pieces).take_back(2));
           });
  });
}

} // namespace raddle::nvidia

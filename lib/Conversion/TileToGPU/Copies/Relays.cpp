#include "Conversion/TileToGPU/Copies/Relays.h"

#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Widening.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static Value ownWarp(Emitter &b) {
  return b.sub(uniform(b, b.div(threadIndex(b), kWarpThreads)), 1);
}

/// A warp takes eight rows at a time. Eight adjacent lanes have the same piece of each, so that
/// neither their loads nor their stores meet in a bank.
static void widenStage(Emitter &b, Target target, RelayOp op, Value from, Value to) {
  constexpr int64_t kWarpColumns = kWarpThreads / kSwizzleRows * kPieceBytes, kMostLoads = 2;
  TileType codes = op.getFrom().getType().getTile(), values = op.getRing().getType().getTile();
  Value lane = b.rem(threadIndex(b), kWarpThreads), row = b.rem(lane, kSwizzleRows);
  Value column = b.mul(b.div(lane, kSwizzleRows), kPieceBytes);
  Type piece = VectorType::get(kPieceWords, b.getI32Type());
  auto placeIn = [&](TileType type, Value data, Value first) {
    return SharedPlace(b, type, b.offset(data, b.getI8Type(), b.mul(first, kPanelRowBytes)), row,
                       column);
  };
  auto wordOf = [&](Value loaded, int64_t i) -> Value {
    return b.make<LLVM::ExtractElementOp>(loaded, b.i32(i));
  };
  Type half = values.getElementType();
  // One instruction widens E4M3 to f16. To bf16 it is fastest by shifts, which misread its NaN: a
  // piece that holds one is converted again.
  bool shifts = *op.getFormat() == CodeFormat::E4M3 && half.isBF16();
  auto store = [&](ValueRange loaded, const SharedPlace &place, int64_t left, bool finite) {
    // A piece of codes makes two of values.
    for (int64_t n = 0; n < 2 * std::ssize(loaded); ++n) {
      Value wide = loaded[n / 2];
      for (int64_t i = 0; i < kPieceWords; ++i) {
        Value word = wordOf(loaded[n / 2], n % 2 * 2 + i / 2);
        Value pair =
            finite ? widenFinitePair(b, word, i % 2)
                   : widenPair(b, target, *op.getFormat(), b.shiftRight(word, 16 * (i % 2)), half);
        wide = b.make<LLVM::InsertElementOp>(wide, b.bitcast(pair, b.getI32Type()), b.i32(i));
      }
      b.store(wide, place.at(b, 0, left + n / 2 * kWarpColumns + n % 2 * kPieceBytes / 2));
    }
  };
  Value begin = b.mul(ownWarp(b), kSwizzleRows);
  constexpr int64_t kStep = kCopierWarps * kSwizzleRows;
  for (int64_t left = 0; left < codes.getColumns(); left += kMostLoads * kWarpColumns) {
    auto load = [&](Value first) {
      SharedPlace place = placeIn(codes, from, b.min(first, codes.getRows() - kSwizzleRows));
      Values pieces;
      for (int64_t c = left; c < codes.getColumns() && std::ssize(pieces) < kMostLoads;
           c += kWarpColumns)
        pieces.push_back(b.load(piece, place.at(b, 0, c)));
      return pieces;
    };
    // Each round loads the next one's codes, since no other warp would fill the wait for them.
    b.loop(begin, codes.getRows(), kStep, load(begin), [&](Value first, ValueRange loaded) {
      Values next = load(b.add(first, kStep));
      SharedPlace place = placeIn(values, to, first);
      store(loaded, place, left, shifts);
      if (shifts) {
        Values words;
        for (int64_t i = 0; i < kPieceWords * std::ssize(loaded); ++i)
          words.push_back(wordOf(loaded[i / kPieceWords], i % kPieceWords));
        b.when(holdsNaN(b, words), [&] { store(loaded, place, left, /*finite=*/false); });
      }
      return next;
    });
  }
}

/// wgmma wants both operands' terms along their rows, so the tile is transposed. Its first operand
/// is in registers, where lane `l` has the terms `2l`, `2l + 1`, `2l + 8` and `2l + 9` of each 16
/// as one word. A sum's order is free, so the terms get that order here too.
///
/// ldmatrix transposes units of two bytes. It gives lane `l` of group `g` the channels `2g` and
/// `2g + 1` of the terms `2l` and `2l + 1`. So two such words hold one word of each channel.
static void turnStage(Emitter &b, RelayOp op, Value from, Value to) {
  TileType codes = op.getFrom().getType().getTile();
  auto turned =
      TileType::get(b.getContext(), {codes.getColumns(), codes.getRows()}, codes.getElementType());
  Value lane = b.rem(threadIndex(b), kWarpThreads), matrix = b.div(lane, kSwizzleRows),
        row = b.rem(lane, kSwizzleRows);
  // The upper groups store their odd channel first, so that a matrix's rows lie in eight banks.
  constexpr int64_t kEven = 0x6420, kOdd = 0x7531;
  Value firstPick = b.select(b.lt(lane, kWarpThreads / 2), b.i32(kEven), kOdd),
        secondPick = b.bitXor(firstPick, kEven ^ kOdd);
  Value channel = b.add(b.mul(row, 2), b.bitXor(b.rem(matrix, 2), b.div(row, kSwizzleRows / 2)));
  auto shape = NVVM::LdStMatrixShapeAttr::get(b.getContext(), 8, 8);
  Type four =
      LLVM::LLVMStructType::getLiteral(b.getContext(), SmallVector<Type>(4, b.getI32Type()));
  b.loop(b.mul(ownWarp(b), kPieceBytes), codes.getColumns(), kCopierWarps * kPieceBytes,
         [&](Value first) {
           SharedPlace source(b, codes, from, lane, first),
               sink(b, turned, to, b.add(first, channel), b.mul(b.div(matrix, 2), kPieceBytes));
           Values loaded;
           for (int64_t term = 0; term < codes.getRows(); term += kWarpThreads)
             loaded.push_back(b.make<NVVM::LdMatrixOp>(four, source.at(b, term, 0), 4,
                                                       NVVM::MMALayout::col, shape,
                                                       NVVM::LdStMatrixEltType::B16));
           for (int64_t n = 0; n < std::ssize(loaded); ++n) {
             auto word = [&](int64_t i) -> Value {
               return b.make<LLVM::ExtractValueOp>(loaded[n], i);
             };
             Values words;
             for (int64_t i : {0, 2}) {
               Value low = word(i), high = word(i + 1);
               words.append(
                   {pickBytes(b, low, high, firstPick), pickBytes(b, low, high, secondPick)});
             }
             b.make<NVVM::StMatrixOp>(sink.at(b, 0, n * kWarpThreads), words, NVVM::MMALayout::row,
                                      shape, NVVM::LdStMatrixEltType::B16);
           }
         });
}

void relayStage(Emitter &b, Target target, RelayOp op, Value from, Value to) {
  if (op.getFormat())
    widenStage(b, target, op, from, to);
  else
    turnStage(b, op, from, to);
}

} // namespace raddle::nvidia

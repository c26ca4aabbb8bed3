#include "Conversion/TileToGPU/Copies/Relays.h"

#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Registers/Widening.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

static Value ownWarp(Emitter &b, Team team) {
  return b.sub(uniform(b, b.div(threadIndex(b), kWarpThreads)), team.firstWarp);
}

/// A warp takes eight rows at a time. Eight adjacent lanes have the same piece of each, so that
/// neither their loads nor their stores meet in a bank.
static void widenStage(Emitter &b, const SharedLayout &layout, RelayOp op, Value from, Value to) {
  constexpr int64_t kWarpColumns = kWarpThreads / kSwizzleRows * kPieceBytes;
  TileType codes = op.getFrom().getType().getTile(), values = op.getRing().getType().getTile();
  Team team = layout.teamOf(op.getRing());
  int64_t step = team.warps * kSwizzleRows,
          across = llvm::divideCeilSigned(codes.getColumns(), kWarpColumns),
          count = llvm::divideCeilSigned(codes.getRows(), step) * across;
  Value lane = b.rem(threadIndex(b), kWarpThreads), first = b.mul(ownWarp(b, team), kSwizzleRows);
  // This lane's `n`th piece. Past the last rows, a warp takes those again.
  auto placeOf = [&](TileType type, Value data, int64_t n, int64_t more) {
    int64_t down = n / across * step;
    Value top =
        down + step > codes.getRows() ? b.min(first, codes.getRows() - kSwizzleRows - down) : first;
    return SharedPlace(b, type, b.offset(data, b.getI8Type(), b.mul(top, kPanelRowBytes)),
                       b.rem(lane, kSwizzleRows), b.mul(b.div(lane, kSwizzleRows), kPieceBytes))
        .at(b, down, n % across * kWarpColumns + more);
  };
  auto wordOf = [&](Value piece, int64_t i) -> Value {
    return b.make<LLVM::ExtractElementOp>(piece, b.i32(i));
  };
  Type half = values.getElementType();
  // A piece of codes makes two of values.
  auto store = [&](Value piece, int64_t n, bool finite) {
    for (int64_t part : {0, 1}) {
      Value wide = piece;
      for (int64_t i = 0; i < kPieceWords; ++i) {
        Value word = wordOf(piece, 2 * part + i / 2);
        Value pair = finite ? widenFinitePair(b, word, i % 2)
                            : widenPair(b, layout.target, *op.getFormat(),
                                        b.shiftRight(word, 16 * (i % 2)), half);
        wide = b.make<LLVM::InsertElementOp>(wide, b.bitcast(pair, b.getI32Type()), b.i32(i));
      }
      b.store(wide, placeOf(values, to, n, part * kPieceBytes / 2));
    }
  };
  // One instruction widens E4M3 to f16. To bf16 it is fastest by shifts, which misread its NaN: a
  // piece that holds one is converted again.
  bool shifts = *op.getFormat() == CodeFormat::E4M3 && half.isBF16();
  // Loads run ahead as far as registers allow, since no other warp would fill the wait for them.
  int64_t ahead = layout.keepsEntries() ? 12 : 3;
  Values pieces;
  for (int64_t n = 0; n < count; ++n) {
    while (std::ssize(pieces) < std::min(n + ahead, count))
      pieces.push_back(b.load(VectorType::get(kPieceWords, b.getI32Type()),
                              placeOf(codes, from, std::ssize(pieces), 0)));
    store(pieces[n], n, shifts);
    if (shifts)
      b.when(holdsNaN(b, llvm::map_to_vector(llvm::seq(kPieceWords),
                                             [&](int64_t i) { return wordOf(pieces[n], i); })),
             [&] { store(pieces[n], n, /*finite=*/false); });
  }
}

/// wgmma wants both operands' terms along their rows, so the tile is transposed. Its first operand
/// is in registers, where lane `l` has the terms `2l`, `2l + 1`, `2l + 8` and `2l + 9` of each 16
/// as one word. A sum's order is free, so the terms get that order here too.
///
/// ldmatrix transposes units of two bytes. It gives lane `l` of group `g` the channels `2g` and
/// `2g + 1` of the terms `2l` and `2l + 1`. So two such words hold one word of each channel.
static void turnStage(Emitter &b, Team team, RelayOp op, Value from, Value to) {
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
  b.loop(b.mul(ownWarp(b, team), kPieceBytes), codes.getColumns(), team.warps * kPieceBytes,
         [&](Value first) {
           SharedPlace source(b, codes, from, lane, first),
               sink(b, turned, to, b.add(first, channel), b.mul(b.div(matrix, 2), kPieceBytes));
           SmallVector<Values> loaded;
           for (int64_t term = 0; term < codes.getRows(); term += kWarpThreads)
             loaded.push_back(loadMatrices(b, source.at(b, term, 0), /*transposed=*/true));
           for (int64_t n = 0; n < std::ssize(loaded); ++n) {
             Values words;
             for (int64_t i : {0, 2}) {
               Value low = loaded[n][i], high = loaded[n][i + 1];
               words.append(
                   {pickBytes(b, low, high, firstPick), pickBytes(b, low, high, secondPick)});
             }
             b.make<NVVM::StMatrixOp>(sink.at(b, 0, n * kWarpThreads), words, NVVM::MMALayout::row,
                                      shape, NVVM::LdStMatrixEltType::B16);
           }
         });
}

void relayStage(Emitter &b, const SharedLayout &layout, RelayOp op, Value from, Value to) {
  if (op.getFormat())
    widenStage(b, layout, op, from, to);
  else
    turnStage(b, layout.teamOf(op.getRing()), op, from, to);
}

} // namespace raddle::nvidia

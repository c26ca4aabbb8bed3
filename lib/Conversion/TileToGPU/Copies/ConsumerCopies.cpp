// The consumers fill stages themselves: with cp.async, or from their registers.
#include "Conversion/TileToGPU/Copies/Pieces.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Ptx/Warps.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {
namespace {

/// One thread's share of a push.
class Share {
public:
  Share(Emitter &b, TileType type, const Window &from, Value data, int64_t threads)
      : b(b), type(type), from(from), data(data), across(panelColumnsOf(type)),
        roundRows(threads / kRowLanes), rounds(llvm::divideCeilSigned(type.getRows(), roundRows)),
        row(b.div(threadIndex(b), kRowLanes)),
        column(b.mul(b.rem(threadIndex(b), kRowLanes), piece())) {}

  int64_t piece() const { return pieceColumnsOf(type); }

  /// cp.async copies no less than four bytes.
  bool elementsAreAsync() const { return type.getElementBytes() >= 4; }

  void copyPieces(bool whole) const;
  void copyElements() const;

private:
  bool overshoots(int64_t round) const { return (round + 1) * roundRows > type.getRows(); }
  /// Past the tile's last row, a lane copies that one again.
  Value rowOf(int64_t round) const {
    Value own = b.add(row, round * roundRows);
    return overshoots(round) ? b.min(own, type.getRows() - 1) : own;
  }

  Emitter &b;
  TileType type;
  const Window &from;
  Value data;
  int64_t across, roundRows, rounds;
  Value row, column;
};

void Share::copyPieces(bool whole) const {
  // All the pages are read first, so that the reads overlap.
  Values pages, wanted;
  for (int64_t round = 0; from.pages && round < rounds; ++round) {
    wanted.push_back(from.hasRow(b, rowOf(round)));
    pages.push_back(from.readPage(b, rowOf(round), wanted.back()));
  }
  if (from.pages)
    pages = from.checkPages(b, pages, wanted);
  SharedPlace first(b, type, data, row, column);
  Value start;
  for (int64_t round = 0; round < rounds; ++round) {
    Line line = from.lineIn(b, rowOf(round), column, from.pages ? pages[round] : nullptr);
    if (start && !from.period && !overshoots(round))
      line.start = b.offset(start, from.element, b.mul(from.rowStride, roundRows));
    start = line.start;
    for (int64_t c = 0; c < type.getColumns(); c += across)
      copyOrClear(b, whole ? nullptr : line.has(b, c),
                  overshoots(round) ? SharedPlace(b, type, data, rowOf(round), column).at(b, 0, c)
                                    : first.at(b, round * roundRows, c),
                  line.address(b, c), nullptr);
  }
}

void Share::copyElements() const {
  b.loop(0, rounds * (type.getColumns() / across), 1, [&](Value n) {
    Value r = b.min(b.add(row, b.mul(b.rem(n, rounds), roundRows)), type.getRows() - 1),
          c = b.add(column, b.mul(b.div(n, rounds), across));
    Line line = from.line(b, r, c);
    if (!elementsAreAsync()) {
      Value elements = gatherPiece(b, type, line);
      return b.store(elements, SharedPlace(b, type, data, r, c).at(b, 0, 0));
    }
    Value to = SharedPlace(b, type, data, r, c).at(b, 0, 0);
    int64_t each = type.getElementBytes();
    for (int64_t i = 0; i < piece(); ++i)
      b.make<NVVM::CpAsyncOp>(b.offset(to, b.getI8Type(), i * each), line.address(b, i), each,
                              NVVM::LoadCacheModifierKind::CA,
                              b.select(line.has(b, i), b.i32(each), 0));
  });
}

} // namespace

void Consumer::lower(PushOp op) {
  assert(fills);
  Stage stage = fills->awaitFree(frame.layout.numberOf(op.getRing()));
  Window from = windowOf(op.getView(), op.getIndices());
  TileType tile = storedTile(op.getRing().getType().getTile());
  Share share(b, tile, from, stage.data, frame.layout.consumerThreads);
  auto arriveOnceLanded = [&] {
    b.make<NVVM::CpAsyncMBarrierArriveOp>(stage.full, /*noinc=*/true);
  };
  auto elements = [&] {
    share.copyElements();
    if (share.elementsAreAsync())
      arriveOnceLanded();
    else
      fills->publish(stage);
  };
  if (from.step)
    return elements();
  auto pieces = [&] {
    if (from.period)
      share.copyPieces(false);
    else
      b.when(
          from.holds(b, tile), [&] { share.copyPieces(true); }, [&] { share.copyPieces(false); });
    arriveOnceLanded();
  };
  b.when(from.comesInRuns(b, share.piece()), pieces, elements);
}

void Consumer::storeToStage(Value tile, const Stage &stage) {
  TileType type = heldTile(tile.getType());
  FragmentShape shape = shapeOf(type);
  const Values &held = registers[tile];
  constexpr int64_t kSide = 16;
  if (frame.layout.producerThreads != 0 && type.getElementBytes() == 2 &&
      type.getColumns() % kSide == 0 && shape.rows == 2) {
    // Each lane names one row of the four quarters of a square.
    Value lane = threadIndex(b);
    SharedPlace own(b, type, stage.data,
                    b.add(b.bitAnd(firstRow(type), -kSide), b.rem(lane, kSide)),
                    b.div(b.bitAnd(lane, kSide), 2));
    for (int64_t column = 0; column < type.getColumns(); column += kSide)
      storeMatrices(b, own.at(b, 0, column),
                    ArrayRef(held).slice(shape.registerOf(0, column / 4), 4));
    return;
  }
  SharedPlace own(b, type, stage.data, firstRow(type), firstColumn(type));
  for (int64_t column = 0; column < shape.columns; column += type.getElementBytes() <= 2 ? 2 : 1) {
    for (int64_t row = 0; row < shape.rows; ++row) {
      Value run = held[shape.registerOf(row, column)];
      if (shape.packsFour())
        run = b.make<arith::TruncIOp>(b.getI16Type(), b.shiftRight(run, column % 4 * 8));
      b.store(run, own.at(b, kSums.rowOffset(row), kSums.columnOffset(column)));
    }
  }
}

void Consumer::lower(StashOp op) {
  assert(fills);
  auto awaitFree = [&] { return fills->awaitFree(frame.layout.numberOf(op.getRing())); };
  Stage stage;
  if (auto unpack = op.getTile().getDefiningOp<UnpackOp>(); unpack && isWidenedTogether(unpack)) {
    stage = widenTogether(unpack, awaitFree);
  } else {
    stage = awaitFree();
    if (isAccumulated(op.getRing()))
      storeAsSum(op.getTile(), stage);
    else
      storeToStage(op.getTile(), stage);
  }
  if (frame.layout.producerThreads == 0)
    return fills->publish(stage);
  if (!isFencedLate(op))
    fenceForDots(b);
  // Each arrival takes shared memory's time from the dots, so a warp makes only one.
  b.make<NVVM::SyncWarpOp>(b.i32(-1));
  predicatedArrive(b, electOne(b), stage.full);
}

} // namespace raddle::nvidia

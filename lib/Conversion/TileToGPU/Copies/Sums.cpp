#include "Conversion/TileToGPU/Copies/Sums.h"

#include "Conversion/TileToGPU/Ptx/EarlyStart.h"
#include "Conversion/TileToGPU/Ptx/InlinePTX.h"
#include "Conversion/TileToGPU/Roles/Consumer.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::nvidia {

/// Gives `body` the first register of each of a thread's pieces, and how many elements that piece
/// lies after the thread's first.
static void forEachPiece(FragmentShape shape, function_ref<void(int64_t, int64_t)> body) {
  for (int64_t row = 0; row < shape.rows; row += 2)
    for (int64_t column = 0; column < shape.columns; column += 2)
      body(shape.registerOf(row, column),
           kSums.rowOffset(row) * shape.type.getColumns() + kSums.columnOffset(column) * kWarpRows);
}

Value Consumer::firstPieceOfSum(TileType type) {
  return b.add(b.mul(b.bitAnd(firstRow(type), -kWarpRows), type.getColumns()),
               b.mul(b.rem(threadIndex(b), kWarpThreads), kPieceWords));
}

void Consumer::storeAsSum(Value tile, const Stage &stage) {
  TileType type = heldTile(tile.getType());
  Value own = b.offset(stage.data, b.getF32Type(), firstPieceOfSum(type));
  forEachPiece(shapeOf(type), [&](int64_t first, int64_t place) {
    Value piece = b.make<LLVM::PoisonOp>(VectorType::get(kPieceWords, b.getF32Type()));
    for (int64_t i = 0; i < kPieceWords; ++i)
      piece = b.make<LLVM::InsertElementOp>(piece, registers[tile][first + i], b.i32(i));
    b.store(piece, b.offset(own, b.getF32Type(), place));
  });
}

void Consumer::lower(CollectOp op) {
  Line line = windowAt(op.getSums(), {scalar(op.getIndex()), b.i32(0)})
                  .line(b, 0, firstPieceOfSum(op.getType()));
  Values all(shapeOf(op.getType()).registerCount());
  forEachPiece(shapeOf(op.getType()), [&](int64_t first, int64_t place) {
    for (auto [i, word] :
         llvm::enumerate(predicatedLoadFour(b, line.present, line.address(b, place))))
      all[first + i] = b.bitcast(word, b.getF32Type());
  });
  registers[op] = all;
}

void addStage(Emitter &b, const KernelFrame &frame, RingCursors &rings, AccumulateOp op,
              const Line &sum, const std::optional<Line> &count, Value turn) {
  Value exists = count ? b.bitAnd(sum.present, count->has(b, 0)) : sum.present;
  if (count)
    b.when(b.bitAnd(exists, b.ne(turn, 0)), [&] {
      awaitCount(b, count->start, turn, frame.trapOnStall);
      b.make<NVVM::FenceProxyOp>(NVVM::ProxyKind::async_global, nullptr);
    });
  Stage stage = rings.awaitRefilled(frame.layout.numberOf(op.getSource()));
  if (!count)
    fenceForDots(b);
  b.when(electOne(b), [&] {
    auto send = [&](bool adds) {
      copyToGlobal(b, sum.start, stage.data, op.getTileType().getBytes(), adds);
    };
    b.when(exists, [&] {
      if (count)
        b.when(b.eq(turn, 0), [&] { send(false); }, [&] { send(true); });
      else
        send(true);
    });
    b.make<NVVM::CpAsyncBulkCommitGroupOp>();
    b.make<NVVM::CpAsyncBulkWaitGroupOp>(0, /*read=*/b.getUnitAttr());
    rings.publish({nullptr, stage.free, nullptr});
    if (!count)
      return;
    b.make<NVVM::CpAsyncBulkWaitGroupOp>(0, /*read=*/nullptr);
    predicatedRelease(b, exists, b.i32(1), count->start);
  });
  b.make<NVVM::SyncWarpOp>(b.i32(-1));
}

} // namespace raddle::nvidia

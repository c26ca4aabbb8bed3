#include "Conversion/TileToGPU/Copiers.h"

#include "Conversion/TileToGPU/InlinePTX.h"
#include "Conversion/TileToGPU/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace raddle::sm90 {
namespace {

/// The fields of an order, 8 bytes apart. An order for no rows dismisses the copiers.
enum Field : uint8_t {
  kBase,
  kRowStride,
  kRows,
  kColumns,
  kRow,
  kColumn,
  kData,
  kFull,
  kHeight,
  kPanels
};
static_assert((kPanels + 1) * 8 == kOrderBytes);

/// A lane copies one of the pieces that the swizzle permutes, so a warp copies four rows.
constexpr int64_t kPiece = 8;
constexpr int64_t kRowLanes = kPanelColumns / kPiece, kBatchRows = kWarpThreads / kRowLanes;

Value fieldOf(Emitter &b, const Stage &order, Field field) {
  return b.offset(order.data, b.getI64Type(), int64_t{field});
}

void copyBatch(Emitter &b, const Window &from, Value panelData, Value firstRow) {
  Value lane = b.rem(threadIndex(b), kWarpThreads);
  Value row = b.add(firstRow, b.div(lane, kRowLanes)), piece = b.rem(lane, kRowLanes);
  Line line = from.line(b, row, b.mul(piece, kPiece));
  Value elements = b.make<LLVM::PoisonOp>(VectorType::get(kPiece, from.element));
  for (int64_t i = 0; i < kPiece; ++i) {
    Value element = predicatedLoad(b, line.has(b, i), from.element, line.address(b, i));
    elements = b.make<LLVM::InsertElementOp>(elements, element, b.i32(i));
  }
  Value place = b.add(b.mul(row, kRowLanes), b.bitXor(piece, b.rem(row, kSwizzleRows)));
  b.store(elements, b.offset(panelData, elements.getType(), place));
}

void obey(Emitter &b, const Stage &order, Value height, Value copier) {
  auto read = [&](Field field, Type type) { return b.load(type, fieldOf(b, order, field)); };
  Type i32 = b.getI32Type(), shared = order.data.getType();
  Value batches = b.div(height, kBatchRows);
  b.loop(0, read(kPanels, i32), 1, [&](Value panel) {
    b.loop(copier, batches, kCopierWarps, [&](Value batch) {
      Window from = {.element = b.getI16Type(),
                     .base = read(kBase, b.pointerType(kGlobalSpace)),
                     .rowStride = read(kRowStride, b.getI64Type()),
                     .rows = read(kRows, i32),
                     .columns = read(kColumns, i32),
                     .row = read(kRow, i32),
                     .column = b.add(read(kColumn, i32), b.mul(panel, kPanelColumns))};
      Value panelData =
          b.offset(read(kData, shared), b.getI8Type(), b.mul(b.mul(panel, height), kPanelRowBytes));
      copyBatch(b, from, panelData, b.mul(batch, kBatchRows));
    });
  });
  // wgmma reads through the asynchronous proxy, which a barrier alone does not order.
  b.make<NVVM::FenceProxyOp>(
      NVVM::ProxyKind::async_shared,
      NVVM::SharedSpaceAttr::get(b.getContext(), NVVM::SharedSpace::shared_cta));
  Value full = read(kFull, shared);
  synchronize(b, kCopierBarrier, kCopierWarps * kWarpThreads);
  predicatedArrive(b, b.eq(threadIndex(b), kWarpThreads), full);
}

} // namespace

void orderCopy(Emitter &b, RingCursors &rings, const Window &from, tile::TileType tile,
               const Stage &stage) {
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  const std::pair<Field, Value> fields[] = {{kBase, from.base},
                                            {kRowStride, from.rowStride},
                                            {kRows, from.rows},
                                            {kColumns, from.columns},
                                            {kRow, from.row},
                                            {kColumn, from.column},
                                            {kData, stage.data},
                                            {kFull, stage.full},
                                            {kHeight, b.i32(tile.getRows())},
                                            {kPanels, b.i32(tile.getColumns() / kPanelColumns)}};
  for (auto [field, value] : fields)
    b.store(value, fieldOf(b, order, field));
  rings.publish(order);
}

void dismissCopiers(Emitter &b, RingCursors &rings) {
  Stage order = rings.awaitFree(SharedLayout::kOrders);
  b.store(b.i32(0), fieldOf(b, order, kHeight));
  rings.publish(order);
}

void emitCopier(Emitter &b, const KernelFrame &frame, Value index) {
  RingCursors rings(b, frame.layout, frame.memory, frame.trapOnStall);
  auto nextOrder = [&](ValueRange) {
    Stage order = rings.awaitFull(SharedLayout::kOrders);
    Value height = b.load(b.getI32Type(), fieldOf(b, order, kHeight));
    b.when(b.ne(height, 0), [&] {
      obey(b, order, height, index);
      rings.release(order);
    });
    return b.ne(height, 0);
  };
  b.loopWhile({}, nextOrder, [](ValueRange) { return Values(); });
}

} // namespace raddle::sm90

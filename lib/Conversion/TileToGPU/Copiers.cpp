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

/// The rows that a warp has in flight.
constexpr int64_t kBatchRows = 4;

Value fieldOf(Emitter &b, const Stage &order, Field field) {
  return b.offset(order.data, b.getI64Type(), int64_t{field});
}

/// Copies `kBatchRows` rows of one panel. A lane has two adjacent elements of each.
void copyBatch(Emitter &b, Window from, Value panelData, Value firstRow) {
  Value first = b.mul(b.rem(threadIndex(b), kWarpThreads), 2);
  from.row = b.add(from.row, firstRow);
  from.column = b.add(from.column, first);
  Values elements;
  for (int64_t r = 0; r < kBatchRows; ++r) {
    Value source = b.offset(from.rowAddress(b, r), from.element, from.column);
    for (int64_t c : {0, 1})
      elements.push_back(predicatedLoad(b, b.bitAnd(from.hasRow(b, r), from.hasColumn(b, c)),
                                        from.element, b.offset(source, from.element, c)));
  }
  for (auto [i, element] : llvm::enumerate(elements)) {
    Value row = b.add(firstRow, i / 2);
    Value swizzled = b.bitXor(first, b.mul(b.rem(row, kSwizzleRows), 8));
    Value to = b.offset(panelData, from.element, b.add(b.mul(row, kPanelColumns), swizzled));
    b.store(element, b.offset(to, from.element, i % 2));
  }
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
  Stage order;
  Value height;
  auto nextOrder = [&](ValueRange) {
    order = rings.awaitFull(SharedLayout::kOrders);
    height = b.load(b.getI32Type(), fieldOf(b, order, kHeight));
    b.when(b.ne(height, 0), [&] {
      obey(b, order, height, index);
      rings.release(order);
    });
    return b.ne(height, 0);
  };
  b.loopWhile({}, nextOrder, [](ValueRange) { return Values(); });
}

} // namespace raddle::sm90

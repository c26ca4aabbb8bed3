// The producer: one thread that starts the copies and claims the work.
#include "Conversion/TileToGPU/Copiers.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

#include <numeric>

using namespace mlir;
using namespace raddle::tile;

namespace raddle::sm90 {
namespace {

class Producer final : public Role {
public:
  Producer(Emitter &builder, const KernelFrame &frame) : Role(builder, frame) {}

  void emit(ProducerOp role) {
    lower(*role.getBody());
    dismissCopiers(b, rings);
  }

private:
  Value claimNext() override {
    Value item = b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add, frame.counter, b.i32(1),
                                           LLVM::AtomicOrdering::monotonic, "device");
    Stage stage = rings.awaitFree(SharedLayout::kClaims);
    b.store(item, stage.data);
    rings.publish(stage);
    return item;
  }

  void lowerLeaf(Operation *op) override {
    auto push = cast<PushOp>(op);
    auto rows = push.getView().getDefiningOp<RowsOp>();
    TileType tile = push.getRing().getType().getTile();
    TensorMap map = frame.tensorMaps.lookup(boxOf(push));
    Stage stage = rings.awaitFree(frame.layout.numberOf(push.getRing()));
    // TMA needs a box to start on a multiple of 16 bytes.
    Value aligned = b.bitAnd(map.usable, b.eq(b.rem(scalar(push.getIndices().back()), 8), 0));
    auto order = [&] {
      Value atOnce = rows ? aligned : b.constant(b.getI1Type(), 0);
      orderCopy(b, rings, frame, windowOf(push.getView(), push.getIndices()), atOnce, tile, stage);
    };
    if (rows && (rows.getFold() || (rows.getTable() && rows.getPageSize() % kSwizzleRows != 0)))
      return order();
    b.when(
        rows ? b.bitAnd(aligned, isWhole(push)) : aligned,
        [&] { startCopies(push, map.address, stage); }, order);
  }

  /// Whether TMA, which copies whole boxes, reads no row that an `rtile.rows` leaves out.
  Value isWhole(PushOp push) {
    Window from = windowOf(push.getView(), push.getIndices());
    int64_t height = push.getRing().getType().getTile().getRows();
    Value inside =
        b.bitAnd(b.le(from.firstRow, from.row), b.le(from.row, b.sub(from.rows, height)));
    return from.pages ? b.bitAnd(inside, b.eq(b.rem(from.row, boxOf(push).second), 0)) : inside;
  }

  void startCopies(PushOp push, Value map, const Stage &stage) {
    TileType tile = push.getRing().getType().getTile();
    b.make<NVVM::MBarrierArriveExpectTxOp>(Type(), stage.full, b.i32(tile.getBytes()),
                                           NVVM::MemScopeKind::CTA, /*relaxed=*/false, Value());
    auto rows = push.getView().getDefiningOp<RowsOp>();
    Values at = rows ? Values(rows.getIndices()) : Values();
    llvm::append_range(at, push.getIndices());
    for (Value &index : at)
      index = scalar(index);
    if (!rows || !rows.getTable())
      return copyBox(map, at, tile, stage.data, stage.full);

    Window from = windowOf(push.getView(), push.getIndices());
    int64_t box = boxOf(push).second, together = 8;
    while (tile.getRows() % (together * box) != 0)
      --together;
    // Several pages are looked up before any is copied, so that their reads overlap.
    b.loop(0, tile.getRows(), together * box, [&](Value first) {
      auto slots = llvm::map_to_vector(
          llvm::seq(together), [&](int64_t i) { return b.add(b.add(from.row, first), i * box); });
      auto entries =
          llvm::map_to_vector(slots, [&](Value slot) { return b.div(slot, from.period); });
      Values ids = from.pages->lookUp(b, entries, b.constant(b.getI1Type(), 1));
      for (int64_t i = 0; i < together; ++i) {
        // Page -1 is outside the map, and reads as zeros.
        at[0] = ids[i];
        at[at.size() - 2] = box == rows.getPageSize() ? b.i32(0) : b.rem(slots[i], from.period);
        copyBox(map, at, tile,
                b.offset(stage.data, b.getI8Type(), b.mul(b.add(first, i * box), kPanelRowBytes)),
                stage.full);
      }
    });
  }

  /// Copies the box at `at` into each panel of a tile.
  void copyBox(Value map, const Values &at, TileType tile, Value data, Value full) {
    Type inCluster = b.pointerType(static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
    for (int64_t panel = 0; panel < tile.getColumns() / kPanelColumns; ++panel) {
      Values innermostFirst(at.rbegin(), at.rend());
      innermostFirst[0] = b.add(innermostFirst[0], panel * kPanelColumns);
      Value to = b.offset(data, b.getI8Type(), panel * tile.getRows() * kPanelRowBytes);
      b.make<NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp>(
          b.make<LLVM::AddrSpaceCastOp>(inCluster, to), map, innermostFirst, full, ValueRange(),
          Value(), Value(), NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, nullptr, Value());
    }
  }
};

} // namespace

Box boxOf(PushOp push) {
  auto rows = push.getView().getDefiningOp<RowsOp>();
  int64_t height = push.getRing().getType().getTile().getRows();
  return {rootView(push.getView()),
          rows && rows.getTable() ? std::gcd(height, rows.getPageSize()) : height};
}

void emitProducer(Emitter &b, const KernelFrame &frame, ProducerOp role) {
  Producer(b, frame).emit(role);
}

} // namespace raddle::sm90

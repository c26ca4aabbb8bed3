// The producer: one thread that starts the copies and claims the work.
#include "Conversion/TileToGPU/Copiers.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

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
    TileType tile = push.getRing().getType().getTile();
    TensorMap map = frame.tensorMaps.lookup({push.getView(), tile.getRows()});
    Stage stage = rings.awaitFree(frame.layout.numberOf(push.getRing()));
    // TMA needs a box to start on a multiple of 16 bytes.
    Value aligned = b.eq(b.rem(scalar(push.getIndices().back()), 8), 0);
    b.when(
        b.bitAnd(map.usable, aligned), [&] { startCopies(push, map.address, stage); },
        [&] { orderCopy(b, rings, windowOf(push.getView(), push.getIndices()), tile, stage); });
  }

  void startCopies(PushOp push, Value map, const Stage &stage) {
    TileType tile = push.getRing().getType().getTile();
    b.make<NVVM::MBarrierArriveExpectTxOp>(Type(), stage.full, b.i32(tile.getBytes()),
                                           NVVM::MemScopeKind::CTA, /*relaxed=*/false, Value());
    Type inCluster = b.pointerType(static_cast<unsigned>(NVVM::NVVMMemorySpace::SharedCluster));
    for (int64_t panel = 0; panel < tile.getColumns() / kPanelColumns; ++panel) {
      Values at;
      for (Value index : llvm::reverse(push.getIndices()))
        at.push_back(scalar(index));
      at[0] = b.add(at[0], panel * kPanelColumns);
      Value to = b.offset(stage.data, b.getI8Type(), panel * tile.getRows() * kPanelRowBytes);
      b.make<NVVM::CpAsyncBulkTensorGlobalToSharedClusterOp>(
          b.make<LLVM::AddrSpaceCastOp>(inCluster, to), map, at, stage.full, ValueRange(), Value(),
          Value(), NVVM::TMALoadMode::TILE, /*isCTAOnly=*/false, nullptr, Value());
    }
  }
};

} // namespace

void emitProducer(Emitter &b, const KernelFrame &frame, ProducerOp role) {
  Producer(b, frame).emit(role);
}

} // namespace raddle::sm90

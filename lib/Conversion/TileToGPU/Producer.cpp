// The producer, in its two forms. Both leave the same bytes in a stage.
#include "Conversion/TileToGPU/Role.h"
#include "Conversion/TileToGPU/Warps.h"
#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;
using namespace raddle::tile;

namespace raddle::sm90 {
namespace {

class Producer : public Role {
protected:
  using Role::Role;

  /// Claims an item and hands it to the consumers; for one thread.
  Value claimInto(const Stage &stage) {
    Value item = b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add, frame.counter, b.i32(1),
                                           LLVM::AtomicOrdering::monotonic, "device");
    b.store(item, stage.data);
    rings.publish(stage);
    return item;
  }
};

class CopyEngineProducer final : public Producer {
public:
  CopyEngineProducer(Emitter &builder, const KernelFrame &frame) : Producer(builder, frame) {}

private:
  Value claimNext() override { return claimInto(rings.awaitFree(nullptr)); }

  void lowerLeaf(Operation *op) override {
    auto push = cast<PushOp>(op);
    TileType tile = push.getRing().getType().getTile();
    Stage stage = rings.awaitFree(push.getRing());
    b.make<NVVM::MBarrierArriveExpectTxOp>(Type(), stage.full, b.i32(tile.getBytes()),
                                           NVVM::MemScopeKind::CTA, /*relaxed=*/false, Value());
    Value map = frame.tensorMaps.lookup({push.getView(), tile.getRows()});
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

class PredicatedProducer final : public Producer {
public:
  PredicatedProducer(Emitter &builder, const KernelFrame &frame) : Producer(builder, frame) {}

private:
  Value claimNext() override {
    Stage stage = rings.awaitFree(nullptr);
    synchronize(b, kProducerBarrier, kGroupThreads);
    b.when(b.eq(threadIndex(b), 0), [&] { claimInto(stage); });
    synchronize(b, kProducerBarrier, kGroupThreads);
    return uniform(b, b.load(b.getI32Type(), stage.data));
  }

  /// Half a warp copies a row of a panel, four elements a thread, so the group copies the eight
  /// rows of one swizzle pattern at a time.
  void lowerLeaf(Operation *op) override {
    constexpr int64_t kPiece = 4, kRowThreads = kPanelColumns / kPiece;
    auto push = cast<PushOp>(op);
    TileType tile = push.getRing().getType().getTile();
    Stage stage = rings.awaitFree(push.getRing());
    Window from = windowOf(push.getView(), push.getIndices());
    Type bits = b.getI16Type();
    Value thread = threadIndex(b);
    Value firstRow = b.div(thread, kRowThreads), piece = b.rem(thread, kRowThreads);
    Value swizzled = b.bitXor(b.mul(piece, kPiece * 2), b.mul(firstRow, 16));
    int64_t patterns = tile.getRows() / kSwizzleRows;
    b.loop(0, patterns * tile.getColumns() / kPanelColumns, 1, [&](Value pattern) {
      Value row = b.add(b.mul(b.rem(pattern, patterns), kSwizzleRows), firstRow);
      Value column = b.add(b.mul(b.div(pattern, patterns), kPanelColumns), b.mul(piece, kPiece));
      Value source = b.offset(from.rowAddress(b, row), bits, b.add(from.column, column));
      Value elements = b.make<LLVM::PoisonOp>(VectorType::get(kPiece, bits));
      for (int64_t i = 0; i < kPiece; ++i) {
        Value inside = b.bitAnd(from.hasRow(b, row), from.hasColumn(b, b.add(column, i)));
        Value element = loadIf(inside, bits, b.offset(source, bits, i));
        elements = b.make<LLVM::InsertElementOp>(elements, element, b.i32(i));
      }
      Value line = b.add(b.mul(pattern, kSwizzleRows), firstRow);
      b.store(elements,
              b.offset(stage.data, b.getI8Type(), b.add(b.mul(line, kPanelRowBytes), swizzled)));
    });
    // wgmma reads through the asynchronous proxy, which a barrier alone does not order.
    b.make<NVVM::FenceProxyOp>(
        NVVM::ProxyKind::async_shared,
        NVVM::SharedSpaceAttr::get(b.getContext(), NVVM::SharedSpace::shared_cta));
    synchronize(b, kProducerBarrier, kGroupThreads);
    b.when(b.eq(thread, 0), [&] { rings.publish(stage); });
  }
};

} // namespace

void emitCopyEngineProducer(Emitter &b, const KernelFrame &frame, ProducerOp role) {
  CopyEngineProducer(b, frame).lower(*role.getBody());
}

void emitPredicatedProducer(Emitter &b, const KernelFrame &frame, ProducerOp role) {
  PredicatedProducer(b, frame).lower(*role.getBody());
}

} // namespace raddle::sm90

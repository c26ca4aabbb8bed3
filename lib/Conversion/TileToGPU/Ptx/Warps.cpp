#include "Conversion/TileToGPU/Ptx/Warps.h"

#include "mlir/Dialect/LLVMIR/NVVMDialect.h"

using namespace mlir;

namespace raddle::nvidia {

Value threadIndex(Emitter &b) { return b.make<NVVM::ThreadIdXOp>(b.getI32Type()); }

Value blockCount(Emitter &b) { return b.make<NVVM::GridDimXOp>(b.getI32Type()); }

Value electOne(Emitter &b) { return b.make<NVVM::ElectSyncOp>(b.getI1Type(), Value()); }

static Value shuffle(Emitter &b, NVVM::ShflKind kind, Value value, Term lane) {
  if (value.getType().getIntOrFloatBitWidth() != 64)
    return b.make<NVVM::ShflOp>(value.getType(), b.i32(-1), value, b.i32(lane),
                                b.i32(tile::kWarpThreads - 1), kind, UnitAttr());
  Value words = b.bitcast(value, VectorType::get(2, b.getI32Type()));
  for (int64_t half : {0, 1}) {
    Value word = b.make<LLVM::ExtractElementOp>(words, b.i32(half));
    words = b.make<LLVM::InsertElementOp>(words, shuffle(b, kind, word, lane), b.i32(half));
  }
  return b.bitcast(words, value.getType());
}

Value inEveryLane(Emitter &b, Value condition) {
  return b.make<NVVM::VoteSyncOp>(b.getI1Type(), b.i32(-1), condition, NVVM::VoteSyncKind::all);
}

Value uniform(Emitter &b, Value value) { return fromLane(b, value, b.i32(0)); }

Value zeroOfEachLane(Emitter &b) { return b.bitAnd(b.make<NVVM::LaneMaskGtOp>(b.getI32Type()), 1); }

Value fromLane(Emitter &b, Value value, Value lane) {
  return shuffle(b, NVVM::ShflKind::idx, value, lane);
}

Value exchange(Emitter &b, Value value, int64_t distance) {
  return shuffle(b, NVVM::ShflKind::bfly, value, distance);
}

Value greatestOfWarp(Emitter &b, Value value) {
  auto reduce = [&](Value word, NVVM::ReduxKind kind) -> Value {
    return b.make<NVVM::ReduxOp>(word.getType(), word, kind, b.i32(-1));
  };
  if (value.getType().isInteger(32))
    return reduce(value, NVVM::ReduxKind::MAX);
  Value high = b.narrow(b.shiftRight(value, 32)), top = reduce(high, NVVM::ReduxKind::MAX);
  Value low = reduce(b.select(b.eq(high, top), b.narrow(value), 0), NVVM::ReduxKind::UMAX);
  return b.bitOr(b.shiftLeft(b.wide(top), 32),
                 b.make<arith::ExtUIOp>(b.getI64Type(), low).getResult());
}

Value pickBytes(Emitter &b, Value low, Term high, Term selector) {
  return b.make<NVVM::PermuteOp>(b.getI32Type(), low, b.i32(high), b.i32(selector),
                                 NVVM::PermuteMode::DEFAULT);
}

Values loadMatrices(Emitter &b, Value row, bool transposed) {
  Value four = b.make<NVVM::LdMatrixOp>(
      LLVM::LLVMStructType::getLiteral(b.getContext(), SmallVector<Type>(4, b.getI32Type())), row,
      4, transposed ? NVVM::MMALayout::col : NVVM::MMALayout::row,
      NVVM::LdStMatrixShapeAttr::get(b.getContext(), 8, 8), NVVM::LdStMatrixEltType::B16);
  return llvm::map_to_vector(
      llvm::seq(4), [&](int64_t i) -> Value { return b.make<LLVM::ExtractValueOp>(four, i); });
}

void storeMatrices(Emitter &b, Value row, ValueRange words) {
  b.make<NVVM::StMatrixOp>(row, words, NVVM::MMALayout::row,
                           NVVM::LdStMatrixShapeAttr::get(b.getContext(), 8, 8),
                           NVVM::LdStMatrixEltType::B16);
}

void fenceForDots(Emitter &b) {
  b.make<NVVM::FenceProxyOp>(
      NVVM::ProxyKind::async_shared,
      NVVM::SharedSpaceAttr::get(b.getContext(), NVVM::SharedSpace::shared_cta));
}

void prefetchToL2(Emitter &b, Value address) {
  b.make<NVVM::PrefetchOp>(
      NVVM::PrefetchCacheLevelAttr::get(b.getContext(), NVVM::PrefetchCacheLevel::L2), nullptr,
      address, Value());
}

void synchronize(Emitter &b, Term barrier, int64_t threads) {
  b.make<NVVM::BarrierOp>(Type(), b.i32(barrier), b.i32(threads), nullptr, Value());
}

void arrive(Emitter &b, Term barrier, int64_t threads) {
  b.make<NVVM::BarrierArriveOp>(b.i32(barrier), b.i32(threads));
}

} // namespace raddle::nvidia

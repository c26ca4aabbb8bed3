#include "Conversion/TileToCPU/Sums.h"

using namespace mlir;

namespace raddle::cpu {

static int64_t sizeOf(const Buffer &tile) { return tile.rows() * tile.columns(); }

static Value addressIn(Emitter &b, const Buffer &tile, Value i) {
  return b.offset(tile.data, b.getF32Type(), i);
}

void addAtomically(Emitter &b, const Buffer &tile, const Line &sum) {
  b.when(sum.present, [&] {
    b.loop(0, sizeOf(tile), 1, [&](Value i) {
      b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::fadd, sum.address(b, i),
                                b.load(b.getF32Type(), addressIn(b, tile, i)),
                                LLVM::AtomicOrdering::monotonic);
    });
  });
}

/// Gives each element of `to` what `next` makes of that element's number.
static void setEach(Emitter &b, const Buffer &tile, Value to,
                    function_ref<Value(Value, Type)> next) {
  int64_t lanes = lanesFor(tile.columns());
  Type vector = VectorType::get(lanes, b.getF32Type());
  b.loop(0, sizeOf(tile), lanes, [&](Value i) {
    b.store(next(i, vector), b.offset(to, b.getF32Type(), i), /*alignment=*/4);
  });
}

void addInTurn(Emitter &b, const Buffer &tile, const Line &sum, const Line &count, Value turn) {
  b.when(b.bitAnd(sum.present, count.has(b, 0)), [&] {
    auto isOthers = [&](ValueRange) {
      return b.ne(b.make<LLVM::LoadOp>(b.getI32Type(), count.start, /*alignment=*/4, false, false,
                                       false, false, LLVM::AtomicOrdering::acquire),
                  turn);
    };
    b.loopWhile({}, isOthers, [](ValueRange) { return Values(); });
    setEach(b, tile, sum.start, [&](Value i, Type vector) {
      Value own = b.load(vector, addressIn(b, tile, i), /*alignment=*/4);
      return b.select(b.eq(turn, 0), own,
                      b.add(own, b.load(vector, sum.address(b, i), /*alignment=*/4)));
    });
    b.make<LLVM::AtomicRMWOp>(LLVM::AtomicBinOp::add, count.start, b.i32(1),
                              LLVM::AtomicOrdering::release);
  });
}

void collect(Emitter &b, const Line &sum, const Buffer &to) {
  b.when(
      sum.present,
      [&] {
        setEach(b, to, to.data, [&](Value i, Type vector) {
          return b.load(vector, sum.address(b, i), /*alignment=*/4);
        });
      },
      [&] { setEach(b, to, to.data, [&](Value, Type vector) { return b.constant(vector, 0); }); });
}

} // namespace raddle::cpu

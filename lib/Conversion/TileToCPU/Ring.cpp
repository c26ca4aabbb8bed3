#include "Conversion/TileToCPU/Ring.h"

using namespace mlir;

namespace raddle::cpu {

constexpr int64_t kStateBits = 2;

int64_t Ring::bytesFor(tile::RingType type) {
  return type.getStages() * Buffer::bytesFor(type.getTile());
}

Ring::Ring(Emitter &b, tile::RingType type, Value room) : type(type), room(room) {
  for (Value *word : {&nextPush, &nextAcquire, &states, &misused})
    *word = b.stackSlot(b.getI32Type());
}

void Ring::reset(Emitter &b) const {
  for (Value word : {nextPush, nextAcquire, states, misused})
    b.store(b.i32(0), word);
}

Value Ring::advance(Emitter &b, Value counter) const {
  Value stage = b.load(b.getI32Type(), counter);
  b.store(b.rem(b.add(stage, 1), type.getStages()), counter);
  return stage;
}

void Ring::change(Emitter &b, Value stage, State from, State to) const {
  auto placed = [&](int64_t bits) { return b.shiftLeft(b.i32(bits), b.mul(stage, kStateBits)); };
  Value all = b.load(b.getI32Type(), states), own = b.bitAnd(all, placed((1 << kStateBits) - 1));
  Value wrong = b.bitXor(own, placed(llvm::to_underlying(from)));
  b.store(b.bitOr(b.load(b.getI32Type(), misused), wrong), misused);
  b.store(b.bitOr(b.bitXor(all, own), placed(llvm::to_underlying(to))), states);
}

Value Ring::push(Emitter &b) const {
  Value stage = advance(b, nextPush);
  change(b, stage, State::Free, State::Full);
  return stage;
}

Value Ring::acquire(Emitter &b) const {
  Value stage = advance(b, nextAcquire);
  change(b, stage, State::Full, State::Held);
  return stage;
}

void Ring::release(Emitter &b, Value stage) const {
  change(b, stage, State::Held, State::Free);
  spoil(b, stage);
}

Buffer Ring::bufferOf(Emitter &b, Value stage) const {
  return {type.getTile(),
          b.offset(room, b.getI8Type(), b.mul(stage, Buffer::bytesFor(type.getTile())))};
}

void Ring::spoil(Emitter &b, Value stage) const {
  Value data = bufferOf(b, stage).data,
        ones = b.constant(VectorType::get(Buffer::kAlignment, b.getI8Type()), -1);
  b.loop(0, Buffer::bytesFor(type.getTile()), Buffer::kAlignment,
         [&](Value byte) { b.store(ones, b.offset(data, b.getI8Type(), byte), 4); });
}

void Ring::misuseIf(Emitter &b, Value condition) const {
  b.store(b.select(condition, 1, b.load(b.getI32Type(), misused)), misused);
}

Value Ring::wasMisused(Emitter &b) const {
  return b.ne(b.bitOr(b.load(b.getI32Type(), misused), b.load(b.getI32Type(), states)), 0);
}

} // namespace raddle::cpu

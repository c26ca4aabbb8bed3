// A ring on the CPU: an array of buffers, and the state that a GPU keeps in its barriers.
//
//     free --push--> full --acquire--> held --release--> free
//
// One thread takes all these steps, so a stage that is in another state will never be ready, and a
// GPU would wait for ever. Here the ring goes on, and remembers that it was misused.
#pragma once

#include "Conversion/TileToCPU/Buffers.h"

namespace raddle::cpu {

class Ring {
public:
  /// The bytes that the constructor needs at `room`.
  static int64_t bytesFor(tile::RingType type);

  Ring(Emitter &b, tile::RingType type, mlir::Value room);

  /// Frees every stage, for a new work item.
  void reset(Emitter &b) const;
  /// Each takes the ring's next stage, and returns its number.
  mlir::Value push(Emitter &b) const;
  mlir::Value acquire(Emitter &b) const;
  /// Also spoils the stage, so that a read that comes too late shows.
  void release(Emitter &b, mlir::Value stage) const;

  Buffer bufferOf(Emitter &b, mlir::Value stage) const;
  /// Sets every bit of a stage, which is NaN in each float type.
  void spoil(Emitter &b, mlir::Value stage) const;
  /// Counts as a misuse if `condition` holds.
  void misuseIf(Emitter &b, mlir::Value condition) const;
  /// Whether a step since `reset` found its stage in the wrong state, or a stage is not free now.
  mlir::Value wasMisused(Emitter &b) const;

private:
  enum class State : uint8_t { Free, Full, Held };

  mlir::Value advance(Emitter &b, mlir::Value counter) const;
  void change(Emitter &b, mlir::Value stage, State from, State to) const;

  tile::RingType type;
  mlir::Value room;
  /// Each is the address of an i32. `states` has two bits for each stage.
  mlir::Value nextPush, nextAcquire, states, misused;
};

} // namespace raddle::cpu

// The only inline PTX: instructions that the NVVM dialect lacks.
#pragma once

#include "Conversion/Support/Emitter.h"

namespace raddle::sm90 {

/// One `wgmma.mma_async` of shape 64 x `columns` x 16. NVVM's op cannot take A from registers.
struct MatrixStep {
  mlir::Type element;
  int64_t columns;
  /// A shared-memory descriptor, or four registers.
  mlir::ValueRange a;
  mlir::Value b;
  /// Whether B's rows in shared memory run along N, as opposed to K.
  bool rowsAlongN;
};

/// Returns the accumulator's registers. With none given, it starts from zero.
Values matrixStep(Emitter &b, const MatrixStep &step, mlir::ValueRange accumulator);

/// Ties 32-bit registers to this point of the program, so that LLVM moves neither what defines
/// them below it nor what uses them above it. It emits no instruction.
Values pin(Emitter &b, mlir::ValueRange registers);

} // namespace raddle::sm90

// RUN: raddle-opt %examples/matmul.mlir -convert-tile-to-cpu=accumulators=8 | FileCheck %s
// RUN: raddle-opt %examples/matmul.mlir -convert-tile-to-cpu=accumulators=6 \
// RUN:   | FileCheck %s --check-prefix=AVX2
// RUN: raddle-opt %examples/attention.mlir -raddle-to-tile=target=cpu -convert-tile-to-cpu \
// RUN:   | FileCheck %s --check-prefix=FEW
// RUN: raddle-opt %examples/matmul.mlir -raddle-to-schedule=target=sm_90a \
// RUN:   | not raddle-opt -convert-tile-to-cpu 2>&1 | FileCheck %s --check-prefix=LATE

// CHECK: llvm.func internal @raddle.work_item(
// CHECK: llvm.intr.masked.load {{.*}} -> vector<16xi16>
// CHECK: llvm.intr.prefetch
// CHECK-COUNT-8: math.fma {{.*}} : vector<16xf32>
// CHECK-NOT: math.fma
// CHECK: llvm.intr.masked.store
// CHECK: func.func @matmul
// CHECK: rtile.parallel @raddle.work_item({{.*}}) items %{{.*}} tile_bytes {{[1-9]}}

// Six vectors of 16 lanes are four rows of three vectors of 8.
// AVX2-COUNT-12: math.fma {{.*}} : vector<8xf32>
// AVX2-NEXT: scf.yield

// A decode prefetches the lines of two rows of keys at a time, and of half a row of values.
// FEW-COUNT-8: llvm.intr.prefetch
// FEW-NOT: llvm.intr.prefetch
// FEW: math.exp2
// FEW-COUNT-2: llvm.intr.prefetch
// FEW-NOT: llvm.intr.prefetch
// FEW: llvm.return

// LATE: 'rtile.producer' op runs beside its consumers, which needs a GPU

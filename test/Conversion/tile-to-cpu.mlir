// RUN: raddle-opt %examples/matmul.mlir -convert-tile-to-cpu=accumulators=8 | FileCheck %s
// RUN: raddle-opt %examples/matmul.mlir -raddle-to-schedule=target=sm_90a \
// RUN:   | not raddle-opt -convert-tile-to-cpu 2>&1 | FileCheck %s --check-prefix=LATE

// CHECK: llvm.func internal @raddle.work_item(
// CHECK: llvm.intr.masked.load {{.*}} -> vector<16xi16>
// CHECK-COUNT-8: math.fma {{.*}} : vector<16xf32>
// CHECK-NOT: math.fma
// CHECK: llvm.intr.masked.store
// CHECK: func.func @matmul
// CHECK: rtile.parallel @raddle.work_item({{.*}}) items %{{.*}} tile_bytes {{[1-9]}}

// LATE: is part of a GPU's schedule; the CPU takes unscheduled kernels

// RUN: raddle-opt %examples/attention.mlir -raddle-to-target=target=sm_80 | FileCheck %s \
// RUN:   --implicit-check-not=wgmma --implicit-check-not=griddepcontrol --implicit-check-not=tensor_map
// RUN: not raddle-opt %examples/matmul.mlir -raddle-to-target=target=sm_80 2>&1 | FileCheck %s --check-prefix=LARGE
// RUN: not raddle-opt %examples/matmul.mlir -raddle-to-schedule=target=sm_90a -convert-tile-to-gpu=target=sm_80 2>&1 | FileCheck %s --check-prefix=ROLES

// CHECK: gpu.module @{{.*}} [#nvvm.target<chip = "sm_80">]
// CHECK: cp.async.cg.shared.global
// CHECK: nvvm.cp.async.mbarrier.arrive
// CHECK: nvvm.ldmatrix
// CHECK: nvvm.mma.sync

// LARGE: bytes of shared memory, but sm_80 has 101376
// ROLES: has a producer, which only sm_90a runs

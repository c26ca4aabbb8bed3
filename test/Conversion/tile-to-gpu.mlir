// RUN: raddle-opt %examples/matmul.mlir -raddle-to-schedule=target=sm_90a -o %t
// RUN: raddle-opt %t -convert-tile-to-gpu | FileCheck %s
// RUN: raddle-opt %t -convert-tile-to-gpu=trap-on-stall | FileCheck %s --check-prefix=TRAP
// RUN: not raddle-opt %examples/matmul.mlir -convert-tile-to-gpu 2>&1 | FileCheck %s --check-prefix=EARLY

// CHECK: gpu.module @tiles
// CHECK: llvm.func @raddle_tiles({{.*}}nvvm.grid_constant{{.*}}nvvm.maxntid = array<i32: 384, 1, 1>
// CHECK: nvvm.setmaxregister decrease 40
// CHECK: nvvm.mbarrier.init
// CHECK: nvvm.griddepcontrol wait
// CHECK: nvvm.cp.async.bulk.tensor
// The copiers take over where TMA cannot.
// CHECK: "@$2 ld.global.b16
// CHECK: nvvm.fence.proxy
// CHECK: nvvm.setmaxregister increase 232
// CHECK: nvvm.wgmma.fence.aligned
// CHECK-COUNT-4: "wgmma.mma_async.sync.aligned.m64n256k16.f32.bf16.bf16
// CHECK: nvvm.wgmma.wait.group.sync.aligned 0
// CHECK: "@$0 st.global.v4.b32
// CHECK-NOT: llvm.intr.trap

// CHECK: func.func @matmul
// CHECK: rtile.tensor_map %{{.*}} rows 128 promoted :
// CHECK: rtile.tensor_map %{{.*}} rows 64 :
// CHECK: %[[ALL:.*]] = rtile.multiprocessors
// CHECK: %[[BLOCKS:.*]] = arith.minsi %[[ALL]]
// CHECK: gpu.launch_func @tiles::@raddle_tiles blocks in (%[[BLOCKS]],

// TRAP: globaltimer
// TRAP: llvm.intr.trap

// EARLY: has no roles; run the scheduling passes first

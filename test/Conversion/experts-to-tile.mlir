// RUN: raddle-opt %examples/moe.mlir -raddle-to-tile=target=sm_90a | raddle-opt | FileCheck %s
// RUN: raddle-opt %examples/moe.mlir -raddle-to-schedule=target=sm_90a | raddle-opt -o %t
// RUN: FileCheck %s --check-prefix=ROLES < %t
// RUN: raddle-opt %t -convert-tile-to-gpu | FileCheck %s --check-prefix=GPU
// RUN: raddle-opt %s -convert-raddle-to-tile -verify-diagnostics

// With few rows the weights are the first operand, and the result is stored transposed.
// CHECK-LABEL: rtile.kernel @matmul_kernel(
// CHECK: rtile.rows {{.*}} pages({{.*}}) gaps
// CHECK-COUNT-2: rtile.dot transposed_a {{.*}} -> !rtile.tile<64x8xf32>
// CHECK: arith.maxnumf
// CHECK: rtile.store {{.*}} transposed
// CHECK-LABEL: rtile.kernel @matmul_kernel_1(
// CHECK-COUNT-2: rtile.dot {{.*}} -> !rtile.tile<128x128xf32>

// The producer alone looks for an item's expert. The gate's dot and the other start together.
// ROLES-LABEL: rtile.kernel @matmul_kernel_1(
// ROLES: rtile.producer
// ROLES: rtile.scan
// ROLES: rtile.fault offsets
// ROLES: rtile.consumers 2
// ROLES-NOT: rtile.scan
// ROLES: rtile.start_dot
// ROLES-NEXT: rtile.start_dot

// And they run as one.
// GPU-LABEL: gpu.module @matmul_kernel_1
// GPU-NOT: m64n128
// GPU-COUNT-4: m64n256k16
// GPU-NOT: wgmma.mma_async
// GPU-LABEL: gpu.module @matmul_kernel_2

func.func @f(%ids: tensor<?x2xi32>) -> tensor<?xi32> {
  %r:4 = raddle.moe_sort %ids
      : tensor<?x2xi32> -> tensor<9xi32>, tensor<?xi32>, tensor<?xi32>, tensor<2x?xi32>
  // expected-error @below {{needs a static number of tokens}}
  return %r#1 : tensor<?xi32>
}

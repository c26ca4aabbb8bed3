// RUN: raddle-opt %S/../../examples/decode.mlir -raddle-to-tile | raddle-opt | FileCheck %s

// The writer and the readers all have the layout's strides, and there is one launch before attention's.
// CHECK: rtile.kernel @append_kernel({{.*}} !rtile.view<?x16x2x128xbf16, strides = [4096, 256, 128]>
// CHECK: rtile.kernel @plan_kernel(
// CHECK:   rtile.scan
// CHECK:     rtile.prefix max
// CHECK:     rtile.fault q_offsets
// CHECK: rtile.kernel @split_kernel({{.*}} !rtile.view<?x2x16x128xbf16, strides = [4096, 128, 256]>
// CHECK:   rtile.for_work %{{.*}} queue(
// CHECK: rtile.kernel @attention_kernel({{.*}} !rtile.view<?x2x16x128xbf16, strides = [4096, 128, 256]>
// CHECK: func.func @step(
// CHECK-SAME: rtile.shared = [4], rtile.written}
// CHECK-SAME: rtile.shared = [3], rtile.written}
// CHECK: rtile.launch @append_kernel
// CHECK-NOT: rtile.launch
// CHECK: rtile.launch @plan_kernel
// CHECK: rtile.launch @split_kernel
// CHECK: rtile.launch @attention_kernel
// CHECK: rtile.launch @merge_kernel

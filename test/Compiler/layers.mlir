// 25 sliding and 5 global layers hold the kernels of two such layers, and store no mask.
// RUN: python3 %S/layers.py sssssgsssssgsssssgsssssgsssssg | raddle-opt -raddle-to-tile=target=sm_90a > %t
// RUN: FileCheck %s --input-file=%t --implicit-check-not=rtile.kernel --implicit-check-not=mask_kernel \
// RUN:   --implicit-check-not='view<?x?xbf16>'
// RUN: grep -c 'rtile.launch @attention_kernel' %t | FileCheck %s --check-prefix=LAYERS
// RUN: python3 %S/layers.py sg | raddle-opt -raddle-to-tile=target=sm_90a \
// RUN:   | FileCheck %s --implicit-check-not=rtile.kernel

// CHECK: rtile.kernel @split_kernel(
// CHECK: rtile.kernel @merge_kernel(
// CHECK: rtile.kernel @attention_kernel(
// CHECK: rtile.kernel @short_kernel(
// CHECK: rtile.kernel @split_kernel_
// CHECK: rtile.kernel @attention_kernel_
// CHECK: rtile.kernel @tall_kernel(
// CHECK: rtile.kernel @short_kernel_
// LAYERS: {{^}}30{{$}}

// When the two masks are also results, each is built once, in its output.
// RUN: python3 %S/layers.py sssssgsssssgsssssgsssssgsssssg returned | raddle-opt -raddle-to-tile=target=sm_90a \
// RUN:   | FileCheck %s --check-prefix=RETURNED --implicit-check-not='launch @mask_kernel'

// RETURNED: func.func @model({{.*}}, %[[SLIDING:[a-z0-9]*]]: !rtile.view<?x?xbf16> {{.*}}, %[[GLOBAL:[a-z0-9]*]]: !rtile.view<?x?xbf16>
// RETURNED: rtile.launch @mask_kernel(%[[SLIDING]],
// RETURNED: rtile.launch @mask_kernel_{{[0-9]*}}(%[[GLOBAL]],

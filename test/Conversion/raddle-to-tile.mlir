// RUN: raddle-opt %s -raddle-route -convert-raddle-to-tile -split-input-file -verify-diagnostics \
// RUN:   | FileCheck %s

!t = tensor<?x2x?x64xf16>

// The kernel reads as the online softmax.
// CHECK: rtile.kernel @[[KERNEL:.*]](%q:
// CHECK: rtile.for_work %item {
// CHECK:   %queries = rtile.load %q[%batch, %head, %row,
// CHECK:   rtile.stream %step to %steps carry (%acc = {{.*}}, %shift = {{.*}}, %total =
// CHECK:     %keys = rtile.load %k[%batch, {{.*}}, %key,
// CHECK:     %scores = rtile.dot %queries, %keys transposed
// CHECK:     %masked = scf.if %edge
// CHECK:     %top = rtile.reduce max %masked
// CHECK:     %weights = rtile.map (%x = %masked, %y = %new_shift)
// CHECK:       math.exp2
// CHECK:     %new_total = rtile.reduce sum %weights into %decayed_total
// CHECK:     %new_acc = rtile.dot %rounded, %values into %decayed_acc
// CHECK:   rtile.store {{.*}}, %out[%batch, %head, %row,
// An LSE that nothing uses is not stored.
// CHECK-NOT: rtile.store
// Keys that are the values too are loaded once.
// CHECK: rtile.kernel @[[SECOND:[a-z_0-9]*]](
// CHECK:     %new_acc = rtile.dot %rounded, %keys into %decayed_acc

// CHECK: func.func @attention_kernel(%x: !rtile.view<?x2x?x64xf16> {raddle.name = "x"},
// CHECK-SAME: %y: !rtile.view<?x2x?x64xf16> {raddle.name = "y"},
// CHECK-SAME: %[[OUT:.*]]: !rtile.view<?x2x?x64xf16> {rtile.out = {{\[}}[0, 0], [0, 2]]})
// CHECK: %[[MIDDLE:.*]] = rtile.scratch(
// CHECK: rtile.require {{.*}} "(C9) v has length {}, but k has {}"
// CHECK: rtile.launch @{{.*}}(%x, %x, %y, %[[MIDDLE]],
// CHECK: rtile.launch @[[SECOND]](%[[MIDDLE]], %x, %x, %[[OUT]],
func.func @attention_kernel(%x: !t {raddle.name = "x"}, %y: !t {raddle.name = "y"}) -> !t {
  %causal = raddle.mask.causal
  %a, %lse = raddle.attention %x, %x, %y mask(%causal) route("tiled")
      : !t, !t, !t -> !t, tensor<?x2x?xf32>
  %b = raddle.attention %a, %x, %x route("tiled") : !t, !t, !t -> !t
  return %b : !t
}

// -----
!q = tensor<?x8x?x64xf16>
!pool = tensor<?x2x16x64xf16>

// Decode is the same kernel: its rows fold the four query heads, and its keys come through pages.
// CHECK: rtile.kernel @split_kernel(
// CHECK: rtile.rows %q[{{.*}}, %head] from {{.*}} fold 4
// CHECK: rtile.fault length in
// CHECK: %live_k = rtile.rows %k[{{.*}}, %kv_head] from {{.*}} to %length pages(%page_table
// CHECK: %keys = rtile.load %live_k[%key,
// CHECK: func.func @paged(
// CHECK: scf.if
// CHECK:   scf.if
// CHECK:     rtile.launch @plan_kernel
// CHECK:   rtile.launch @split_kernel
// CHECK:   rtile.launch @merge_kernel
// CHECK: } else {
// CHECK:   rtile.launch @attention_kernel
func.func @paged(%q: !q, %pool: !pool, %lengths: tensor<?xi32>, %table: tensor<?x?xi32>) -> !q {
  %out = raddle.attention %q, %pool, %pool kv_lengths(%lengths : tensor<?xi32>)
      page_table(%table : tensor<?x?xi32>) : !q, !pool, !pool -> !q
  return %out : !q
}

// -----
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{'arith.addf' is not supported in a graph}}
  %y = arith.addf %x, %x : tensor<4xf32>
  return %y : tensor<4xf32>
}

// -----
func.func @f(%x: tensor<4xf32>) -> tensor<4xf32> {
  // expected-error @below {{result 0 must be a tensor that an op computes}}
  return %x : tensor<4xf32>
}

// -----
// expected-error @below {{a graph's argument must be a ranked tensor, a cache, an f32, an f64 or an i64}}
func.func @f(%mask: !raddle.mask) {
  return
}

// -----
// expected-error @below {{a graph must have a body of one block}}
func.func private @f(tensor<4xf32>)

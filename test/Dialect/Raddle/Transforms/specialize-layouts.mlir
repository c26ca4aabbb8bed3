// RUN: raddle-opt %s -raddle-specialize-layouts -split-input-file -verify-diagnostics | FileCheck %s

// CHECK-LABEL: func.func @named(
// CHECK-SAME: !raddle.cache<?x8x?x128xbf16, strides = [1024 * capacity, 128 * capacity, 128, 1]>
// CHECK-SAME: !raddle.cache<?x8x?x128xbf16, strides = [1024 * capacity, 128, 1024, 1]>
// CHECK-SAME: !raddle.cache<?x8x16x128xbf16, strides = [16384, 2048, 128, 1]>
// CHECK-SAME: !raddle.cache<?x8x16x128xbf16, strides = [16384, 128, 1024, 1]>
func.func @named(%a: !raddle.cache<?x8x?x128xbf16, bnsh>, %b: !raddle.cache<?x8x?x128xbf16, bsnh>,
                 %c: !raddle.cache<?x8x16x128xbf16, hnd>, %d: !raddle.cache<?x8x16x128xbf16, nhd>) {
  return
}

// A static capacity is folded too, past 32 bits.
// CHECK-LABEL: func.func @numbered(
// CHECK-SAME: strides = [8589934592, 1073741824, 128, 1]>
// CHECK-SAME: strides = [1024 * capacity, 128, 1024, 1]>
func.func @numbered(%a: !raddle.cache<?x8x8388608x128xbf16, kv_layout = 0>,
                    %b: !raddle.cache<?x8x?x128xbf16, kv_layout = 1>) {
  return
}

// K and V interleaved, and one of 30 layers. Readers and writers see the same strides.
// CHECK-LABEL: func.func @views(
// CHECK: raddle.copy_kv {{.*}} strides = [256 * capacity, 64, 256, 1]>, {{.*}} strides = [?, 64, 7680, 1]>
// CHECK: raddle.attention {{.*}} strides = [256 * capacity, 64, 256, 1]>, {{.*}} strides = [?, 64, 7680, 1]>
!both = !raddle.cache<?x2x?x64xf16,
    strides = [2 * capacity * kv_heads * head_dim, head_dim, 2 * kv_heads * head_dim, 1]>
!layer = !raddle.cache<?x2x?x64xf16, strides = [?, head_dim, 30 * 2 * kv_heads * head_dim, ?]>
!q = tensor<?x2x?x64xf16>
func.func @views(%q: !q, %a: !both, %b: !layer, %lengths: tensor<?xi32>) -> !q {
  raddle.copy_kv %a, %b, %lengths : !both, !layer, tensor<?xi32>
  %out = raddle.attention %q, %a, %b : !q, !both, !layer -> !q
  return %out : !q
}

// -----
// Channels with a stride can be read.
// CHECK: !raddle.cache<?x8x?x128xbf16, strides = [?, ?, 1, capacity]>
func.func @f(%a: !raddle.cache<?x8x?x128xbf16, strides = [?, ?, 1, capacity]>) {
  return
}

// -----
!cache = !raddle.cache<?x8x?x128xbf16, bnsh>
// expected-error @below {{a cache is written in place, and cannot be a result}}
func.func @f(%a: !cache) -> !cache {
  return %a : !cache
}

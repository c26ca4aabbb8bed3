// RUN: raddle-opt %s -raddle-fuse-rope | raddle-opt | FileCheck %s

!x = tensor<?x2x?x64xf16>
!cache = !raddle.cache<?x2x?x64xf16, bsnh>
!t = tensor<?x32xf32>
!p = tensor<?xi32>

// Keys that are returned are a result too, and a rope by other angles stays.
// CHECK-LABEL: func.func @fused(
// CHECK-SAME: %[[Q:[a-z0-9]*]]: tensor{{[^,]*}}, %[[K:[a-z0-9]*]]: tensor
// CHECK-NEXT: %[[OTHER:.*]] = raddle.rope {{.*}} interleaved
// CHECK-NEXT: %[[R:.*]]:2 = raddle.append_kv %{{[a-z0-9]*}}, %[[K]] {{.*}} rope({{.*}}) also(%[[K]], %[[Q]] :
// CHECK-NEXT: return %[[R]]#1, %[[R]]#0, %[[OTHER]]
func.func @fused(%q: !x, %k: !x, %cache: !cache, %t: !t, %p: !p, %start: i64) -> (!x, !x, !x) {
  %other = raddle.rope %q, %t, %t, %p interleaved : !x, !t, !t, !p -> !x
  %rk = raddle.rope %k, %t, %t, %p : !x, !t, !t, !p -> !x
  raddle.append_kv %cache, %rk starts(%start : i64) : !cache, !x
  %rq = raddle.rope %q, %t, %t, %p : !x, !t, !t, !p -> !x
  return %rq, %rk, %other : !x, !x, !x
}

// CHECK-LABEL: func.func @needed_sooner(
// CHECK-NEXT: raddle.rope
// CHECK-NEXT: raddle.attention
// CHECK-NEXT: raddle.append_kv
// CHECK-NOT: rope(
func.func @needed_sooner(%k: !x, %cache: !cache, %t: !t, %p: !p, %start: i64) -> !x {
  %rk = raddle.rope %k, %t, %t, %p : !x, !t, !t, !p -> !x
  %out = raddle.attention %rk, %cache, %cache : !x, !cache, !cache -> !x
  raddle.append_kv %cache, %rk starts(%start : i64) : !cache, !x
  return %out : !x
}

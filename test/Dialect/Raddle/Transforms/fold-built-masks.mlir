// RUN: raddle-opt %s -raddle-fold-built-masks | raddle-opt | FileCheck %s

!x = tensor<?x2x?x64xf16>
!m = tensor<?x?xf16>

// CHECK-LABEL: func.func @folded(
// CHECK-SAME: %[[LQ:[a-z0-9]*]]: i64, %[[LK:[a-z0-9]*]]: i64, %[[START:[a-z0-9]*]]: i64
// CHECK-NEXT: %[[MASK:.*]] = raddle.mask.chunked
// CHECK-NEXT: raddle.attention {{.*}} mask(%[[MASK]]) q_start(%[[START]] : i64) extent(%[[LQ]], %[[LK]]) :
func.func @folded(%x: !x, %lq: i64, %lk: i64, %start: i64) -> !x {
  %mask = raddle.mask.chunked 64
  %built = raddle.build_mask %mask, %lq, %lk q_start(%start) : !m
  %out = raddle.attention %x, %x, %x bias(%built : !m) : !x, !x, !x -> !x
  return %out : !x
}

// The op's own mask joins it at the same positions, but not at others.
// CHECK-LABEL: func.func @with_a_mask(
// CHECK: %[[BUILT:.*]] = raddle.build_mask
// CHECK-NEXT: %[[BOTH:.*]] = raddle.mask.and
// CHECK-NEXT: raddle.attention {{.*}} mask(%[[BOTH]]) extent(
// CHECK-NEXT: raddle.attention {{.*}} bias(%[[BUILT]] :
// CHECK-NEXT: raddle.attention {{.*}} bias(%[[BUILT]] :
func.func @with_a_mask(%x: !x, %n: i64, %starts: tensor<?xi32>) -> (!x, !x, !x) {
  %own = raddle.mask.window 9
  %mask = raddle.mask.chunked 64
  %built = raddle.build_mask %mask, %n, %n : !m
  %a = raddle.attention %x, %x, %x mask(%own) bias(%built : !m) : !x, !x, !x -> !x
  %b = raddle.attention %x, %x, %x mask(%own) q_start(%n : i64) bias(%built : !m) : !x, !x, !x -> !x
  %c = raddle.attention %x, %x, %x kv_starts(%starts : tensor<?xi32>) bias(%built : !m)
      : !x, !x, !x -> !x
  return %a, %b, %c : !x, !x, !x
}

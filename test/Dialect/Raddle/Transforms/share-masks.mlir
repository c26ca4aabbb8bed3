// RUN: raddle-opt %s -raddle-share-masks | raddle-opt | FileCheck %s

// CHECK-LABEL: func.func @canonical(
// CHECK-DAG: %[[CAUSAL:.*]] = raddle.mask.causal
// CHECK-DAG: %[[WINDOW:.*]] = raddle.mask.window 10
// CHECK-DAG: %[[BAND:.*]] = raddle.mask.band left(9) right(-2)
// CHECK-NOT: raddle.mask
// CHECK: return %[[CAUSAL]], %[[CAUSAL]], %[[WINDOW]], %[[WINDOW]], %[[BAND]]
func.func @canonical() -> (!raddle.mask, !raddle.mask, !raddle.mask, !raddle.mask, !raddle.mask) {
  %huge = raddle.mask.window 4611686018427387904
  %behind = raddle.mask.band right(0)
  %near = raddle.mask.band left(9) right(5)
  %window = raddle.mask.and %near, %huge
  %hidden = raddle.mask.not %window
  %twice = raddle.mask.not %hidden
  %either = raddle.mask.or %twice, %twice
  %past = raddle.mask.band right(-2)
  %band = raddle.mask.and %past, %near
  return %huge, %behind, %window, %either, %band
      : !raddle.mask, !raddle.mask, !raddle.mask, !raddle.mask, !raddle.mask
}

// Regions are compared too. Two results stay two arrays.
// CHECK-LABEL: func.func @equal(
// CHECK: %[[MASK:.*]] = raddle.mask.where
// CHECK-NOT: raddle.mask.where
// CHECK-COUNT-2: raddle.build_mask %[[MASK]]
func.func @equal(%n: i64) -> (tensor<?x?xf16>, tensor<?x?xf16>) {
  %a = raddle.mask.where {
  ^bb0(%b: i64, %h: i64, %p: i64, %j: i64):
    %seen = arith.cmpi ne, %p, %j : i64
    raddle.yield %seen : i1
  }
  %c = raddle.mask.where {
  ^bb0(%b: i64, %h: i64, %p: i64, %j: i64):
    %seen = arith.cmpi ne, %p, %j : i64
    raddle.yield %seen : i1
  }
  %x = raddle.build_mask %a, %n, %n : tensor<?x?xf16>
  %y = raddle.build_mask %c, %n, %n : tensor<?x?xf16>
  return %x, %y : tensor<?x?xf16>, tensor<?x?xf16>
}

// RUN: raddle-opt %s -raddle-fuse-activation | raddle-opt | FileCheck %s

!x = tensor<?x8xf16>
!h = tensor<?x4xf16>
!i = tensor<?xi32>
!w = tensor<2x8x8xf16>

// CHECK-LABEL: func.func @f(
// CHECK-NEXT: %[[F:.*]] = raddle.activation
// CHECK: %[[FUSED:.*]] = raddle.grouped_matmul {{.*}} activation(%[[F]]) gate second : {{.*}} -> tensor<?x4xf16>
// A product that is also returned stays.
// CHECK-NEXT: %[[KEPT:.*]] = raddle.grouped_matmul {{.*}} -> tensor<?x8xf16>
// CHECK-NEXT: %[[LATE:.*]] = raddle.moe_activate %[[KEPT]], %[[F]] gate first
// CHECK-NEXT: return %[[FUSED]], %[[KEPT]], %[[LATE]]
func.func @f(%x: !x, %i: !i, %w: !w) -> (!h, !x, !h) {
  %y = raddle.grouped_matmul %x, %w, %i : !x, !w, !i -> !x
  %f = raddle.activation {
  ^bb0(%gate: f32, %up: f32):
    %both = arith.mulf %gate, %up : f32
    raddle.yield %both : f32
  }
  %fused = raddle.moe_activate %y, %f gate second : !x -> !h
  %kept = raddle.grouped_matmul %x, %w, %i : !x, !w, !i -> !x
  %late = raddle.moe_activate %kept, %f gate first : !x -> !h
  return %fused, %kept, %late : !h, !x, !h
}

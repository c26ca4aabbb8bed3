// RUN: raddle-opt %s -raddle-fuse-dispatch | raddle-opt | FileCheck %s

!x = tensor<?x8xf16>
!i = tensor<?xi32>
!w = tensor<2x8x8xf16>

// CHECK-LABEL: func.func @fused(
// CHECK-SAME: %[[X:[a-z0-9]*]]: tensor{{[^,]*}}, %[[I:[a-z0-9]*]]: tensor
// CHECK-NEXT: raddle.grouped_matmul %[[X]], {{.*}} gather(%[[I]] : {{.*}}) weigh(%[[X]], %[[I]] :
// CHECK-NEXT: return
func.func @fused(%x: !x, %i: !i, %w: !w) -> !x {
  %rows = raddle.moe_dispatch %x, %i weigh(%x, %i : !x, !i) : !x, !i -> !x
  %y = raddle.grouped_matmul %rows, %w, %i : !x, !w, !i -> !x
  return %y : !x
}

// A matmul has one gather, so it keeps reading these rows.
// CHECK-LABEL: func.func @gathered_twice(
// CHECK-NEXT: %[[ROWS:.*]] = raddle.moe_dispatch
// CHECK-NEXT: raddle.grouped_matmul %[[ROWS]],
func.func @gathered_twice(%x: !x, %i: !i, %w: !w) -> !x {
  %rows = raddle.moe_dispatch %x, %i : !x, !i -> !x
  %y = raddle.grouped_matmul %rows, %w, %i gather(%i : !i) : !x, !w, !i -> !x
  return %y : !x
}

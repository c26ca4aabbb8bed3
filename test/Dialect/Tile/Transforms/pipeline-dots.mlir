// RUN: raddle-opt %s -rtile-build-rings -rtile-pipeline-dots | FileCheck %s

!view = !rtile.view<?x?xf16>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// CHECK-LABEL: @rotated
// CHECK: scf.if
// CHECK: rtile.start_dot {{.*}} transposed
// CHECK: %[[LOOP:.*]]:2 = rtile.stream %[[STEP:.*]] to {{.*}} carry (%[[ACC:.*]] = %{{.*}}, %[[P:.*]] = %
// CHECK:   rtile.take_turn
// CHECK-NEXT: %[[FIRST:.*]] = rtile.start_dot {{.*}} transposed
// CHECK-NEXT: rtile.push %{{.*}}[%[[STEP]],
// CHECK-NEXT: %[[V:.*]] = rtile.acquire
// CHECK-NEXT: %[[LATE:.*]] = rtile.start_dot %[[P]], %[[V]] into %[[ACC]]
// CHECK-NEXT: rtile.pass_turn
// CHECK-NEXT: %[[S:.*]] = rtile.wait %[[FIRST]]
// CHECK-NEXT: %[[E:.*]] = rtile.map
// CHECK:      %[[DONE:.*]] = rtile.wait %[[LATE]] after(%[[E]] :
// CHECK-NEXT: %[[NEXT:.*]] = rtile.convert %[[E]]
// CHECK-NEXT: rtile.yield %[[DONE]], %[[NEXT]]
// CHECK: rtile.start_dot %[[LOOP]]#1, %{{.*}} into %[[LOOP]]#0
// CHECK: } else {
rtile.kernel @rotated(%in: !view, %x: f32) schedule <overlap = true, hold = true, turns = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %e = rtile.map (%y = %s) : (!sums) -> !sums {
        %z = math.exp2 %y : f32
        rtile.yield %z : f32
      }
      %p = rtile.convert %e : !sums -> !half
      %v = rtile.load %in[%j, %i] : !view -> !half
      %next = rtile.dot %p, %v into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// The first dot needs the second's last result, so the loop must stay as it is.
// CHECK-LABEL: @dependent
// CHECK-NOT: scf.if
// CHECK: %[[FIRST:.*]] = rtile.start_dot
// CHECK-NEXT: rtile.wait %[[FIRST]]
// CHECK: %[[SECOND:.*]] = rtile.start_dot
// CHECK-NEXT: rtile.wait %[[SECOND]]
rtile.kernel @dependent(%in: !view, %x: f32) schedule <overlap = true> {
  rtile.for_work %i {
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %a = rtile.load %in[%j, %i] : !view -> !half
      %half = rtile.dot %a, %a into %acc : !half, !half -> !sums
      %b = rtile.load %in[%i, %j] : !view -> !half
      %next = rtile.dot %b, %b into %half : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

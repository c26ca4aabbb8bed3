// RUN: raddle-opt %s -rtile-build-rings -rtile-pipeline-dots | FileCheck %s

!view = !rtile.view<?x?xf16>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// The second dot runs during the work on the first one's result. The copiers add the stashed sum.
// CHECK-LABEL: @deferred
// CHECK: %[[FIRST:.*]] = rtile.start_dot
// CHECK-NOT: rtile.wait
// CHECK: %[[SECOND:.*]] = rtile.start_dot
// CHECK: rtile.wait %[[FIRST]]
// CHECK: math.exp2
// CHECK: rtile.wait %[[SECOND]]
// CHECK: arith.mulf
// CHECK: rtile.stash
// CHECK: rtile.accumulate {{.*}} : !rtile.ring<
rtile.kernel @deferred(%in: !view, %to: !rtile.view<?x4096xf32>) schedule <defer = true> {
  rtile.for_work %i {
    %own = rtile.load %in[%i, %i] : !view -> !half
    rtile.stream %j to %i {
      %a = rtile.load %in[%j, %i] : !view -> !half
      %first = rtile.dot %own, %a transposed : !half, !half -> !sums
      %b = rtile.load %in[%i, %j] : !view -> !half
      %second = rtile.dot %own, %b transposed : !half, !half -> !sums
      %e = rtile.map (%y = %first) : (!sums) -> !sums {
        %z = math.exp2 %y : f32
        rtile.yield %z : f32
      }
      %both = rtile.map (%x = %e, %y = %second) : (!sums, !sums) -> !sums {
        %z = arith.mulf %x, %y : f32
        rtile.yield %z : f32
      }
      rtile.accumulate %both to %to[%j] : !sums -> !rtile.view<?x4096xf32>
      rtile.yield
    }
  }
}

// The dot that reads the stash runs a step late, so its ring starts with zeros and ends with one more
// dot. It has the step's one turn.
// CHECK-LABEL: @late
// CHECK: %[[ZEROS:.*]] = rtile.splat
// CHECK-NEXT: rtile.stash %[[ZEROS]] to
// CHECK: rtile.stream %[[STEP:.*]] to %[[STEPS:.*]] {
// CHECK: rtile.wait
// CHECK: rtile.stash
// CHECK: rtile.take_turn
// CHECK-NEXT: rtile.start_dot transposed_a
// CHECK-NEXT: rtile.pass_turn
// CHECK: scf.if
// CHECK: %[[BEFORE:.*]] = arith.subi %[[STEP]]
// CHECK: rtile.accumulate {{.*}}[%[[BEFORE]]]
// CHECK: rtile.start_dot transposed_a
// CHECK: scf.if
// CHECK: %[[LAST:.*]] = arith.subi %[[STEPS]]
// CHECK: rtile.accumulate {{.*}}[%[[LAST]]]
rtile.kernel @late(%in: !view, %to: !rtile.view<?x4096xf32>) schedule <turns = true, defer = true> {
  rtile.for_work %i {
    %own = rtile.load %in[%i, %i] : !view -> !half
    rtile.stream %j to %i {
      %a = rtile.load %in[%j, %i] : !view -> !half
      %first = rtile.dot %own, %a transposed : !half, !half -> !sums
      %rounded = rtile.convert %first : !sums -> !half
      %share = rtile.dot transposed_a %rounded, %own : !half, !half -> !sums
      rtile.accumulate %share to %to[%j] : !sums -> !rtile.view<?x4096xf32>
      rtile.yield
    }
  }
}

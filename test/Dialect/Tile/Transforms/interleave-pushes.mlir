// RUN: raddle-opt %s -rtile-build-rings -rtile-interleave-pushes -rtile-place-releases | FileCheck %s
// RUN: raddle-opt %s -rtile-build-rings -rtile-interleave-pushes=wide-only | FileCheck %s --check-prefix=WIDE
// WIDE-NOT: rtile.consumers

!view = !rtile.view<?x?xf16>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// The first two steps' loads start before the wait for the first operand.
// CHECK-LABEL: rtile.kernel @three
// CHECK: rtile.consumers 1
// CHECK: rtile.push %{{.*}} to %[[A:[a-z_0-9]*]]
// CHECK: %[[AHEAD:.*]] = arith.constant 2 : i32
// CHECK: rtile.stream
// CHECK-NEXT: rtile.push %{{.*}} to %[[B:[a-z_0-9]*]]
// CHECK: rtile.acquire %[[A]]
// CHECK-NEXT: rtile.stream %[[STEP:[a-z_0-9]*]]
// CHECK: scf.if
// CHECK-NEXT: %[[LATER:.*]] = arith.addi %[[STEP]], %[[AHEAD]]
// CHECK-NEXT: rtile.push %{{.*}}[%[[LATER]], {{.*}} to %[[B]]
// CHECK: rtile.acquire %[[B]]
// CHECK-NEXT: rtile.dot
rtile.kernel @three(%in: !view) schedule <stages = 3> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    rtile.stream %j to %i {
      %b = rtile.load %in[%j, %i] : !view -> !half
      %d = rtile.dot %a, %b : !half, !half -> !sums
    }
  }
}

// With one stage, the next load follows the release.
// CHECK-LABEL: rtile.kernel @one
// CHECK: rtile.dot
// CHECK-NEXT: rtile.release
// CHECK: scf.if
// CHECK: rtile.push
rtile.kernel @one(%in: !view) schedule <stages = 1> {
  rtile.for_work %i {
    rtile.stream %j to %i {
      %b = rtile.load %in[%j, %i] : !view -> !half
      %d = rtile.dot %b, %b : !half, !half -> !sums
    }
  }
}

// A place that the step before gives is not known early.
// CHECK-LABEL: rtile.kernel @carried
// CHECK: rtile.stream
// CHECK-NEXT: rtile.push
// CHECK-NEXT: rtile.acquire
rtile.kernel @carried(%in: !view) {
  rtile.for_work %i {
    %last = rtile.stream %j to %i carry (%row = %i) -> (i32) {
      %b = rtile.load %in[%row, %i] : !view -> !half
      %d = rtile.dot %b, %b : !half, !half -> !sums
      rtile.yield %j : i32
    }
  }
}

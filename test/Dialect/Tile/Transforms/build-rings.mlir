// RUN: raddle-opt %s -rtile-build-rings | FileCheck %s

!view = !rtile.view<?x?xf16>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// CHECK: %[[ONCE:.*]] = rtile.ring : !rtile.ring<1 of <64x64xf16>>
// CHECK: %[[STREAMED:.*]] = rtile.ring : !rtile.ring<3 of <64x64xf16>>
// CHECK: rtile.push %{{.*}} to %[[ONCE]]
// CHECK-NEXT: %[[A:.*]] = rtile.acquire %[[ONCE]]
// The store still wants the first tile in registers.
// CHECK-NEXT: %[[COPY:.*]] = rtile.load
// CHECK-NEXT: rtile.store %[[COPY]]
// CHECK: rtile.push %{{.*}} to %[[STREAMED]]
// CHECK-NEXT: %[[B:.*]] = rtile.acquire %[[STREAMED]]
// An accumulator is no factor, so its load stays.
// CHECK-NEXT: %[[C:.*]] = rtile.load
// CHECK-NEXT: rtile.dot %[[A]], %[[B]] into %[[C]]
rtile.kernel @k(%in: !view, %bias: !rtile.view<?x?xf32>, %out: !view) schedule <stages = 3> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    rtile.store %a, %out[%i, %i] : !half -> !view
    rtile.stream %j to %i {
      %b = rtile.load %in[%j, %i] : !view -> !half
      %c = rtile.load %bias[%j, %i] : !rtile.view<?x?xf32> -> !sums
      %d = rtile.dot %a, %b into %c : !half, !half -> !sums
    }
  }
}

// A load that comes ahead has a ring though no dot reads it.
// CHECK-LABEL: rtile.kernel @ahead
// CHECK: %[[RING:.*]] = rtile.ring : !rtile.ring<4 of <64x64xf16>>
// CHECK: rtile.push %{{.*}} to %[[RING]]
// CHECK-NEXT: %[[STAGE:.*]] = rtile.acquire %[[RING]]
// CHECK-NEXT: %[[TILE:.*]] = rtile.fetch %[[STAGE]]
// CHECK-NEXT: rtile.store %[[TILE]]
rtile.kernel @ahead(%in: !view, %out: !view) schedule <ahead = 4> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] ahead : !view -> !half
    rtile.store %a, %out[%i, %i] : !half -> !view
  }
}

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

!bytes = !rtile.view<?x?xi8>
!codes = !rtile.tile<64x64xi8>

// Codes are unpacked from their stage, and in a stream their ring has the depth `ahead`.
// CHECK-LABEL: rtile.kernel @unpacked
// CHECK: %[[ONCE:.*]] = rtile.ring : !rtile.ring<1 of <64x64xi8>>
// CHECK: %[[STREAMED:.*]] = rtile.ring : !rtile.ring<5 of <64x64xi8>>
// CHECK-NOT: rtile.ring :
// CHECK: %[[A:.*]] = rtile.acquire %[[ONCE]]
// CHECK-NEXT: rtile.unpack int8 %[[A]]
// CHECK: %[[B:.*]] = rtile.acquire %[[STREAMED]]
// CHECK-NEXT: %[[SCALES:.*]] = rtile.load
// CHECK-NEXT: rtile.unpack e4m3 %[[B]] scales(%[[SCALES]] :
rtile.kernel @unpacked(%bytes: !bytes, %in: !view) schedule <stages = 3, ahead = 5> {
  rtile.for_work %i {
    %a = rtile.load %bytes[%i, %i] : !bytes -> !codes
    %x = rtile.unpack int8 %a : !codes -> !half
    rtile.stream %j to %i {
      %b = rtile.load %bytes[%j, %i] : !bytes -> !codes
      %s = rtile.load %in[%j, %i] : !view -> !rtile.tile<64x8xf16>
      %y = rtile.unpack e4m3 %b scales(%s : !rtile.tile<64x8xf16>) run 8 : !codes -> !half
    }
  }
}

// A first operand stays in registers unless it is transposed. A stash has one stage, even in a stream.
// CHECK-LABEL: rtile.kernel @stashed
// CHECK-COUNT-3: rtile.ring : !rtile.ring<1 of <64x64xf16>>
// CHECK: %[[X:.*]] = rtile.splat
// CHECK-NEXT: %[[Y:.*]] = rtile.load {{.*}} transposed
// CHECK-NEXT: rtile.stream
// CHECK-NEXT: rtile.stash %[[Y]] to %[[FIRST:.*]] :
// CHECK-NEXT: %[[B:.*]] = rtile.acquire %[[FIRST]]
// CHECK-NEXT: rtile.dot %[[X]], %[[B]]
// CHECK-NEXT: rtile.stash %[[X]] to %[[SECOND:.*]] :
// CHECK-NEXT: %[[C:.*]] = rtile.acquire %[[SECOND]]
// CHECK-NEXT: rtile.stash %[[Y]] to %[[THIRD:.*]] :
// CHECK-NEXT: %[[D:.*]] = rtile.acquire %[[THIRD]]
// CHECK-NEXT: rtile.dot transposed_a %[[C]], %[[D]]
rtile.kernel @stashed(%in: !view) schedule <stages = 3> {
  %one = arith.constant 1.0 : f16
  rtile.for_work %i {
    %x = rtile.splat %one : !half
    %y = rtile.load %in[%i, %i] transposed : !view -> !half
    rtile.stream %j to %i {
      %c = rtile.dot %x, %y : !half, !half -> !sums
      %d = rtile.dot transposed_a %x, %y : !half, !half -> !sums
    }
  }
}

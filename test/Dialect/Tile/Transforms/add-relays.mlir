// RUN: raddle-opt %s -rtile-build-rings -rtile-add-relays | FileCheck %s
// RUN: raddle-opt %s -rtile-build-rings -rtile-add-relays -rtile-add-relays | FileCheck %s
// RUN: raddle-opt %s -rtile-build-rings -rtile-interleave-pushes=wide-only -rtile-add-relays \
// RUN:   | FileCheck %s --check-prefix=WIDE

!view = !rtile.view<?x?xf16>
!bytes = !rtile.view<?x?xi8>
!codes = !rtile.tile<64x64xi8>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// CHECK-LABEL: @widened
// CHECK: %[[CODES:.*]] = rtile.ring : !rtile.ring<2 of <64x64xi8>>
// CHECK: %[[VALUES:.*]] = rtile.ring : !rtile.ring<3 of <64x64xf16>>
// CHECK: rtile.push %{{.*}} to %[[CODES]]
// CHECK-NEXT: rtile.relay %[[CODES]] to %[[VALUES]] as e5m2
// CHECK-NEXT: %[[B:.*]] = rtile.acquire %[[VALUES]]
// CHECK-NEXT: rtile.dot %{{.*}}, %[[B]]
rtile.kernel @widened(%in: !view, %bytes: !bytes) schedule <stages = 3, ahead = 2> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    rtile.stream %j to %i {
      %codes = rtile.load %bytes[%j, %i] : !bytes -> !codes
      %b = rtile.unpack e5m2 %codes : !codes -> !half
      %c = rtile.dot %a, %b : !half, !half -> !sums
    }
  }
}

// The consumers keep codes with scales, codes of four bits, and values that they need themselves.
// CHECK-LABEL: @kept
// CHECK-NOT: rtile.relay
// CHECK: rtile.unpack e4m3
// CHECK-NEXT: rtile.stash
// CHECK-NOT: rtile.relay
// CHECK: rtile.unpack e2m1
// CHECK-NEXT: rtile.stash
// CHECK-NOT: rtile.relay
// CHECK: rtile.unpack int8
// CHECK-NEXT: rtile.stash
rtile.kernel @kept(%in: !view, %bytes: !bytes) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    %s = rtile.load %in[%i, %i] : !view -> !rtile.tile<64x1xf16>
    %first = rtile.load %bytes[%i, %i] : !bytes -> !codes
    %scaled = rtile.unpack e4m3 %first scales(%s : !rtile.tile<64x1xf16>) : !codes -> !half
    %x = rtile.dot %a, %scaled : !half, !half -> !sums
    %second = rtile.load %bytes[%i, %i] : !bytes -> !rtile.tile<64x32xi8>
    %nibbles = rtile.unpack e2m1 %second : !rtile.tile<64x32xi8> -> !half
    %y = rtile.dot %a, %nibbles : !half, !half -> !sums
    %third = rtile.load %bytes[%i, %i] : !bytes -> !codes
    %shared = rtile.unpack int8 %third : !codes -> !half
    %z = rtile.dot %shared, %shared : !half, !half -> !sums
  }
}

!wide = !rtile.tile<64x128xi8>
!tall = !rtile.tile<128x64xi8>

// Only the operand that is not transposed is turned.
// CHECK-LABEL: @turned
// CHECK: rtile.push %{{.*}} to %[[KEYS:.*]] : {{.*}} -> !rtile.ring<3 of <64x128xi8>>
// CHECK-NEXT: rtile.acquire %[[KEYS]]
// CHECK: rtile.push %{{.*}} to %[[CODES:.*]] : {{.*}} -> !rtile.ring<3 of <128x64xi8>>
// CHECK-NEXT: rtile.relay %[[CODES]] to %[[TURNED:[a-z_0-9]*]] : {{.*}} -> !rtile.ring<3 of <128x64xi8>>
// CHECK-NEXT: %[[V:.*]] = rtile.acquire %[[TURNED]]
// CHECK-NEXT: rtile.dot %{{.*}}, %[[V]]
rtile.kernel @turned(%bytes: !bytes, %x: f32) schedule <stages = 3> {
  rtile.for_work %i {
    %numbers = rtile.splat %x : !rtile.tile<64x128xf32>
    %p = rtile.pack e4m3 %numbers : !rtile.tile<64x128xf32> -> !wide
    rtile.stream %j to %i {
      %k = rtile.load %bytes[%j, %i] : !bytes -> !wide
      %s = rtile.dot %k, %k transposed : !wide, !wide -> !sums
      %v = rtile.load %bytes[%j, %i] : !bytes -> !tall
      %c = rtile.dot %p, %v : !wide, !tall -> !sums
    }
  }
}

// A dot of f32 leaves the kernel without copiers.
// WIDE: rtile.relay
// WIDE-LABEL: @own_loads
// WIDE-NOT: rtile.relay
// WIDE: rtile.unpack
// WIDE-NEXT: rtile.stash
rtile.kernel @own_loads(%in: !rtile.view<?x?xf32>, %bytes: !bytes) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf32> -> !sums
    %square = rtile.dot %a, %a : !sums, !sums -> !sums
    %p = rtile.convert %square : !sums -> !half
    %codes = rtile.load %bytes[%i, %i] : !bytes -> !codes
    %b = rtile.unpack e4m3 %codes : !codes -> !half
    %c = rtile.dot %p, %b : !half, !half -> !sums
  }
}

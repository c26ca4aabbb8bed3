// RUN: raddle-opt %s -rtile-place-releases | FileCheck %s
// A stage that is already released is left alone.
// RUN: raddle-opt %s -rtile-place-releases -rtile-place-releases | FileCheck %s

!ring = !rtile.ring<2 of <64x64xf16>>
!stage = !rtile.stage<64x64xf16>
!pending = !rtile.pending<64x64xf32>

// CHECK: %[[A:.*]] = rtile.acquire
// CHECK-NEXT: scf.if
// CHECK-NEXT:   rtile.stream
// CHECK-NEXT:     %[[B:.*]] = rtile.acquire
// CHECK-NEXT:     rtile.start_dot
// CHECK-NEXT:     rtile.pass_turn
// CHECK-NEXT:     rtile.wait
// CHECK-NEXT:     rtile.release %[[B]]
// CHECK-NEXT:   }
// CHECK-NEXT:   rtile.release %[[A]]
// CHECK-NEXT:   rtile.take_turn
// CHECK-NEXT: } else {
// CHECK-NEXT:   rtile.release %[[A]]
// CHECK-NEXT:   rtile.take_turn
rtile.kernel @k(%n: i32) {
  %first = rtile.ring : !ring
  %second = rtile.ring : !ring
  rtile.for_work %i {
    %c = arith.cmpi slt, %i, %n : i32
    %a = rtile.acquire %first : !ring
    scf.if %c {
      rtile.stream %j to %n {
        %b = rtile.acquire %second : !ring
        %p = rtile.start_dot %a, %b : !stage, !stage -> !pending
        rtile.pass_turn
        %t = rtile.wait %p : !pending
      }
      rtile.take_turn
    } else {
      rtile.take_turn
    }
  }
}

!codes = !rtile.ring<2 of <64x64xi8>>
!bytes = !rtile.stage<64x64xi8>
!half = !rtile.tile<64x64xf16>

// Codes are held until the op that needs all their values, if that is the only one to use them.
// CHECK-LABEL: @unpacked
// CHECK: rtile.unpack e4m3 %[[A:.*]] :
// CHECK-NEXT: rtile.stash
// CHECK-NEXT: rtile.release %[[A]]
// CHECK: rtile.unpack e5m2 %[[B:.*]] :
// CHECK-NEXT: rtile.start_dot
// CHECK-NEXT: rtile.release %[[B]]
// CHECK-NEXT: rtile.wait
// CHECK: rtile.unpack int8 %[[C:.*]] :
// CHECK-NEXT: rtile.release %[[C]]
// CHECK-NEXT: rtile.convert
rtile.kernel @unpacked() {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !ring
  rtile.for_work %i {
    %a = rtile.acquire %codes : !codes
    %x = rtile.unpack e4m3 %a : !bytes -> !half
    rtile.stash %x to %values : !ring
    %stashed = rtile.acquire %values : !ring
    %b = rtile.acquire %codes : !codes
    %y = rtile.unpack e5m2 %b : !bytes -> !half
    %p = rtile.start_dot %y, %stashed : !half, !stage -> !pending
    %t = rtile.wait %p : !pending
    %c = rtile.acquire %codes : !codes
    %z = rtile.unpack int8 %c : !bytes -> !half
    %wide = rtile.convert %z : !half -> !rtile.tile<64x64xf32>
  }
}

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

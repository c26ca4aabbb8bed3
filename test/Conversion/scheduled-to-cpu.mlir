// RUN: raddle-opt %s -convert-tile-to-cpu | FileCheck %s --implicit-check-not=math.fma \
// RUN:   --implicit-check-not='dense<-1>'

!view = !rtile.view<?x?xf32>
!tile = !rtile.tile<8x8xf32>
!ring = !rtile.ring<2 of <8x8xf32>>
!stage = !rtile.stage<8x8xf32>
!pending = !rtile.pending<8x8xf32>

// CHECK-LABEL: llvm.func internal @raddle.work_item(
rtile.kernel @kernel(%in: !view, %out: !view, %x: f32) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {}
  }
  rtile.consumers 1 {
    // CHECK: scf.while
    rtile.for_work %i {
      // CHECK: llvm.intr.masked.load
      rtile.push %in[%i, %i] to %ring : !view -> !ring
      // An item that misused a ring runs again, and finds its stages spoiled.
      // CHECK: scf.if
      // CHECK: dense<-1>
      %stage = rtile.acquire %ring : !ring
      rtile.take_turn
      %first = rtile.start_dot %stage, %stage : !stage, !stage -> !pending
      %second = rtile.start_dot %stage, %stage : !stage, !stage -> !pending
      rtile.pass_turn
      // CHECK: math.sqrt
      %between = math.sqrt %x : f32
      // The wait for the second dot runs both, so the stage is not read after its release.
      // CHECK-COUNT-8: math.fma
      %b = rtile.wait %second : !pending
      // CHECK: dense<-1>
      rtile.release %stage : !stage
      %a = rtile.wait %first : !pending
      // CHECK: llvm.intr.masked.store
      rtile.store %a, %out[%i, %i] : !tile -> !view
    }
  }
}

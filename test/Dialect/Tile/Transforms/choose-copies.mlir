// RUN: raddle-opt %s -rtile-choose-copies -split-input-file -verify-diagnostics | FileCheck %s

!ring = !rtile.ring<2 of <64x64xf16>>
!rows = !rtile.view<?x64xf16>
!table = !rtile.view<?x?xi32>

// CHECK-LABEL: rtile.kernel @producer
// CHECK: rtile.push {{.*}} by tma :
// CHECK: rtile.push {{.*}} by copiers : !rtile.view<?x64xf16, strides
// Pages of 8 slots suit TMA, and pages of 4 do not.
// CHECK: rtile.push {{.*}} by tma :
// CHECK: rtile.push {{.*}} by copiers :
// Nor do folded heads.
// CHECK: rtile.push {{.*}} by copiers :
// A choice that was made stays.
// CHECK: rtile.push {{.*}} by copiers :
rtile.kernel @producer(%plain: !rows, %strided: !rtile.view<?x64xf16, strides = [?, ?]>,
                       %eight: !rtile.view<?x8x64xf16>, %four: !rtile.view<?x4x64xf16>, %t: !table) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {
      rtile.push %plain[%i, %i] to %ring : !rows -> !ring
      rtile.push %strided[%i, %i] to %ring : !rtile.view<?x64xf16, strides = [?, ?]> -> !ring
      %large = rtile.rows %eight[%i] from %i to %i pages(%t : !table) : !rtile.view<?x8x64xf16> -> !rows
      rtile.push %large[%i, %i] to %ring : !rows -> !ring
      %small = rtile.rows %four[%i] from %i to %i pages(%t : !table) : !rtile.view<?x4x64xf16> -> !rows
      rtile.push %small[%i, %i] to %ring : !rows -> !ring
      %folded = rtile.rows %eight[%i] from %i to %i fold 2 : !rtile.view<?x8x64xf16> -> !rows
      rtile.push %folded[%i, %i] to %ring : !rows -> !ring
      rtile.push %plain[%i, %i] to %ring by copiers : !rows -> !ring
    }
  }
  rtile.consumers 1 { rtile.for_work %i {} }
}

// CHECK-LABEL: rtile.kernel @consumers
// CHECK: rtile.push {{.*}} by consumers :
rtile.kernel @consumers(%plain: !rows) {
  %ring = rtile.ring : !ring
  rtile.producer { rtile.for_work %i {} }
  rtile.consumers 1 {
    rtile.for_work %i { rtile.push %plain[%i, %i] to %ring : !rows -> !ring }
  }
}

// -----
// expected-error @below {{has no roles; run the scheduling passes first}}
rtile.kernel @early() { rtile.for_work %i {} }

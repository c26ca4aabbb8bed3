// RUN: raddle-opt %s -rtile-build-rings -rtile-interleave-pushes=wide-only -rtile-pipeline-dots \
// RUN:   -rtile-place-releases -rtile-split-roles -o %t
// RUN: raddle-opt %t -rtile-allocate | FileCheck %s

!halves = !rtile.view<?x?xf16>
!sums = !rtile.view<?x?xf32>

// A stage has room for whole panels, so 80 columns take the bytes of 128.
// CHECK-LABEL: rtile.kernel @two_consumers
// CHECK: rtile.ring at 16384 : !rtile.ring<1 of <128x80xf16>>
// CHECK: rtile.ring at 0 : !rtile.ring<1 of <64x80xf16>>
// CHECK: rtile.producer threads 128 registers 40 {
// CHECK: rtile.consumers 2 threads 256 registers 232 {
rtile.kernel @two_consumers(%in: !halves, %out: !sums) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !halves -> !rtile.tile<128x80xf16>
    %b = rtile.load %in[%i, %i] : !halves -> !rtile.tile<64x80xf16>
    %c = rtile.dot %a, %b transposed : !rtile.tile<128x80xf16>, !rtile.tile<64x80xf16> -> !rtile.tile<128x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<128x64xf32> -> !sums
  }
}

// The stages of twins take turns, and three blocks have a third of the registers each.
// CHECK-LABEL: rtile.kernel @twins
// CHECK: rtile.ring at 32768 :
// CHECK: rtile.ring at 0 :
// CHECK: rtile.ring at 8192 :
// CHECK: rtile.producer threads 128 registers 32 {
// CHECK: rtile.consumers 1 threads 128 registers 128 {
!half = !rtile.tile<64x64xf16>
!square = !rtile.tile<64x64xf32>
rtile.kernel @twins(%in: !halves, %out: !sums, %other: !sums) schedule <prefetch = true, resident = 3> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !halves -> !half
    %b = rtile.load %in[%i, %i] : !halves -> !half
    %c = rtile.load %in[%i, %i] : !halves -> !half
    %x = rtile.dot %a, %b : !half, !half -> !square
    %y = rtile.dot %a, %c : !half, !half -> !square
    rtile.store %x, %out[%i, %i] : !square -> !sums
    rtile.store %y, %other[%i, %i] : !square -> !sums
  }
}

// A ring of f32 that no dot reads leaves the kernel its producer.
// CHECK-LABEL: rtile.kernel @wide_fetch
// CHECK: rtile.producer threads 128 registers 255 {
// CHECK: rtile.consumers 1 threads 128 registers 255 {
rtile.kernel @wide_fetch(%in: !sums, %out: !sums) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] ahead : !sums -> !square
    rtile.store %a, %out[%i, %i] : !square -> !sums
  }
}

// CHECK-LABEL: rtile.kernel @one_warp
// CHECK: rtile.producer threads 0 {
// CHECK: rtile.consumers 1 threads 32 registers 255 {
rtile.kernel @one_warp(%in: !sums, %out: !sums) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !sums -> !rtile.tile<16x8xf32>
    rtile.store %a, %out[%i, %i] : !rtile.tile<16x8xf32> -> !sums
  }
}

// RUN: raddle-opt %s -rtile-build-rings -rtile-pipeline-dots -rtile-place-releases -rtile-split-roles \
// RUN:   -rtile-choose-copies -rtile-allocate -convert-tile-to-gpu | FileCheck %s

!view = !rtile.view<?x128xf16>
!starts = !rtile.view<?xi32>
!half = !rtile.tile<64x128xf16>
!sums = !rtile.tile<64x64xf32>

// Idle consumers ask for both lines of each row of the first step's tile, before they meet the producer.
// CHECK-LABEL: llvm.func @raddle_brief
// CHECK: nvvm.prefetch tensormap
// CHECK-COUNT-2: nvvm.prefetch level = L2
// CHECK-NOT: nvvm.prefetch
// CHECK: nvvm.wgmma.fence
rtile.kernel @brief(%in: !view, %starts: !starts) {
  rtile.for_work %i {
    %zero = arith.constant 0 : i32
    %first = rtile.read %starts[%i] : !starts
    %q = rtile.load %in[%i, %zero] : !view -> !half
    rtile.stream %j to %i {
      %row = arith.addi %first, %j : i32
      %k = rtile.load %in[%row, %zero] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
    }
  }
} {rtile.brief}

// They cannot follow the producer through a scan.
// CHECK-LABEL: llvm.func @raddle_scanning
// CHECK-NOT: nvvm.prefetch level
// CHECK: nvvm.wgmma.fence
rtile.kernel @scanning(%in: !view, %starts: !starts) {
  rtile.for_work %i {
    %zero = arith.constant 0 : i32
    %first = rtile.scan %n to %i -> (i32) {
      %length = rtile.read %starts[%n] : !starts
      %before = rtile.prefix sum %length : i32
      rtile.yield %before : i32
    }
    %q = rtile.load %in[%i, %zero] : !view -> !half
    rtile.stream %j to %i {
      %row = arith.addi %first, %j : i32
      %k = rtile.load %in[%row, %zero] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
    }
  }
} {rtile.brief}

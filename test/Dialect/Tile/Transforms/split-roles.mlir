// RUN: raddle-opt %s -rtile-split-roles | FileCheck %s
// RUN: raddle-opt %s -rtile-split-roles -rtile-split-roles | FileCheck %s

!view = !rtile.view<?x?xf16>
!ring = !rtile.ring<2 of <64x64xf16>>
!sums = !rtile.tile<128x64xf32>

// CHECK: rtile.ring
// CHECK-NEXT: rtile.producer {
// CHECK-NEXT:   rtile.for_work %[[ITEM:.*]] {
// CHECK-NEXT:     rtile.stream {{.*}} carry (%[[ROW:.*]] = %[[ITEM]]) -> (i32) {
// CHECK-NEXT:       rtile.push %{{.*}}[%[[ROW]],
// CHECK-NEXT:       %[[NEXT:.*]] = arith.addi %[[ROW]]
// CHECK-NEXT:       rtile.yield %[[NEXT]] : i32
// CHECK: rtile.consumers 2 {
// CHECK-NOT: rtile.push
// CHECK: rtile.acquire
rtile.kernel @k(%in: !view, %x: f32) {
  %ring = rtile.ring : !ring
  rtile.for_work %i {
    %start = rtile.splat %x : !sums
    %end:2 = rtile.stream %j to %i carry (%tile = %start, %row = %i) -> (!sums, i32) {
      rtile.push %in[%row, %j] to %ring : !view -> !ring
      %stage = rtile.acquire %ring : !ring
      rtile.release %stage : !rtile.stage<64x64xf16>
      %next = arith.addi %row, %j : i32
      rtile.yield %tile, %next : !sums, i32
    }
  }
}

// The producer finds out what an item is, and reports its faults. The consumers read nothing.
// CHECK-LABEL: rtile.kernel @sent
// CHECK: rtile.producer {
// CHECK:   %[[READ:.*]] = rtile.read
// CHECK:   %[[STEPS:.*]] = arith.maxsi %[[READ]]
// CHECK:   rtile.fault length
// CHECK-NEXT: rtile.send %[[STEPS]] : i32
// CHECK: rtile.consumers 1 {
// CHECK:   rtile.for_work
// CHECK-NEXT: %[[RECEIVED:.*]] = rtile.receive : i32
// CHECK-NEXT: rtile.stream %{{.*}} to %[[RECEIVED]]
rtile.kernel @sent(%in: !view, %lengths: !rtile.view<?xi32>, %zero: i32) {
  %ring = rtile.ring : !ring
  rtile.for_work %i {
    %length = rtile.read %lengths[%i] : !rtile.view<?xi32>
    %steps = arith.maxsi %length, %zero : i32
    %bad = arith.cmpi ne, %length, %steps : i32
    rtile.fault length in %i if %bad
    rtile.stream %j to %steps {
      rtile.push %in[%j, %zero] to %ring : !view -> !ring
      %stage = rtile.acquire %ring : !ring
      rtile.release %stage : !rtile.stage<64x64xf16>
    }
  }
}

!codes = !rtile.ring<2 of <64x64xi8>>

// CHECK-LABEL: rtile.kernel @relayed
// CHECK: rtile.producer {
// CHECK:   rtile.push
// CHECK-NEXT: rtile.relay
// CHECK-NEXT: }
// CHECK: rtile.consumers 1 {
// CHECK-NOT: rtile.relay
// CHECK: rtile.stash
rtile.kernel @relayed(%in: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !ring
  %stashed = rtile.ring : !ring
  rtile.for_work %i {
    rtile.push %in[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
    rtile.relay %codes to %values as int8 : !codes -> !ring
    %stage = rtile.acquire %values : !ring
    %tile = rtile.fetch %stage : !rtile.stage<64x64xf16>
    rtile.stash %tile to %stashed : !ring
  }
}

// The producer gets a signal too, and has the copiers make it, unless they are busy with rows.
// CHECK-LABEL: rtile.kernel @signals
// CHECK: rtile.producer {
// CHECK:   rtile.signal
// CHECK: rtile.consumers 1 {
// CHECK:   rtile.signal
rtile.kernel @signals(%in: !view, %counts: !rtile.view<?xi32>) {
  %ring = rtile.ring : !ring
  rtile.for_work %i {
    rtile.push %in[%i, %i] to %ring : !view -> !ring
    %stage = rtile.acquire %ring : !ring
    rtile.release %stage : !rtile.stage<64x64xf16>
    rtile.signal %i, %counts[%i] : !rtile.view<?xi32>
  }
}

// CHECK-LABEL: rtile.kernel @gathers
// CHECK-NOT: rtile.signal
// CHECK: rtile.consumers 1 {
// CHECK:   rtile.signal
rtile.kernel @gathers(%in: !rtile.view<?x?x?xf16>, %counts: !rtile.view<?xi32>, %zero: i32) {
  %ring = rtile.ring : !ring
  rtile.for_work %i {
    %rows = rtile.rows %in[%zero] from %zero to %i : !rtile.view<?x?x?xf16> -> !view
    rtile.push %rows[%zero, %zero] to %ring : !view -> !ring
    %stage = rtile.acquire %ring : !ring
    rtile.release %stage : !rtile.stage<64x64xf16>
    rtile.signal %i, %counts[%i] : !rtile.view<?xi32>
  }
}

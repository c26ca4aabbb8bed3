// RUN: raddle-opt %s -raddle-schedule-for-cpu=target=sm_90a -verify-diagnostics \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SM90 --implicit-check-not=rtile.producer
// RUN: raddle-opt %s -raddle-to-schedule='target=cpu plan-for=sm_80' 2>/dev/null \
// RUN:   | FileCheck %s --check-prefixes=CHECK,SM80
// RUN: raddle-opt %s -raddle-to-schedule=target=cpu | not grep rtile.ring
// RUN: not raddle-opt %s -raddle-schedule-for-cpu=target=cpu 2>&1 | FileCheck %s --check-prefix=CPU

// CPU: the target must be sm_90a or sm_80, got 'cpu'

!view = !rtile.view<?x?xf16>
!out = !rtile.view<?x?xf32>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// CHECK-LABEL: @taken
// SM80: rtile.consumers 1
// CHECK: rtile.push
// SM90: rtile.start_dot
// SM80: rtile.dot
// CHECK: rtile.release
rtile.kernel @taken(%in: !view, %out: !out) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    %c = rtile.dot %a, %a : !half, !half -> !sums
    rtile.store %c, %out[%i, %i] : !sums -> !out
  }
}

// CHECK-LABEL: @computed
// CHECK: rtile.stash
// SM90: rtile.start_dot
// SM80: rtile.dot
// CHECK-COUNT-2: rtile.release
rtile.kernel @computed(%in: !view, %out: !out) {
  %x = arith.constant 2.0 : f16
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    %b = rtile.splat %x : !half
    %c = rtile.dot %a, %b : !half, !half -> !sums
    rtile.store %c, %out[%i, %i] : !sums -> !out
  }
}

// Only sm_90a has copiers.
// CHECK-LABEL: @widened
// SM90: rtile.relay
// SM80-NOT: rtile.relay
// SM80: rtile.unpack
// SM80: rtile.stash
rtile.kernel @widened(%in: !view, %bytes: !rtile.view<?x?xi8>, %out: !out) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !view -> !half
    %codes = rtile.load %bytes[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    %b = rtile.unpack int8 %codes : !rtile.tile<64x64xi8> -> !half
    %c = rtile.dot %a, %b : !half, !half -> !sums
    rtile.store %c, %out[%i, %i] : !sums -> !out
  }
}

// CHECK-LABEL: @rereads
// CHECK-NOT: rtile.ring
// expected-remark @below {{@rereads stays unscheduled: on a GPU, a kernel cannot store to a view}}
rtile.kernel @rereads(%both: !view) {
  rtile.for_work %i {
    %a = rtile.load %both[%i, %i] : !view -> !half
    %c = rtile.dot %a, %a : !half, !half -> !sums
    %rounded = rtile.convert %c : !sums -> !half
    rtile.store %rounded, %both[%i, %i] : !half -> !view
  }
}

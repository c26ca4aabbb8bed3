// RUN: raddle-opt %s -rtile-build-rings -rtile-add-relays -rtile-pipeline-dots | FileCheck %s
// RUN: not raddle-opt %s -rtile-pipeline-dots 2>&1 | FileCheck %s --check-prefix=EARLY

// EARLY: on a GPU, the second operand of a dot must come straight from a load

!view = !rtile.view<?x?xf16>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

// CHECK-LABEL: @rotated
// CHECK: scf.if
// CHECK: rtile.start_dot {{.*}} transposed
// CHECK: %[[LOOP:.*]]:2 = rtile.stream %[[STEP:.*]] to {{.*}} carry (%[[ACC:.*]] = %{{.*}}, %[[P:.*]] = %
// CHECK:   rtile.take_turn
// CHECK-NEXT: %[[FIRST:.*]] = rtile.start_dot {{.*}} transposed
// CHECK-NEXT: rtile.push %{{.*}}[%[[STEP]],
// CHECK-NEXT: %[[V:.*]] = rtile.acquire
// CHECK-NEXT: %[[LATE:.*]] = rtile.start_dot %[[P]], %[[V]] into %[[ACC]]
// CHECK-NEXT: rtile.pass_turn
// CHECK-NEXT: %[[S:.*]] = rtile.wait %[[FIRST]]
// CHECK-NEXT: %[[E:.*]] = rtile.map
// CHECK:      %[[DONE:.*]] = rtile.wait %[[LATE]] after(%[[E]] :
// CHECK-NEXT: %[[NEXT:.*]] = rtile.convert %[[E]]
// CHECK-NEXT: rtile.yield %[[DONE]], %[[NEXT]]
// CHECK: rtile.start_dot %[[LOOP]]#1, %{{.*}} into %[[LOOP]]#0
// CHECK: } else {
rtile.kernel @rotated(%in: !view, %x: f32) schedule <overlap = true, hold = true, turns = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %e = rtile.map (%y = %s) : (!sums) -> !sums {
        %z = math.exp2 %y : f32
        rtile.yield %z : f32
      }
      %p = rtile.convert %e : !sums -> !half
      %v = rtile.load %in[%j, %i] : !view -> !half
      %next = rtile.dot %p, %v into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// Without `overlap`, one turn runs from a step's second dot to the next step's first.
// CHECK-LABEL: @across_steps
// CHECK: rtile.take_turn
// CHECK-NEXT: rtile.stream
// CHECK-NEXT:   rtile.push
// CHECK-NEXT:   rtile.acquire
// CHECK-NEXT:   rtile.start_dot
// CHECK-NEXT:   rtile.pass_turn
// CHECK:        rtile.take_turn
// CHECK-NEXT:   rtile.start_dot
// CHECK-NEXT:   rtile.wait
// CHECK-NEXT:   rtile.yield
// CHECK-NEXT: }
// CHECK-NEXT: rtile.pass_turn
rtile.kernel @across_steps(%in: !view, %x: f32) schedule <stages = 2, turns = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %p = rtile.convert %s : !sums -> !half
      %next = rtile.dot %p, %k into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// Such a turn would wait for the only stage, which the others cannot release without a turn.
// CHECK-LABEL: @one_stage
// CHECK-NOT: rtile.take_turn
// CHECK: rtile.stream
// CHECK:   rtile.take_turn
// CHECK:   rtile.pass_turn
// CHECK:   rtile.take_turn
// CHECK-NEXT: rtile.start_dot
// CHECK-NEXT: rtile.pass_turn
rtile.kernel @one_stage(%in: !view, %x: f32) schedule <stages = 1, turns = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %p = rtile.convert %s : !sums -> !half
      %next = rtile.dot %p, %k into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// CHECK-LABEL: @staggered
// CHECK: rtile.take_turn
// CHECK-NEXT: rtile.start_dot {{.*}} transposed
// CHECK: rtile.convert
// CHECK: rtile.pass_turn
// CHECK-NEXT: rtile.stream
// CHECK-NOT: _turn
rtile.kernel @staggered(%in: !view, %x: f32) schedule <overlap = true, stagger = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %p = rtile.convert %s : !sums -> !half
      %v = rtile.load %in[%j, %i] : !view -> !half
      %next = rtile.dot %p, %v into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// The inner stream would wait for stages that the others cannot release without a turn.
// CHECK-LABEL: @not_staggered
// CHECK: scf.if
// CHECK-NOT: _turn
rtile.kernel @not_staggered(%in: !view, %x: f32) schedule <overlap = true, stagger = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %some = rtile.dot %q, %k transposed : !half, !half -> !sums
      %s = rtile.stream %c to %i carry (%sum = %some) -> (!sums) {
        %part = rtile.load %in[%j, %c] : !view -> !half
        %more = rtile.dot %q, %part transposed into %sum : !half, !half -> !sums
        rtile.yield %more : !sums
      }
      %p = rtile.convert %s : !sums -> !half
      %v = rtile.load %in[%j, %i] : !view -> !half
      %next = rtile.dot %p, %v into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// A chain is one dot: it has one turn, and the late dot starts after its end.
// CHECK-LABEL: @chained
// CHECK: rtile.stream
// CHECK:   rtile.take_turn
// CHECK-NEXT: %[[LOW:.*]] = rtile.start_dot %{{.*}}, %[[K:.*]] transposed
// CHECK-NEXT: %[[HALF:.*]] = rtile.wait %[[LOW]]
// CHECK-NEXT: %[[BOTH:.*]] = rtile.start_dot %{{.*}}, %[[K]] transposed into %[[HALF]]
// CHECK-NEXT: rtile.push
// CHECK-NEXT: rtile.acquire
// CHECK-NEXT: rtile.start_dot
// CHECK-NEXT: rtile.pass_turn
// CHECK-NEXT: rtile.wait %[[BOTH]]
rtile.kernel @chained(%in: !view, %x: f32) schedule <overlap = true, turns = true> {
  rtile.for_work %i {
    %low = rtile.load %in[%i, %i] : !view -> !half
    %high = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %some = rtile.dot %low, %k transposed : !half, !half -> !sums
      %s = rtile.dot %high, %k transposed into %some : !half, !half -> !sums
      %p = rtile.convert %s : !sums -> !half
      %v = rtile.load %in[%j, %i] : !view -> !half
      %next = rtile.dot %p, %v into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// The first dot needs the second's last result, so the loop must stay as it is.
// CHECK-LABEL: @dependent
// CHECK-NOT: scf.if
// CHECK: %[[FIRST:.*]] = rtile.start_dot
// CHECK-NEXT: rtile.wait %[[FIRST]]
// CHECK: %[[SECOND:.*]] = rtile.start_dot
// CHECK-NEXT: rtile.wait %[[SECOND]]
rtile.kernel @dependent(%in: !view, %x: f32) schedule <overlap = true> {
  rtile.for_work %i {
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %a = rtile.load %in[%j, %i] : !view -> !half
      %half = rtile.dot %a, %a into %acc : !half, !half -> !sums
      %b = rtile.load %in[%i, %j] : !view -> !half
      %next = rtile.dot %b, %b into %half : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

!bytes = !rtile.view<?x?xi8>
!codes = !rtile.tile<64x64xi8>

// The second dot's relay moves with its push, into the next step and after the last.
// CHECK-LABEL: @relayed
// CHECK-NOT: rtile.relay
// CHECK: rtile.stream %[[STEP:.*]] to
// CHECK: %[[FIRST:.*]] = rtile.start_dot {{.*}} transposed
// CHECK-NEXT: rtile.push %{{.*}}[%[[STEP]], {{.*}} to %[[CODES:.*]] :
// CHECK-NEXT: rtile.relay %[[CODES]] to %[[VALUES:.*]] as e4m3
// CHECK-NEXT: %[[V:.*]] = rtile.acquire %[[VALUES]]
// CHECK-NEXT: rtile.start_dot %{{.*}}, %[[V]] into
// CHECK-NEXT: rtile.wait %[[FIRST]]
// CHECK-NOT: rtile.relay
// CHECK: rtile.yield
// CHECK: rtile.push %{{.*}} to %[[CODES]]
// CHECK-NEXT: rtile.relay %[[CODES]] to %[[VALUES]]
// CHECK-NEXT: rtile.acquire %[[VALUES]]
rtile.kernel @relayed(%in: !view, %bytes: !bytes, %x: f32) schedule <overlap = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !view -> !half
    %start = rtile.splat %x : !sums
    %result = rtile.stream %j to %i carry (%acc = %start) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !view -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %p = rtile.convert %s : !sums -> !half
      %codes = rtile.load %bytes[%j, %i] : !bytes -> !codes
      %v = rtile.unpack e4m3 %codes : !codes -> !half
      %next = rtile.dot %p, %v into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

// A dot runs while the next one's codes are unpacked, and beside it unless that needs its result.
// CHECK-LABEL: @unpacked
// CHECK: %[[GATE:.*]] = rtile.start_dot
// CHECK-NEXT: rtile.unpack e5m2
// CHECK-NEXT: %[[UP:.*]] = rtile.start_dot
// CHECK-NEXT: rtile.wait %[[GATE]]
// CHECK-NEXT: rtile.unpack int8
// CHECK-NEXT: %[[SUMS:.*]] = rtile.wait %[[UP]]
// CHECK-NEXT: rtile.start_dot {{.*}} into %[[SUMS]]
rtile.kernel @unpacked(%in: !view, %bytes: !bytes) {
  rtile.for_work %i {
    %x = rtile.load %in[%i, %i] : !view -> !half
    %codes = rtile.load %bytes[%i, %i] : !bytes -> !codes
    %a = rtile.unpack e4m3 %codes : !codes -> !half
    %gate = rtile.dot %a, %x : !half, !half -> !sums
    %b = rtile.unpack e5m2 %codes : !codes -> !half
    %up = rtile.dot %b, %x : !half, !half -> !sums
    %c = rtile.unpack int8 %codes : !codes -> !half
    %more = rtile.dot %c, %x into %up : !half, !half -> !sums
  }
}

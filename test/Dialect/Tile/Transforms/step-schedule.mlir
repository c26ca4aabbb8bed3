// RUN: raddle-opt %s -rtile-step-schedule=items=3 -split-input-file -verify-diagnostics

// Two stages held at once fit a ring of two...
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<2 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<2 of <64x64xf16>>
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<2 of <64x64xf16>>
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %a = rtile.acquire %ring : !rtile.ring<2 of <64x64xf16>>
      %b = rtile.acquire %ring : !rtile.ring<2 of <64x64xf16>>
      rtile.take_turn
      %p = rtile.start_dot %a, %a : !rtile.stage<64x64xf16>, !rtile.stage<64x64xf16>
          -> !rtile.pending<64x64xf32>
      rtile.pass_turn
      %t = rtile.wait %p : !rtile.pending<64x64xf32>
      rtile.release %a : !rtile.stage<64x64xf16>
      rtile.release %b : !rtile.stage<64x64xf16>
    }
  }
}

// -----
// ...but not a ring of one.
// expected-error @below {{deadlock}}
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<1 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<1 of <64x64xf16>>
      // expected-note @below {{the producer waits here}}
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<1 of <64x64xf16>>
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %ring : !rtile.ring<1 of <64x64xf16>>
      // expected-note @below {{consumer 0 waits here}}
      %b = rtile.acquire %ring : !rtile.ring<1 of <64x64xf16>>
      rtile.release %a : !rtile.stage<64x64xf16>
      rtile.release %b : !rtile.stage<64x64xf16>
    }
  }
}

// -----
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<1 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<1 of <64x64xf16>>
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %ring : !rtile.ring<1 of <64x64xf16>>
      %p = rtile.start_dot %a, %a : !rtile.stage<64x64xf16>, !rtile.stage<64x64xf16>
          -> !rtile.pending<64x64xf32>
      // expected-error @below {{releases a stage that a dot in flight still reads}}
      rtile.release %a : !rtile.stage<64x64xf16>
      %t = rtile.wait %p : !rtile.pending<64x64xf32>
    }
  }
}

// -----
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<1 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<1 of <64x64xf16>>
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %ring : !rtile.ring<1 of <64x64xf16>>
      rtile.release %a : !rtile.stage<64x64xf16>
      // expected-error @below {{uses a stage that was already released}}
      %p = rtile.start_dot %a, %a : !rtile.stage<64x64xf16>, !rtile.stage<64x64xf16>
          -> !rtile.pending<64x64xf32>
      %t = rtile.wait %p : !rtile.pending<64x64xf32>
    }
  }
}

// -----
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<1 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<1 of <64x64xf16>>
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      // expected-error @below {{a stage is never released}}
      %a = rtile.acquire %ring : !rtile.ring<1 of <64x64xf16>>
    }
  }
}

// -----
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<4 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      // expected-error @below {{pushes a tile that is never acquired}}
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<4 of <64x64xf16>>
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
    }
  }
}

// -----
// The turn is never passed on.
// expected-error @below {{deadlock}}
rtile.kernel @k(%v: !rtile.view<?x?xf16>) {
  %ring = rtile.ring : !rtile.ring<1 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      // expected-note @below {{consumer 0 waits here}}
      rtile.take_turn
    }
  }
}

// -----
!ring = !rtile.ring<1 of <64x64xf32>>
// Consumers fill a stage together...
rtile.kernel @k(%x: f32) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %tile = rtile.splat %x : !rtile.tile<64x64xf32>
      rtile.stash %tile to %ring : !ring
      %a = rtile.acquire %ring : !ring
      rtile.release %a : !rtile.stage<64x64xf32>
    }
  }
}

// -----
!ring = !rtile.ring<1 of <64x64xf32>>
// ...but not one that they still hold...
// expected-error @below {{deadlock}}
rtile.kernel @k(%x: f32) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %tile = rtile.splat %x : !rtile.tile<64x64xf32>
      rtile.stash %tile to %ring : !ring
      %a = rtile.acquire %ring : !ring
      // expected-note @below {{consumer 0 waits here}}
      // expected-note @below {{consumer 1 waits here}}
      rtile.stash %tile to %ring : !ring
      rtile.release %a : !rtile.stage<64x64xf32>
    }
  }
}

// -----
!ring = !rtile.ring<1 of <64x64xf32>>
// ...and it is full only when the last of them has stashed its rows.
// expected-error @below {{deadlock}}
rtile.kernel @k(%x: f32) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %tile = rtile.splat %x : !rtile.tile<64x64xf32>
      // expected-note @below {{consumer 1 waits here}}
      rtile.take_turn
      rtile.stash %tile to %ring : !ring
      // expected-note @below {{consumer 0 waits here}}
      %a = rtile.acquire %ring : !ring
      rtile.pass_turn
      rtile.release %a : !rtile.stage<64x64xf32>
    }
  }
}

// -----
!ring = !rtile.ring<4 of <64x64xf32>>
rtile.kernel @k(%x: f32) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %tile = rtile.splat %x : !rtile.tile<64x64xf32>
      // expected-error @below {{pushes a tile that is never acquired}}
      rtile.stash %tile to %ring : !ring
    }
  }
}

// -----
!codes = !rtile.ring<1 of <64x64xi8>>
!values = !rtile.ring<2 of <64x64xf16>>
// A relay releases its codes, so one stage of them fills two of values...
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as e4m3 : !codes -> !values
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %a = rtile.acquire %values : !values
      %b = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
      rtile.release %b : !rtile.stage<64x64xf16>
    }
  }
}

// -----
!codes = !rtile.ring<2 of <64x64xi8>>
!values = !rtile.ring<1 of <64x64xf16>>
// ...but it waits for a free stage...
// expected-error @below {{deadlock}}
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      // expected-note @below {{the producer waits here}}
      rtile.relay %codes to %values as e4m3 : !codes -> !values
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %values : !values
      // expected-note @below {{consumer 0 waits here}}
      %b = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
      rtile.release %b : !rtile.stage<64x64xf16>
    }
  }
}

// -----
!codes = !rtile.ring<2 of <64x64xi8>>
!values = !rtile.ring<2 of <64x64xf16>>
// ...and for its codes.
// expected-error @below {{deadlock}}
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      // expected-note @below {{the producer waits here}}
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      // expected-note @below {{consumer 0 waits here}}
      %a = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
    }
  }
}

// -----
!codes = !rtile.ring<1 of <64x64xi8>>
!values = !rtile.ring<4 of <64x64xf16>>
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      // expected-error @below {{pushes a tile that is never acquired}}
      rtile.relay %codes to %values as e4m3 : !codes -> !values
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
    }
  }
}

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

// Schedules that the passes never make, but that may be written by hand.
// RUN: raddle-opt %s -rtile-choose-copies -rtile-allocate -convert-tile-to-gpu -split-input-file \
// RUN:   -verify-diagnostics

!codes = !rtile.ring<2 of <64x64xi8>>
!values = !rtile.ring<2 of <64x64xf16>>
rtile.kernel @k(%v: !rtile.view<?x?xi8>, %halves: !rtile.view<?x?xf16>) {
  %codes = rtile.ring : !codes
  // expected-error @below {{a ring must be filled in one way, and emptied in one way}}
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      rtile.push %halves[%i, %i] to %values : !rtile.view<?x?xf16> -> !values
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
    }
  }
}

// -----
!codes = !rtile.ring<2 of <64x64xi8>>
!values = !rtile.ring<2 of <64x64xf16>>
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  // expected-error @below {{a ring must be filled in one way, and emptied in one way}}
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
      %b = rtile.acquire %codes : !codes
      rtile.release %b : !rtile.stage<64x64xi8>
    }
  }
}

// -----
!codes = !rtile.ring<2 of <64x64xi8>>
!values = !rtile.ring<2 of <64x64xf16>>
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  // expected-error @below {{a ring must be filled in one way, and emptied in one way}}
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %values as int8 : !codes -> !values
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
    }
  }
}

// -----
!codes = !rtile.ring<2 of <64x64xi8>>
!values = !rtile.ring<2 of <64x64xf16>>
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %values = rtile.ring : !values
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      // expected-error @below {{'rtile.relay' op cannot be in a consumer}}
      rtile.relay %codes to %values as e4m3 : !codes -> !values
      %a = rtile.acquire %values : !values
      rtile.release %a : !rtile.stage<64x64xf16>
    }
  }
}

// -----
!codes = !rtile.ring<2 of <128x64xi8>>
!turned = !rtile.ring<2 of <128x64xi8>>
rtile.kernel @k(%v: !rtile.view<?x?xi8>) {
  %codes = rtile.ring : !codes
  %turned = rtile.ring : !turned
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %codes : !rtile.view<?x?xi8> -> !codes
      rtile.relay %codes to %turned : !codes -> !turned
    }
  }
  rtile.consumers 2 {
    rtile.for_work %i {
      %a = rtile.acquire %turned : !turned
      // expected-error @below {{only a dot's second operand can be a tile that a relay has turned}}
      %x = rtile.unpack e4m3 %a : !rtile.stage<128x64xi8> -> !rtile.tile<128x64xf16>
      rtile.release %a : !rtile.stage<128x64xi8>
    }
  }
}

// -----
!ring = !rtile.ring<1 of <64x64xf32>>
rtile.kernel @k(%v: !rtile.view<?x?xf32>) {
  %ring = rtile.ring : !ring
  rtile.producer {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf32> -> !ring
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %a = rtile.acquire %ring : !ring
      // expected-error @below {{beside a producer, a dot takes only f16, bf16 or bytes}}
      %p = rtile.start_dot %a, %a : !rtile.stage<64x64xf32>, !rtile.stage<64x64xf32>
          -> !rtile.pending<64x64xf32>
      %t = rtile.wait %p : !rtile.pending<64x64xf32>
      rtile.release %a : !rtile.stage<64x64xf32>
    }
  }
}

// -----
!ring = !rtile.ring<1 of <64x64xf32>>
!tile = !rtile.tile<64x64xf32>
rtile.kernel @k(%v: !rtile.view<?x?xf32>) {
  %ring = rtile.ring : !ring
  rtile.producer { rtile.for_work %i {} }
  rtile.consumers 1 {
    rtile.for_work %i {
      rtile.push %v[%i, %i] to %ring : !rtile.view<?x?xf32> -> !ring
      %a = rtile.acquire %ring : !ring
      %b = rtile.load %v[%i, %i] : !rtile.view<?x?xf32> -> !tile
      // expected-error @below {{a dot's second operand, and a first one that is transposed, must come}}
      %c = rtile.dot %a, %b : !rtile.stage<64x64xf32>, !tile -> !tile
      rtile.release %a : !rtile.stage<64x64xf32>
    }
  }
}

// -----
// expected-error @below {{its producer must have all of the consumers' signals, or none}}
rtile.kernel @signals(%in: !rtile.view<?x?xf16>, %counts: !rtile.view<?xi32>) {
  %ring = rtile.ring : !rtile.ring<2 of <64x64xf16>>
  rtile.producer {
    rtile.for_work %i {
      rtile.push %in[%i, %i] to %ring : !rtile.view<?x?xf16> -> !rtile.ring<2 of <64x64xf16>>
      rtile.signal %i, %counts[%i] : !rtile.view<?xi32>
    }
  }
  rtile.consumers 1 {
    rtile.for_work %i {
      %stage = rtile.acquire %ring : !rtile.ring<2 of <64x64xf16>>
      rtile.release %stage : !rtile.stage<64x64xf16>
    }
  }
}

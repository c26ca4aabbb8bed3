// RUN: raddle-opt %s -raddle-to-target=target=sm_90a -split-input-file -verify-diagnostics

rtile.kernel @k(%in: !rtile.view<?x?xf32>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf32> -> !rtile.tile<64x24xf32>
    // expected-error @below {{extents that are multiples of 16}}
    %c = rtile.dot %a, %a transposed : !rtile.tile<64x24xf32>, !rtile.tile<64x24xf32> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x272xf16>
    // expected-error @below {{a tile in a ring needs 8 to 256 rows}}
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<272x32xf16>
    %c = rtile.dot %a, %b : !rtile.tile<64x272xf16>, !rtile.tile<272x32xf16> -> !rtile.tile<64x32xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x32xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// expected-error @below {{but sm_90a has 57344 for each resident block}}
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf16>) schedule <ahead = 7, resident = 4> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] ahead : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    rtile.store %a, %out[%i, %i] : !rtile.tile<64x64xf16> -> !rtile.view<?x?xf16>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x320xf16>
    // expected-error @below {{a dot needs at most 256 columns}}
    %c = rtile.dot %a, %b : !rtile.tile<64x64xf16>, !rtile.tile<64x320xf16> -> !rtile.tile<64x320xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x320xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<96x64xf16>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    // expected-error @below {{must all have 64, all 128 or all 192 rows}}
    %c = rtile.dot %a, %b : !rtile.tile<96x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<96x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<96x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<192x64xf16>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x256xf16>
    // expected-error @below {{may hold at most 104 registers}}
    %c = rtile.dot %a, %b : !rtile.tile<192x64xf16>, !rtile.tile<64x256xf16> -> !rtile.tile<192x256xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<192x256xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// expected-error @below {{bytes of shared memory, but sm_90a has 232448}}
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) schedule <prefetch = true> {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<128x256xf16>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<256x256xf16>
    %c = rtile.dot %a, %b : !rtile.tile<128x256xf16>, !rtile.tile<256x256xf16> -> !rtile.tile<128x256xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<128x256xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %x = rtile.load %out[%i, %i] : !rtile.view<?x?xf32> -> !rtile.tile<64x64xf32>
    // expected-error @below {{cannot store to a view that it also reads}}
    rtile.store %x, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// A computed second operand is stashed by all the consumers, so it has their rows.
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x32xf16>
    %one = arith.constant 1.0 : f16
    // expected-error @below {{must all have 64, all 128 or all 192 rows}}
    %b = rtile.splat %one : !rtile.tile<32x64xf16>
    %c = rtile.dot %a, %b : !rtile.tile<64x32xf16>, !rtile.tile<32x64xf16> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %codes = rtile.load %in[%i, %i] transposed : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    // expected-error @below {{the codes of an unpack must come straight from a load}}
    %c = rtile.unpack e4m3 %codes : !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %x: f32, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x40xi8>
    %numbers = rtile.splat %x : !rtile.tile<64x40xf32>
    // expected-error @below {{booleans cannot be stashed, and bytes only in a multiple of 16 columns}}
    %b = rtile.pack e4m3 %numbers : !rtile.tile<64x40xf32> -> !rtile.tile<64x40xi8>
    %c = rtile.dot %a, %b transposed : !rtile.tile<64x40xi8>, !rtile.tile<64x40xi8> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// The depth is 48.
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x48xi8>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x48xi8>
    // expected-error @below {{on sm_90a, a dot of bytes needs a depth that is a multiple of 32}}
    %c = rtile.dot %a, %b transposed : !rtile.tile<64x48xi8>, !rtile.tile<64x48xi8> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// Two loads are not transposed.
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x128xi8>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<128x64xi8>
    // expected-error @below {{on sm_90a, a dot of bytes needs a depth that is a multiple of 32}}
    %c = rtile.dot %a, %b : !rtile.tile<64x128xi8>, !rtile.tile<128x64xi8> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// The first operand is transposed.
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    // expected-error @below {{on sm_90a, a dot of bytes needs a depth that is a multiple of 32}}
    %c = rtile.dot transposed_a %a, %b transposed : !rtile.tile<64x64xi8>, !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// The second operand has too few rows to be turned.
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %x: f32, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %numbers = rtile.splat %x : !rtile.tile<64x64xf32>
    %a = rtile.pack e4m3 %numbers : !rtile.tile<64x64xf32> -> !rtile.tile<64x64xi8>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    // expected-error @below {{on sm_90a, a dot of bytes needs a depth that is a multiple of 32}}
    %c = rtile.dot %a, %b : !rtile.tile<64x64xi8>, !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// It has 24 columns.
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %x: f32, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %numbers = rtile.splat %x : !rtile.tile<64x128xf32>
    %a = rtile.pack e4m3 %numbers : !rtile.tile<64x128xf32> -> !rtile.tile<64x128xi8>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<128x24xi8>
    // expected-error @below {{on sm_90a, a dot of bytes needs a depth that is a multiple of 32}}
    %c = rtile.dot %a, %b : !rtile.tile<64x128xi8>, !rtile.tile<128x24xi8> -> !rtile.tile<64x24xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x24xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xi8>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xi8> -> !rtile.tile<64x64xi8>
    // expected-error @below {{a dot of bytes needs sm_90a, and a kernel without dots of f32 or f64}}
    %c = rtile.dot %a, %b transposed : !rtile.tile<64x64xi8>, !rtile.tile<64x64xi8> -> !rtile.tile<64x64xf32>
    %d = rtile.dot %c, %c : !rtile.tile<64x64xf32>, !rtile.tile<64x64xf32> -> !rtile.tile<64x64xf32>
    rtile.store %d, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<192x64xf16>
    %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x192xf16>
    %c = rtile.dot %a, %b : !rtile.tile<192x64xf16>, !rtile.tile<64x192xf16> -> !rtile.tile<192x192xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<192x192xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    %t = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x128xf16>
    // expected-error @below {{columns must be those of a stage, from a multiple of 64}}
    %b = rtile.columns %t from 32 : !rtile.tile<64x128xf16> -> !rtile.tile<64x64xf16>
    %c = rtile.dot %a, %b : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %half = rtile.half
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    // expected-error @below {{this cannot depend on the half}}
    %b = rtile.load %in[%half, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    %c = rtile.dot %a, %b : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %a = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    %c = rtile.lead -> (!rtile.tile<64x64xf32>) {
      // expected-error @below {{a lead's dots must take tiles that were loaded before it}}
      %b = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
      %d = rtile.dot %a, %b : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
      rtile.yield %d : !rtile.tile<64x64xf32>
    }
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// expected-error @below {{a kernel with halves needs sm_90a, tiles of 64 rows}}
rtile.kernel @k(%out: !rtile.view<8xi32>) {
  rtile.for_work %i {
    %half = rtile.half
    rtile.write %half, %out[%half] : !rtile.view<8xi32>
  }
}

// -----
rtile.kernel @k(%out: !rtile.view<8xi32>) {
  rtile.for_work %i {
    %a = rtile.local : !rtile.view<8xi32>
    %n = rtile.read %a[%i] : !rtile.view<8xi32>
    // expected-error @below {{a kernel with an rtile.local cannot have tiles}}
    %t = rtile.iota %n : !rtile.tile<1x8xi32>
    rtile.store %t, %out[%i] : !rtile.tile<1x8xi32> -> !rtile.view<8xi32>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf32>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %both = rtile.load %in[%i, %i] : !rtile.view<?x?xf32> -> !rtile.tile<64x32xf32>
    %first, %second = rtile.unstack %both : !rtile.tile<64x32xf32> -> !rtile.tile<32x32xf32>
    // expected-error @below {{cannot work on half the rows}}
    rtile.store %first, %out[%i, %i] transposed : !rtile.tile<32x32xf32> -> !rtile.view<?x?xf32>
  }
}

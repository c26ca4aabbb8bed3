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
rtile.kernel @k(%in: !rtile.view<?x?xf32>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %x = rtile.load %in[%i, %i] : !rtile.view<?x?xf32> -> !rtile.tile<64x64xf32>
    %a = rtile.convert %x : !rtile.tile<64x64xf32> -> !rtile.tile<64x64xf16>
    // expected-error @below {{the second operand of a dot must come straight from a load}}
    %c = rtile.dot %a, %a : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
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
rtile.kernel @k(%in: !rtile.view<?x?xf64>, %out: !rtile.view<?x?xf64>) {
  rtile.for_work %i {
    %x = rtile.load %in[%i, %i] : !rtile.view<?x?xf64> -> !rtile.tile<64x64xf64>
    %y = rtile.load %in[%i, %i] transposed : !rtile.view<?x?xf64> -> !rtile.tile<64x64xf64>
    // expected-error @below {{must come straight from a load}}
    %z = rtile.dot %x, %y : !rtile.tile<64x64xf64>, !rtile.tile<64x64xf64> -> !rtile.tile<64x64xf64>
    rtile.store %z, %out[%i, %i] : !rtile.tile<64x64xf64> -> !rtile.view<?x?xf64>
  }
}

// -----
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) {
  rtile.for_work %i {
    %x = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    %a = rtile.load %in[%i, %i] transposed : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    // expected-error @below {{a transposed operand of a dot must come straight from a load}}
    %c = rtile.dot transposed_a %a, %x : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
  }
}

// -----
// expected-error @below {{a kernel with both dots and a scan cannot claim its items}}
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %out: !rtile.view<?x?xf32>) schedule <claim = true> {
  rtile.for_work %i {
    %n = rtile.scan %j to %i -> (i32) { rtile.yield %j : i32 }
    %x = rtile.load %in[%n, %i] : !rtile.view<?x?xf16> -> !rtile.tile<64x64xf16>
    %c = rtile.dot %x, %x : !rtile.tile<64x64xf16>, !rtile.tile<64x64xf16> -> !rtile.tile<64x64xf32>
    rtile.store %c, %out[%i, %i] : !rtile.tile<64x64xf32> -> !rtile.view<?x?xf32>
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

// RUN: raddle-opt %s -rtile-build-rings -rtile-pipeline-dots -verify-diagnostics

!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>
rtile.kernel @k(%in: !rtile.view<?x?xf16>, %x: f32) schedule <overlap = true> {
  rtile.for_work %i {
    %q = rtile.load %in[%i, %i] : !rtile.view<?x?xf16> -> !half
    %zero = rtile.splat %x : !sums
    %all = rtile.stream %j to %i carry (%acc = %zero) -> (!sums) {
      %k = rtile.load %in[%j, %i] : !rtile.view<?x?xf16> -> !half
      %s = rtile.dot %q, %k transposed : !half, !half -> !sums
      %p = rtile.convert %s : !sums -> !half
      // expected-remark @below {{this dot is not overlapped, since another dot reads its stage too}}
      %next = rtile.dot %p, %k into %acc : !half, !half -> !sums
      rtile.yield %next : !sums
    }
  }
}

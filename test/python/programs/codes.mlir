// Codes reach a dot from registers, through a stash, and on sm_90a through a relay.
!bytes = !rtile.view<?x?xi8>
!floats = !rtile.view<?x?xf32>
!codes = !rtile.tile<64x64xi8>
!half = !rtile.tile<64x64xf16>
!sums = !rtile.tile<64x64xf32>

rtile.kernel @kernel(%x: !bytes, %scales: !floats, %out: !bytes) schedule <stages = 2, ahead = 3> {
  %c0 = arith.constant 0 : i32
  rtile.for_work %item {
    %nibbles = rtile.load %x[%item, %c0] : !bytes -> !rtile.tile<64x32xi8>
    %s = rtile.load %scales[%item, %c0] : !floats -> !rtile.tile<64x8xf32>
    %a = rtile.unpack e2m1 %nibbles scales(%s : !rtile.tile<64x8xf32>) run 16
        : !rtile.tile<64x32xi8> -> !half
    %square = rtile.dot %a, %a : !half, !half -> !sums
    %steps = rtile.read %x[%item, %c0] : !bytes
    %total = rtile.stream %step to %steps carry (%sum = %square) -> (!sums) {
      %codes = rtile.load %x[%step, %c0] : !bytes -> !codes
      %b = rtile.unpack int8 %codes : !codes -> !half
      %next = rtile.dot %a, %b transposed into %sum : !half, !half -> !sums
      rtile.yield %next : !sums
    }
    %packed = rtile.pack e4m3 %total : !sums -> !codes
    rtile.store %packed, %out[%item, %c0] : !codes -> !bytes
  }
}

func.func @codes(%x: !bytes {rtile.holds = ui8}, %scales: !floats,
                 %out: !bytes {rtile.holds = f8E4M3FN, rtile.out = [[0, 0], [0, 1]]}) {
  %one = arith.constant 1 : i64
  rtile.launch @kernel(%x, %scales, %out) items %one : !bytes, !floats, !bytes
  return
}

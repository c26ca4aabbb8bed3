// A kernel without a dot, on bf16, whose loop moves one carried tile into another's place.
!view = !rtile.view<?x?xbf16>
!rows = !rtile.view<?xf32>
!tile = !rtile.tile<64x24xbf16>

rtile.kernel @memcpy(%x: !view, %steps: i32, %out: !view, %tops: !rows) {
  %c0 = arith.constant 0 : i32
  %zero = arith.constant 0.0 : bf16
  rtile.for_work %item {
    %zeros = rtile.splat %zero : !tile
    %seed = rtile.load %x[%c0, %c0] : !view -> !tile
    %last:2 = rtile.stream %step to %steps carry (%b = %seed, %a = %zeros) -> (!tile, !tile) {
      %sum = rtile.map (%p = %a, %q = %b) : (!tile, !tile) -> !tile {
        %r = arith.addf %p, %q : bf16
        rtile.yield %r : bf16
      }
      rtile.yield %sum, %b : !tile, !tile
    }
    rtile.store %last#1, %out[%c0, %c0] : !tile -> !view
    %wide = rtile.convert %last#1 : !tile -> !rtile.tile<64x24xf32>
    %top = rtile.reduce max %wide : !rtile.tile<64x24xf32> -> !rtile.tile<64x1xf32>
    rtile.store %top, %tops[%c0] column : !rtile.tile<64x1xf32> -> !rows
  }
}

func.func @fibonacci(%x: !view, %steps: i32, %out: !view {rtile.out = [[0, 0], [0, 1]]},
                     %tops: !rows {rtile.out = [[0, 0]]}) {
  %one = arith.constant 1 : i64
  rtile.launch @memcpy(%x, %steps, %out, %tops) items %one : !view, i32, !view, !rows
  return
}

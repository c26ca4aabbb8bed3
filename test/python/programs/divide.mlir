// The tile's padding makes divisors of 0, and the branch only picks between two tiles.
!view = !rtile.view<?x?xi32>
!tile = !rtile.tile<64x16xi32>

rtile.kernel @kernel(%x: !view, %dividend: i32, %out: !view) {
  %c0 = arith.constant 0 : i32
  rtile.for_work %item {
    %divisors = rtile.load %x[%c0, %c0] : !view -> !tile
    %quotients = rtile.map (%d = %divisors) : (!tile) -> !tile {
      %q = arith.divsi %dividend, %d : i32
      rtile.yield %q : i32
    }
    %keep = arith.cmpi eq, %dividend, %c0 : i32
    %result = scf.if %keep -> !tile {
      scf.yield %divisors : !tile
    } else {
      scf.yield %quotients : !tile
    }
    rtile.store %result, %out[%c0, %c0] : !tile -> !view
  }
}

func.func @divide(%x: !view, %dividend: i32, %out: !view {rtile.out = [[0, 0], [0, 1]]}) {
  %one = arith.constant 1 : i64
  rtile.launch @kernel(%x, %dividend, %out) items %one : !view, i32, !view
  return
}

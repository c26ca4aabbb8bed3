// The rows of x that one row of a table names.
!x = !rtile.view<?x1x64xf32>
!table = !rtile.view<?x16xi32>
!out = !rtile.view<16x64xf32>

rtile.kernel @kernel(%x: !x, %table: !table, %which: i32, %out: !out) {
  %c0 = arith.constant 0 : i32
  %c16 = arith.constant 16 : i32
  rtile.for_work %item {
    %rows = rtile.rows %x[%which] from %c0 to %c16 pages(%table : !table) : !x -> !rtile.view<?x64xf32>
    %tile = rtile.load %rows[%c0, %c0] : !rtile.view<?x64xf32> -> !rtile.tile<16x64xf32>
    rtile.store %tile, %out[%c0, %c0] : !rtile.tile<16x64xf32> -> !out
  }
}

func.func @gather(%x: !x, %table: !table, %which: i32, %out: !out {rtile.out = []}) {
  %one = arith.constant 1 : i64
  rtile.launch @kernel(%x, %table, %which, %out) items %one : !x, !table, i32, !out
  return
}

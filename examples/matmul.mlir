// c = a * b, written by hand on tiles. It goes through the passes that attention does.
!matrix = !rtile.view<?x?xbf16>
!sums = !rtile.tile<128x256xf32>

rtile.kernel @tiles(%a: !matrix, %b: !matrix, %c: !matrix) schedule <stages = 4> {
  %c16 = arith.constant 16 : i32
  %c64 = arith.constant 64 : i32
  %c128 = arith.constant 128 : i32
  %c256 = arith.constant 256 : i32
  %zero = arith.constant 0.0 : f32
  %m = rtile.dim %a, 0 : !matrix
  %k = rtile.dim %a, 1 : !matrix
  %n = rtile.dim %b, 1 : !matrix
  %down = arith.ceildivui %m, %c128 : i32
  %across = arith.ceildivui %n, %c256 : i32
  %steps = arith.ceildivui %k, %c64 : i32
  rtile.for_work %item {
    // Items run down bands of 16 tiles, so that those in flight share operands through the L2.
    %band_items = arith.muli %across, %c16 : i32
    %band = arith.divui %item, %band_items : i32
    %within = arith.remui %item, %band_items : i32
    %top = arith.muli %band, %c16 : i32
    %left = arith.subi %down, %top : i32
    %height = arith.minsi %left, %c16 : i32
    %below = arith.remui %within, %height : i32
    %tile_row = arith.addi %top, %below : i32
    %tile_column = arith.divui %within, %height : i32
    %row = arith.muli %tile_row, %c128 : i32
    %column = arith.muli %tile_column, %c256 : i32

    %zeros = rtile.splat %zero : !sums
    %sum = rtile.stream %step to %steps carry (%partial = %zeros) -> (!sums) {
      %depth = arith.muli %step, %c64 : i32
      %x = rtile.load %a[%row, %depth] : !matrix -> !rtile.tile<128x64xbf16>
      %y = rtile.load %b[%depth, %column] : !matrix -> !rtile.tile<64x256xbf16>
      %next = rtile.dot %x, %y into %partial
          : !rtile.tile<128x64xbf16>, !rtile.tile<64x256xbf16> -> !sums
      rtile.yield %next : !sums
    }
    %rounded = rtile.convert %sum : !sums -> !rtile.tile<128x256xbf16>
    rtile.store %rounded, %c[%row, %column] : !rtile.tile<128x256xbf16> -> !matrix
  }
}

// c has the rows of argument 0 and the columns of argument 1.
func.func @matmul(%a: !matrix {raddle.name = "a"}, %b: !matrix {raddle.name = "b"},
                  %c: !matrix {raddle.name = "c", rtile.out = [[0, 0], [1, 1]]}) {
  %c128 = arith.constant 128 : i32
  %c256 = arith.constant 256 : i32
  %m = rtile.dim %a, 0 : !matrix
  %k = rtile.dim %a, 1 : !matrix
  %rows = rtile.dim %b, 0 : !matrix
  %n = rtile.dim %b, 1 : !matrix
  %agree = arith.cmpi eq, %k, %rows : i32
  %wide_k = arith.extsi %k : i32 to i64
  %wide_rows = arith.extsi %rows : i32 to i64
  rtile.require %agree, "a has {} columns, but b has {} rows"(%wide_k, %wide_rows)

  %down = arith.ceildivui %m, %c128 : i32
  %across = arith.ceildivui %n, %c256 : i32
  %wide_down = arith.extsi %down : i32 to i64
  %wide_across = arith.extsi %across : i32 to i64
  %items = arith.muli %wide_down, %wide_across : i64
  rtile.launch @tiles(%a, %b, %c) items %items : !matrix, !matrix, !matrix
  return
}

// Each block of 64 rows is multiplied by the weights of the expert that a table names.
!x = !rtile.view<?x64xf16>
!w = !rtile.view<?x72x64xf16>
!f = !rtile.view<?x72xf32>
!table = !rtile.view<?xi32>

rtile.kernel @kernel(%x: !x, %w: !w, %bias: !f, %experts: !table, %out: !f) {
  %c0 = arith.constant 0 : i32
  %c64 = arith.constant 64 : i32
  rtile.for_work %item {
    %row = arith.muli %item, %c64 : i32
    %expert = rtile.read %experts[%item] : !table
    %a = rtile.load %x[%row, %c0] : !x -> !rtile.tile<64x64xf16>
    %b = rtile.load %w[%expert, %c0, %c0] : !w -> !rtile.tile<72x64xf16>
    %product = rtile.dot %a, %b transposed
        : !rtile.tile<64x64xf16>, !rtile.tile<72x64xf16> -> !rtile.tile<64x72xf32>
    %shift = rtile.load %bias[%expert, %c0] : !f -> !rtile.tile<1x72xf32>
    %result = rtile.map (%p = %product, %s = %shift)
        : (!rtile.tile<64x72xf32>, !rtile.tile<1x72xf32>) -> !rtile.tile<64x72xf32> {
      %eight = arith.constant 8.0 : f32
      %sum = arith.addf %p, %s : f32
      %scaled = arith.divf %sum, %eight : f32
      %y = math.tanh %scaled : f32
      rtile.yield %y : f32
    }
    rtile.store %result, %out[%row, %c0] : !rtile.tile<64x72xf32> -> !f
  }
}

func.func @grouped(%x: !x, %w: !w, %bias: !f, %experts: !table, %out: !f {rtile.out = [[0, 0]]}) {
  %blocks = rtile.dim %experts, 0 : !table
  %items = arith.extsi %blocks : i32 to i64
  rtile.launch @kernel(%x, %w, %bias, %experts, %out) items %items : !x, !w, !f, !table, !f
  return
}

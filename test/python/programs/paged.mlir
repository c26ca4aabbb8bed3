// Decode over a paged cache: a sequence's 8 query heads are the rows, and each step reads a page.
// The scores must be small, since no maximum is taken off.
!rows = !rtile.view<?x8x64xf16>
!pool = !rtile.view<?x16x64xf16>
!table = !rtile.view<?x?xi32>
!lengths = !rtile.view<?xi32>
!scores = !rtile.tile<64x16xf32>
!acc = !rtile.tile<64x64xf32>
!total = !rtile.tile<64x1xf32>
!half = !rtile.tile<64x64xf16>
!page = !rtile.tile<16x64xf16>

rtile.kernel @kernel(%q: !rows, %k: !pool, %v: !pool, %table: !table, %lengths: !lengths,
                     %out: !rows) schedule <stages = 4, overlap = true, claim = true> {
  %c0 = arith.constant 0 : i32
  %c16 = arith.constant 16 : i32
  %zero = arith.constant 0.0 : f32
  rtile.for_work %b {
    %length = rtile.read %lengths[%b] : !lengths
    %pages = arith.ceildivsi %length, %c16 : i32
    %queries = rtile.load %q[%b, %c0, %c0] : !rows -> !half
    %no_acc = rtile.splat %zero : !acc
    %no_total = rtile.splat %zero : !total
    %final:2 = rtile.stream %step to %pages
        carry (%acc = %no_acc, %total = %no_total) -> (!acc, !total) {
      %id = rtile.read %table[%b, %step] : !table
      %keys = rtile.load %k[%id, %c0, %c0] : !pool -> !page
      %scores = rtile.dot %queries, %keys transposed : !half, !page -> !scores
      %first = arith.muli %step, %c16 : i32
      %slots = rtile.iota %first : !rtile.tile<1x16xi32>
      %weights = rtile.map (%s = %scores, %j = %slots)
          : (!scores, !rtile.tile<1x16xi32>) -> !scores {
        %exists = arith.cmpi slt, %j, %length : i32
        %e = math.exp %s : f32
        %w = arith.select %exists, %e, %zero : f32
        rtile.yield %w : f32
      }
      %new_total = rtile.reduce sum %weights into %total : !scores -> !total
      %rounded = rtile.convert %weights : !scores -> !rtile.tile<64x16xf16>
      %values = rtile.load %v[%id, %c0, %c0] : !pool -> !page
      %new_acc = rtile.dot %rounded, %values into %acc : !rtile.tile<64x16xf16>, !page -> !acc
      rtile.yield %new_acc, %new_total : !acc, !total
    }
    %mean = rtile.map (%x = %final#0, %y = %final#1) : (!acc, !total) -> !half {
      %quotient = arith.divf %x, %y : f32
      %narrow = arith.truncf %quotient : f32 to f16
      rtile.yield %narrow : f16
    }
    rtile.store %mean, %out[%b, %c0, %c0] : !half -> !rows
  }
}

func.func @decode(%q: !rows, %k: !pool, %v: !pool, %table: !table, %lengths: !lengths,
                  %out: !rows {rtile.out = [[0, 0]]}) {
  %batch = rtile.dim %q, 0 : !rows
  %items = arith.extsi %batch : i32 to i64
  rtile.launch @kernel(%q, %k, %v, %table, %lengths, %out) items %items
      : !rows, !pool, !pool, !table, !lengths, !rows
  return
}

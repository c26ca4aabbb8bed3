// The first op's result is the second's queries.
!t = tensor<?x2x?x64xf16>

func.func @chain(%x: !t, %k: !t) -> !t {
  %causal = raddle.mask.causal
  %window = raddle.mask.window 20
  %scale = arith.constant 0.25 : f32
  %start = arith.constant 3 : i64
  %middle, %unused = raddle.attention %x, %x, %x mask(%causal) : !t, !t, !t -> !t, tensor<?x2x?xf32>
  %out = raddle.attention %middle, %k, %k mask(%window) scale(%scale) q_start(%start : i64)
      : !t, !t, !t -> !t
  return %out : !t
}

// Never edit this file, nor rebuild format-2.so, which is what --emit=shared --cpu-level=3 made of
// it. They stand for what users have stored.
!cache = !raddle.cache<?x2x?x16xf32, bsnh>
!x = tensor<?x2x16xf32>
!angles = tensor<?x8xf32>
!i = tensor<?xi64>

func.func @step(%cache: !cache, %x: !x, %cos: !angles, %sin: !angles, %positions: !i, %offsets: !i,
                %lengths: !i) -> !x {
  %zero = arith.constant 0 : i64
  %y = raddle.rope %x, %cos, %sin, %positions : !x, !angles, !angles, !i -> !x
  raddle.append_kv %cache, %y starts(%zero : i64) q_offsets(%offsets : !i) : !cache, !x
  %out = raddle.attention %y, %cache, %cache kv_lengths(%lengths : !i) q_offsets(%offsets : !i)
      invariant : !x, !cache, !cache -> !x
  return %out : !x
}

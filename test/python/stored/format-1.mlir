// Never edit this file, nor rebuild format-1.so, which is what --emit=shared --cpu-level=3 made of
// it. They stand for what users have stored.
!q = tensor<?x8x?x64xf16>
!k = tensor<?x2x?x64xf16>
!lse = tensor<?x8x?xf32>

func.func @windowed(%q: !q {raddle.name = "q"}, %k: !k, %v: !k, %scale: f32, %start: i64)
    -> (!q {raddle.name = "out"}, !lse) {
  %window = raddle.mask.window 20
  %out, %lse = raddle.attention %q, %k, %v mask(%window) scale(%scale) q_start(%start : i64)
      plan(#raddle.plan<rows = 64, keys = 32, stages = 3, prefetch = true, overlap = true,
                        hold = true, turns = true, claim = true>)
      : !q, !k, !k -> !q, !lse
  return %out, %lse : !q, !lse
}

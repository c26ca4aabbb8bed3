// One layer's attention in a serving step: rope, append and attention, on ragged tokens and a paged
// cache. The ropes and the append become one launch.
!queries = tensor<?x8x128xbf16>
!new = tensor<?x2x128xbf16>
!pool = !raddle.cache<?x2x16x128xbf16, nhd>
!angles = tensor<?x64xf32>
!indices = tensor<?xi32>
!table = tensor<?x?xi32>

func.func @step(
    %q: !queries {raddle.name = "q"}, %k: !new {raddle.name = "k"},
    %v: !new {raddle.name = "v"}, %k_cache: !pool {raddle.name = "k_cache"},
    %v_cache: !pool {raddle.name = "v_cache"}, %cos: !angles {raddle.name = "cos"},
    %sin: !angles {raddle.name = "sin"}, %positions: !indices {raddle.name = "positions"},
    %slots: !indices {raddle.name = "slots"}, %offsets: !indices {raddle.name = "q_offsets"},
    %lengths: !indices {raddle.name = "kv_lengths"}, %table: !table {raddle.name = "page_table"})
    -> (!queries {raddle.name = "out"}) {
  %rq = raddle.rope %q, %cos, %sin, %positions : !queries, !angles, !angles, !indices -> !queries
  %rk = raddle.rope %k, %cos, %sin, %positions : !new, !angles, !angles, !indices -> !new
  raddle.append_kv %k_cache, %rk values(%v_cache, %v : !pool, !new) slots(%slots : !indices)
      : !pool, !new
  %causal = raddle.mask.causal
  %out = raddle.attention %rq, %k_cache, %v_cache mask(%causal) q_offsets(%offsets : !indices)
      kv_lengths(%lengths : !indices) page_table(%table : !table) : !queries, !pool, !pool -> !queries
  return %out : !queries
}

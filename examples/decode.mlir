// One layer's attention in a serving step: rope, append and attention, on ragged tokens and a paged
// cache. The ropes and the append become one launch.
!queries = tensor<?x8x128xbf16>
!new = tensor<?x2x128xbf16>
!pool = !raddle.cache<?x2x16x128xbf16, nhd>
!angles = tensor<?x64xf32>
!indices = tensor<?xi32>
!table = tensor<?x?xi32>

func.func @step(%q: !queries, %k: !new, %v: !new, %k_cache: !pool, %v_cache: !pool, %cos: !angles,
                %sin: !angles, %positions: !indices, %slots: !indices, %offsets: !indices,
                %lengths: !indices, %table: !table) -> !queries {
  %rq = raddle.rope %q, %cos, %sin, %positions : !queries, !angles, !angles, !indices -> !queries
  %rk = raddle.rope %k, %cos, %sin, %positions : !new, !angles, !angles, !indices -> !new
  raddle.append_kv %k_cache, %rk values(%v_cache, %v : !pool, !new) slots(%slots : !indices)
      : !pool, !new
  %causal = raddle.mask.causal
  %out = raddle.attention %rq, %k_cache, %v_cache mask(%causal) q_offsets(%offsets : !indices)
      kv_lengths(%lengths : !indices) page_table(%table : !table) : !queries, !pool, !pool -> !queries
  return %out : !queries
}

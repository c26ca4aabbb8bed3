// Attention over a paged cache. A few queries take the split route, and many the tiled one.
!queries = tensor<?x8x?x128xbf16>
!pool = tensor<?x2x16x128xbf16>

func.func @attend(%q: !queries {raddle.name = "q"}, %k: !pool {raddle.name = "k"},
                  %v: !pool {raddle.name = "v"},
                  %lengths: tensor<?xi32> {raddle.name = "kv_lengths"},
                  %table: tensor<?x?xi32> {raddle.name = "page_table"})
    -> (!queries {raddle.name = "out"}) {
  %causal = raddle.mask.causal
  %out = raddle.attention %q, %k, %v mask(%causal) kv_lengths(%lengths : tensor<?xi32>)
      page_table(%table : tensor<?x?xi32>) : !queries, !pool, !pool -> !queries
  return %out : !queries
}

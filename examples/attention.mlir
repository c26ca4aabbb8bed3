// Causal attention with grouped heads. The batch size and the lengths are free.
!queries = tensor<?x8x?x128xbf16>
!cache = tensor<?x2x?x128xbf16>
!sums = tensor<?x8x?xf32>

func.func @prefill(%q: !queries {raddle.name = "q"}, %k: !cache {raddle.name = "k"},
                   %v: !cache {raddle.name = "v"})
    -> (!queries {raddle.name = "out"}, !sums {raddle.name = "lse"}) {
  %causal = raddle.mask.causal
  %out, %lse = raddle.attention %q, %k, %v mask(%causal)
      : !queries, !cache, !cache -> !queries, !sums
  return %out, %lse : !queries, !sums
}

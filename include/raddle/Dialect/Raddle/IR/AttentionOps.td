// Attention, and the merge of its results.
include "raddle/Dialect/Raddle/IR/Base.td"

def Raddle_AttentionOp : Raddle_Op<"attention", [AttrSizedOperandSegments,
    Raddle_RealOfQ<"scale", "C23">, Raddle_RealOfQ<"softcap", "C23">,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Scaled dot-product attention";
  let description = [{
    Takes `q` `[B,Hq,Lq,D]`, `k` `[B,Hkv,Lk,D]` and `v` `[B,Hkv,Lk,Dv]`, and
    gives `out` `[B,Hq,Lq,Dv]` and, if asked for, `lse` `[B,Hq,Lq]`. `k` and `v` are
    tensors or caches. Each of the three may be a `raddle.quantized` or a `raddle.concat`,
    and `v` a `raddle.channels`.

    Query head `h` reads KV head `h / (Hq / Hkv)`. Row `i` has position
    `p = i + q_start`, where `q_start` defaults to `Lk - Lq`, and key `j` has
    position `j`. A score is `s = scale * q.k`, where `scale` defaults to
    `1 / sqrt(D)`; then `softcap * tanh(s / softcap)`; then what `score` makes of it;
    then plus `bias`, which may hold -inf. A row of `out` is the mean of the rows of
    `v` that its mask lets it see, weighted by the exponentials of their scores, and
    `lse` is the natural logarithm of the sum of those weights. `sinks` adds
    `exp(sinks[h])` to that sum. A row that sees no key gives 0, and -inf or its sink.
    Keys before the first that a window, band or chunk lets any row see may hold
    anything; the others must be finite.

    `bias` broadcasts from the right to `[B,Hq,Lq,Lk]`, and is indexed by a sequence's
    row and slot. Where lengths or offsets are on the device, its last two axes are 1
    or cover every sequence; a sequence that they do not cover is bad data.
    `-raddle-fold-built-masks` leaves a bias's sizes as `extent(%lq, %lk)`. They must
    cover the sequences without broadcasting, and `q_start` defaults to `lk - lq`.

    With a `score`, or a mask that is more than a band, `q_start` is at most 2^29 in
    magnitude; another is bad data.

    In a cache, sequence `b` has only the slots from `kv_starts[b]` up to
    `kv_lengths[b]`, and the others may hold anything. `Lk` is then their number,
    and positions count from the first. With `page_table`, `k` and `v` are
    `[pages,Hkv,page_size,D]`, and slot `j` is in page `page_table[b, j / page_size]`.

    With `q_offsets` `[B+1]`, `q` is `[total,Hq,D]`, `out` is `[total,Hq,Dv]` and `lse`
    is `[total,Hq]`. Sequence `b` has the rows from `q_offsets[b]` up to
    `q_offsets[b + 1]`, and rows outside every sequence see no key. In the same
    way, `kv_offsets` makes `k` and `v` `[total,Hkv,D]`.

    A negative start, a length outside the capacity, a page that is read but does
    not exist, and offsets that run backwards or outside their array are reported as
    bad data. Other sequences stay right. Where it cannot be told which of two
    offsets is the bad one, the earlier sequence keeps the rows that both claim.

    `route` forces `"tiled"`, `"split"` or `"composed"`, and `partitions` the number of
    the split route's partitions. Under `max_scratch_bytes`, the split route takes fewer
    partitions and the composed route smaller blocks; a call that still needs more is
    refused. With `invariant`, a row of a sequence with up to 16
    queries has the same bits on one target whenever it sees the same keys at the
    same positions, whatever the other rows, the batch and the cache's form.
    `invariant(all)` promises that for any number of queries. Its bits are other ones.

    A call with lengths or offsets on the device starts by listing its work. With `work(%lists, %listed)`,
    the lists are kept in the argument `%lists`, which is written in place. If `%listed` is not 0, they are
    taken as they are. They must then be from an earlier call of the same op with the same sizes and
    `q_offsets`, which has ended or is on the same stream. Other lengths than that call's only cost time.

    With `dropout(%p, %seed)`, each weight becomes 0 with probability `p` after the softmax, and the others are
    divided by `1 - p`. `lse` does not change. Which are dropped depends only on the seed, the sequence `b`, the head
    `h`, the row `i` within its sequence and the key's position `j`. In unsigned 32-bit arithmetic, with `low` and `high`
    as the seed's halves, a weight is dropped if `x < floor(p * 2^32)`:

    ```
    mix(x): x ^= x >> 16; x *= 0x7feb352d; x ^= x >> 15; x *= 0x846ca68b; x ^= x >> 16
    r = mix(mix(mix(mix(low) ^ b) ^ h) ^ i)
    y = (r ^ mix(high ^ j)) * (mix(r ^ high) | 1)
    x = (y ^ y >> 16) * 0x7feb352d
    ```

    A mask that [lists keys](#raddlemaskselect-raddleselectmaskop) has a route of its own, on which
    a work item is one query. It takes the `split`, or else the `plan` and one partition.

    ```mlir
    %causal = raddle.mask.causal
    %out = raddle.attention %q, %k, %v mask(%causal)
        : tensor<?x32x?x128xbf16>, tensor<?x8x?x128xbf16>, tensor<?x8x?x128xbf16>
       -> tensor<?x32x?x128xbf16>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `q`, `k`, `v` and `out` have rank 4, or 3 with their offsets.
    - (C2) `q` holds f16, bf16, f32 or f64.
    - (C3) `k`, `v` and `out` hold the type of `q`.
    - (C4) Head counts and head dims are static.
    - (C5) `D` and `Dv` are at least 1.
    - (C6) `q`, `k` and `v` have the same batch size; with a page table, `k` and
      `v` have the same number of pages.
    - (C7) `k` and `v` have the same number of heads.
    - (C8) `Hq` is a multiple of `Hkv`.
    - (C9) `k` and `v` have the same length.
    - (C10) `q` and `k` have the same head dim.
    - (C11) `out` has the shape `[B,Hq,Lq,Dv]`.
    - (C12) `lse` holds f32, or f64 if `q` does, and has the shape `[B,Hq,Lq]`.
    - (C13) `q_start` is an `i64`, or a tensor `[B]` of `i32` or `i64`.
    - (C14) A plan's `rows` and `keys` are multiples of 16 from 16 to 256, or its `rows` 4 or
      8, and its `stages` is from 1 to 8. Its `depth` and `width` are multiples of 8 up to
      1,024. A split's `queries` and `fill` are from 1 to 2^20, its times at most 1,000, its `share` at most 100, and its
      `multiprocessors` from 1 to 1,024. A plan's `ahead` is at most 8, and its `resident` from 1 to 4.
      With `fp8`, q, k and v are each an E4M3 `raddle.quantized` of f32 or less whose scales
      do not change along a head, `keys` is 128, and a tile has all channels of q. A plain q of
      bf16 will do too.
    - (C15) `kv_lengths` and `kv_starts` are `[B]`, of `i32` or `i64`.
    - (C16) `page_table` is `[B,n]`, of `i32` or `i64`, and comes with `kv_lengths`.
    - (C17) The page size is static, and at least 1.
    - (C18) `route` is one of the three. `partitions` is from 1 to 1,024, and more than 1
      only on the split route. A route that they rule out has no plan.
    - (C19) `q_offsets` and `kv_offsets` are `[B+1]`, of `i32` or `i64`. `kv_offsets`
      excludes `kv_lengths`, `kv_starts` and `page_table`.
    - (C20) `invariant` excludes `partitions` and the other routes. A split that is
      given takes at least 16 queries, and has `keys` that divide 1,024. Under `invariant(all)` a
      `plan` has such keys too, and beside a split it has that one's `keys`, `depth`, `width` and `fp8`.
      Neither has `halves` or `paired`, unless the mask lists keys.
    - (C21) `bias` has one to four axes of floats. It and each
      `raddle.mask.array` broadcast as above, and `extent` is empty or two sizes.
      (C21b) A size of 1 in `extent` does not broadcast.
    - (C22) `sinks` is `[Hq]`, of floats.
    - (C23) `scale`, `softcap` and the floats of `score` have the type of `lse`.
    - (C24) `max_scratch_bytes` is at least 1.
    - (C25) `short` comes with a `plan`, and its own plan does not `claim`. It excludes the
      composed route, `q_offsets` and `max_scratch_bytes`.
    - (C26) Each `raddle.mask.select` has a list for each row of `q`, and its `Hs` is 1, `Hkv` or `Hq`.
      One whose keys alone are read excludes the composed route.
    - (C27) A plan's `shared`, `parts` and `halves` exclude `fp8`, and need a tile with all channels
      of q. With `shared`, v is the first channels of k, or with `parts` of k's first part, and an item
      has them all. With `parts`, each part of q and k starts at a multiple of 64 channels, and only
      k's first may be quantised, with a scale for a multiple of 128 channels and no `factor`.
      `halves` excludes a `width`, `turns`, `stagger`, the composed route, f64, and values of over 512 channels.
    - (C28) A plan's `paired` needs a plain q of bf16, with up to 256 channels in a multiple of 32, and
      a k and a v as for `fp8`. It excludes a `depth`, `fp8`, `shared`, `parts`, `halves` and the
      composed route.
    - (C29) `work` is an argument `[?,8]` of `i32` that nothing else uses, and an `i64`. It excludes `invariant`,
      `partitions`, `max_scratch_bytes` and a mask that lists keys. A call is refused if it has too few rows.
    - (C30) `dropout` is a number from 0 to 1 with the type of `lse`, and an array `[1]` of `i64`. It
      excludes `invariant`.
    - (C31) A plan's `lazy` and `guess` exclude `fp8`, whose weights would overflow. `guess` also
      excludes `invariant`.
    - (C32) `tall` comes with a `plan` that has the same `claim`, `width` and `halves`, and no more `rows`.
      Its `cost` is from 1 to 1000, and its `fill` from 1 to 2^20. It excludes the composed route and `invariant`.
  }];
  let arguments = (ins AnyRankedTensor:$q, Raddle_Keys:$k, Raddle_Keys:$v,
                       Optional<Raddle_MaskType>:$mask, Optional<AnyFloat>:$scale,
                       Optional<AnyType>:$q_start, Optional<AnyRankedTensor>:$kv_lengths,
                       Optional<AnyRankedTensor>:$kv_starts, Optional<AnyRankedTensor>:$page_table,
                       Optional<AnyRankedTensor>:$q_offsets, Optional<AnyRankedTensor>:$kv_offsets,
                       Optional<AnyFloat>:$softcap, Optional<Raddle_ScoreType>:$score,
                       Optional<AnyRankedTensor>:$bias, Optional<AnyRankedTensor>:$sinks,
                       Variadic<I64>:$extent, UnitAttr:$invariant,
                       OptionalAttr<StrAttr>:$route, OptionalAttr<SI64Attr>:$partitions,
                       OptionalAttr<Raddle_PlanAttr>:$plan, OptionalAttr<Raddle_SplitAttr>:$split,
                       OptionalAttr<SI64Attr>:$max_scratch_bytes,
                       OptionalAttr<Raddle_ShortAttr>:$short_plan, Variadic<AnyType>:$work,
                       UnitAttr:$all_queries, Variadic<AnyType>:$dropout,
                       OptionalAttr<Raddle_TallAttr>:$tall);
  let results = (outs AnyRankedTensor:$out, Optional<AnyRankedTensor>:$lse);
  let assemblyFormat = [{
    $q `,` $k `,` $v
    oilist(`mask` `(` $mask `)` | `scale` `(` $scale `)`
         | `q_start` `(` $q_start `:` type($q_start) `)`
         | `kv_lengths` `(` $kv_lengths `:` type($kv_lengths) `)`
         | `kv_starts` `(` $kv_starts `:` type($kv_starts) `)`
         | `page_table` `(` $page_table `:` type($page_table) `)`
         | `q_offsets` `(` $q_offsets `:` type($q_offsets) `)`
         | `kv_offsets` `(` $kv_offsets `:` type($kv_offsets) `)` 
         | `invariant` `` custom<Invariance>($invariant, $all_queries)
         | `work` `(` $work `:` type($work) `)` | `dropout` `(` $dropout `:` type($dropout) `)`
         | `softcap` `(` $softcap `)` | `score` `(` $score `)`
         | `bias` `(` $bias `:` type($bias) `)` | `sinks` `(` $sinks `:` type($sinks) `)`
         | `extent` `(` $extent `)`
         | `route` `(` $route `)` | `partitions` `(` $partitions `)`
         | `max_scratch_bytes` `(` $max_scratch_bytes `)`
         | `plan` `(` qualified($plan) `)` | `split` `(` qualified($split) `)`
         | `short` `(` qualified($short_plan) `)` | `tall` `(` qualified($tall) `)`)
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->` type($out) (`,` type($lse)^)?
  }];
  let hasVerifier = 1;
  // Without `short_plan` and what comes after it.
  let builders = [OpBuilder<(ins "::mlir::Type":$out, "::mlir::Type":$lse, "::mlir::Value":$q,
      "::mlir::Value":$k, "::mlir::Value":$v, "::mlir::Value":$mask, "::mlir::Value":$scale,
      "::mlir::Value":$q_start, "::mlir::Value":$kv_lengths, "::mlir::Value":$kv_starts,
      "::mlir::Value":$page_table, "::mlir::Value":$q_offsets, "::mlir::Value":$kv_offsets,
      "::mlir::Value":$softcap, "::mlir::Value":$score, "::mlir::Value":$bias,
      "::mlir::Value":$sinks, "::mlir::ValueRange":$extent, "bool":$invariant,
      "::mlir::StringAttr":$route, "::mlir::IntegerAttr":$partitions, "PlanAttr":$plan,
      "SplitAttr":$split, "::mlir::IntegerAttr":$max_scratch_bytes), [{
    build($_builder, $_state, out, lse, q, k, v, mask, scale, q_start, kv_lengths, kv_starts,
          page_table, q_offsets, kv_offsets, softcap, score, bias, sinks, extent, invariant, route,
          partitions, plan, split, max_scratch_bytes, ShortAttr(), ::mlir::ValueRange(), false,
          ::mlir::ValueRange(), TallAttr());
  }]>];
  let extraClassDeclaration = [{
    /// The bias and the mask's arrays, each with its name.
    ::llvm::SmallVector<std::pair<::llvm::StringRef, ::mlir::Value>> getBroadcastArrays();
  }];
}

def Raddle_TopKeysOp : Raddle_Op<"top_keys", [AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Lists each query's best keys, as the indexer of sparse attention does";
  let description = [{
    Takes `q` `[B,H,Lq,D]`, `k` `[B,1,Lk,D]` and `weights` `[B,H,Lq]`. For row `i`, key `j` scores the
    sum over `h` of `weights[b,h,i] * max(q[b,h,i] . k[b,0,j], 0)`, as an f32. The result
    `[B,1,Lq,n]` has the positions of the best `n` keys that the mask lets the row see, in ascending
    order, and then -1. Ties, those of -0 and +0 among them, go to the lower position, and NaN ranks
    last. A row's list depends neither on the other rows nor on their number.

    The mask, the positions and the forms of a cache are those of `raddle.attention`. With
    `q_offsets`, `q` is `[total,H,D]`, `weights` is `[total,H]` and the result is `[total,1,n]`.

    The scores of some rows at a time go through scratch: as many as fit `max_scratch_bytes`, or
    256 MiB without it. A call whose cap has no room for one row is refused.

    ```mlir
    %causal = raddle.mask.causal
    %lists = raddle.top_keys %q, %k, %weights mask(%causal)
        : tensor<?x64x?x128xbf16>, tensor<?x1x?x128xbf16>, tensor<?x64x?xf32>
       -> tensor<?x1x?x2048xi32>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `q` and `k` have rank 4, or 3 with their offsets, and hold one of f16, bf16, f32 and f64.
      `H` and `D` are static and at least 1. `k` has one head, of `D` channels.
    - (C2) `weights` has the shape of `q` without its last axis, and holds f32 or the type of `q`.
    - (C3) The result holds `i32` and has the shape above, with a static `n` from 1 to 8,192.
    - (C4) The mask does not depend on the head.
    - (C5) The batch sizes, `q_start`, the lengths, the page table, the offsets and the mask's
      arrays and lists meet the constraints of `raddle.attention`.
    - (C6) `max_scratch_bytes` is at least 1.
    - (C7) A plan's `keys`, `heads` and `depth` are multiples of 8 from 8 to 256, its `stages` is from 1
      to 8, its `resident` from 1 to 4, and its `fill` from 1 to 2^20. `fp8` excludes `wide`, and needs
      a q and a k of E4M3 whose scales do not change along a head.
  }];
  let arguments = (ins AnyRankedTensor:$q, Raddle_Keys:$k, AnyRankedTensor:$weights,
                       Optional<Raddle_MaskType>:$mask, Optional<AnyType>:$q_start,
                       Optional<AnyRankedTensor>:$kv_lengths, Optional<AnyRankedTensor>:$kv_starts,
                       Optional<AnyRankedTensor>:$page_table, Optional<AnyRankedTensor>:$q_offsets,
                       Optional<AnyRankedTensor>:$kv_offsets,
                       OptionalAttr<SI64Attr>:$max_scratch_bytes,
                       OptionalAttr<Raddle_RankingAttr>:$plan);
  let results = (outs AnyRankedTensor:$lists);
  let assemblyFormat = [{
    $q `,` $k `,` $weights
    oilist(`mask` `(` $mask `)` | `q_start` `(` $q_start `:` type($q_start) `)`
         | `kv_lengths` `(` $kv_lengths `:` type($kv_lengths) `)`
         | `kv_starts` `(` $kv_starts `:` type($kv_starts) `)`
         | `page_table` `(` $page_table `:` type($page_table) `)`
         | `q_offsets` `(` $q_offsets `:` type($q_offsets) `)`
         | `kv_offsets` `(` $kv_offsets `:` type($kv_offsets) `)`
         | `max_scratch_bytes` `(` $max_scratch_bytes `)` | `plan` `(` qualified($plan) `)`)
    attr-dict `:` type($q) `,` type($k) `,` type($weights) `->` type($lists)
  }];
  let hasVerifier = 1;
}

def Raddle_MergeOp : Raddle_Op<"merge", [Pure, AttrSizedOperandSegments]> {
  let summary = "Joins the results of attention over disjoint sets of keys";
  let description = [{
    `lse` is the logarithm of the sum of the exponentials of `lses`, and `out` is the
    sum of `outs[i] * exp(lses[i] - lse)`. A part whose `lse` is -inf adds nothing,
    whatever its `out` holds. Neither does one whose `lse` is +inf, which is how
    FlashAttention-2 marks a row without keys. If no part has keys, `out` is 0 and
    `lse` is -inf.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) There are 1 to 256 `outs`, and as many `lses`.
    - (C2) `outs` and `out` have one type: 3 or 4 axes of floats, with a
      static head count and a static head dim of at least 1.
    - (C3) `lses` and `lse` hold f32, or f64 if `out` does, and have the shape of `out`
      without its last axis.
  }];
  let arguments = (ins Variadic<AnyRankedTensor>:$outs, Variadic<AnyRankedTensor>:$lses);
  let results = (outs AnyRankedTensor:$out, AnyRankedTensor:$lse);
  let assemblyFormat = [{
    $outs `lses` `(` $lses `:` type($lses) `)` attr-dict `:` type($outs) `->` type($out) `,` type($lse)
  }];
  let hasVerifier = 1;
}

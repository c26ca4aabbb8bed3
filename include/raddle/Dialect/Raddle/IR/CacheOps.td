// The ops that prepare keys and write caches.
include "raddle/Dialect/Raddle/IR/Base.td"

def Raddle_RopeOp : Raddle_Op<"rope", [Pure]> {
  let summary = "Rotary position embedding";
  let description = [{
    Takes `x` `[B,H,L,D]` with `positions` `[B,L]`, `[1,L]` or `[L]`, or `x`
    `[total,H,D]` with `[total]`. `cos` and `sin` are `[max_position,r/2]`. Of the
    first `r` channels, `d` pairs with `d + r/2`, or with its neighbour if
    `interleaved`, and `(a, b)` becomes `(a cos - b sin, a sin + b cos)`. The other
    channels are kept. A position that `cos` lacks is reported as bad data.

    If this op is the last to read an argument `x`, a call may pass the same array
    for `x` and for the result.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `x` has 3 or 4 axes of floats, with a static head count and a
      static head dim of at least 1.
    - (C2) `cos` and `sin` have one shape of two axes, and hold f32 or the type of `x`.
    - (C3) `r` is static, and at most `D`.
    - (C4) `positions` holds an `i32` or `i64` for each token.
    - (C5) The result has the type of `x`.
  }];
  let arguments = (ins AnyRankedTensor:$x, AnyRankedTensor:$cos, AnyRankedTensor:$sin,
                       AnyRankedTensor:$positions, UnitAttr:$interleaved);
  let results = (outs AnyRankedTensor:$out);
  let assemblyFormat = [{
    $x `,` $cos `,` $sin `,` $positions (`interleaved` $interleaved^)? attr-dict
    `:` type($x) `,` type($cos) `,` type($sin) `,` type($positions) `->` type($out)
  }];
  let hasVerifier = 1;
}

def Raddle_AppendOp : Raddle_Op<"append_kv", [AttrSizedOperandSegments,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Writes new keys and values into caches";
  let description = [{
    `k` is `[B,Hkv,L,D]` or `[total,Hkv,D]`, and `values` is a cache and an array
    like it. Sequence `b`'s tokens go to its slots from `starts[b]` on; `q_offsets`
    and `page_table` are those of `raddle.attention`. With `slots` instead, each
    token names its own: `page * page_size + offset`. A negative start or slot
    writes nothing. A slot past the capacity, a page that does not exist and offsets
    that run backwards write nothing either, and are reported as bad data. Two
    tokens must not have one slot. A cache or an array may be a `raddle.concat` or a
    `raddle.quantized`, which says how codes are written.

    ```mlir
    raddle.append_kv %k_cache, %k values(%v_cache, %v : !cache, !new)
        starts(%lengths : tensor<?xi32>) : !cache, !new
    ```

    `-raddle-fuse-rope` adds `rope(%cos, %sin, %positions)`, which is applied to `k`
    before it is written, and `also`: arrays to which it is applied for the results.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `k` has 3 or 4 axes, and the heads, head dim and type of its cache.
    - (C2) `values` is empty, or another cache and an array as in (C1). They agree
      with `k_cache` and `k` on all but the head dim.
    - (C3) In a cache that is written, the head dim is contiguous and no two
      elements have one address.
    - (C4) There is `starts` or `slots`. Only `starts` has `page_table` or
      `q_offsets`, and it has `q_offsets` exactly if `k` has 3 axes.
    - (C5) `starts` is an `i64` or `[B]`, `q_offsets` is `[B+1]` and `page_table` is
      `[B,n]`. Without pages, the caches have `B` sequences.
    - (C6) `slots` is `[B,L]`, or has one axis of all tokens.
    - (C7) `rope` is empty or has three operands. `also` needs it, and has the
      results' types.
    - (C8) `k` and `also` meet the constraints of `raddle.rope`.
  }];
  let arguments = (ins Raddle_CacheType:$k_cache, AnyRankedTensor:$k, Variadic<AnyType>:$values,
                       Optional<AnyType>:$starts, Optional<AnyRankedTensor>:$slots,
                       Optional<AnyRankedTensor>:$page_table, Optional<AnyRankedTensor>:$q_offsets,
                       Variadic<AnyRankedTensor>:$rope, UnitAttr:$interleaved,
                       Variadic<AnyRankedTensor>:$also);
  let results = (outs Variadic<AnyRankedTensor>:$rotated);
  let assemblyFormat = [{
    $k_cache `,` $k
    oilist(`values` `(` $values `:` type($values) `)`
         | `starts` `(` $starts `:` type($starts) `)` | `slots` `(` $slots `:` type($slots) `)`
         | `page_table` `(` $page_table `:` type($page_table) `)`
         | `q_offsets` `(` $q_offsets `:` type($q_offsets) `)`
         | `rope` `(` $rope `:` type($rope) `)` | `interleaved` $interleaved
         | `also` `(` $also `:` type($also) `)`)
    attr-dict `:` qualified(type($k_cache)) `,` type($k) (`->` type($rotated)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Null if there are no values.
    ::mlir::Value getVCache() { return getValues().empty() ? nullptr : getValues()[0]; }
    ::mlir::Value getV() { return getValues().empty() ? nullptr : getValues()[1]; }
  }];
}

def Raddle_CopyOp : Raddle_Op<"copy_kv"> {
  let summary = "Copies each sequence's first slots from one cache to another";
  let description = [{
    Copies the slots below `lengths[b]`. The caches have no pages, and may differ
    in layout and capacity, and either may be a `raddle.quantized` or a `raddle.concat`. A call may pass the same array for both. A length
    outside either capacity copies nothing, and is reported as bad data.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) The caches are two values, and agree on all but capacity and layout.
    - (C2) `present` meets (C3) of `raddle.append_kv`.
    - (C3) `lengths` is `[B]`, of `i32` or `i64`.
  }];
  let arguments = (ins Arg<Raddle_CacheType, "", [MemRead]>:$past,
                       Arg<Raddle_CacheType, "", [MemWrite]>:$present, AnyRankedTensor:$lengths);
  let assemblyFormat = [{
    $past `,` $present `,` $lengths attr-dict
    `:` qualified(type($past)) `,` qualified(type($present)) `,` type($lengths)
  }];
  let hasVerifier = 1;
}

def Raddle_CopySlotsOp : Raddle_Op<"copy_slots"> {
  let summary = "Copies slots, or whole pages, within a cache";
  let description = [{
    Slot `destinations[i]` gets the bits that slot `sources[i]` had before the op, so a slot may be both.
    A slot is `page * page_size + offset`, as in `raddle.append_kv`. With `pages`, the entries name whole
    pages instead. A pair with a negative entry copies nothing. Nor does one with an entry past the cache,
    which is reported as bad data. Two pairs must not have one destination.

    ```mlir
    raddle.copy_slots %cache from(%sources) to(%destinations) pages
        : !raddle.cache<?x8x16x128xbf16, nhd>, tensor<?xi32>, tensor<?xi32>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) The cache is an argument, and meets (C3) of `raddle.append_kv`.
    - (C2) `sources` and `destinations` have one axis of the same size, of `i32` or `i64`.
  }];
  let arguments = (ins Arg<Raddle_CacheType, "", [MemRead, MemWrite]>:$cache,
                       AnyRankedTensor:$sources, AnyRankedTensor:$destinations, UnitAttr:$pages);
  let assemblyFormat = [{
    $cache `from` `(` $sources `)` `to` `(` $destinations `)` (`pages` $pages^)? attr-dict
    `:` qualified(type($cache)) `,` type($sources) `,` type($destinations)
  }];
  let hasVerifier = 1;
}

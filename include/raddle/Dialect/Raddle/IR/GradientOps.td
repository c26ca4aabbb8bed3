// The backward pass of attention.
include "raddle/Dialect/Raddle/IR/Base.td"

def Raddle_SweepAttr : AttrDef<Raddle_Dialect, "Sweep"> {
  let mnemonic = "sweep";
  let summary = "How one kernel of `raddle.attention_grad` is computed";
  let description = [{
    A work item has `own` keys and meets `met` queries at a time, or the other way round. For heads too
    wide for one tile, products are summed `depth` channels at a time, and an item has `width` channels
    of its gradients; 0 is all of them. Heads are taken in groups that have about `fill` items, and the last
    at least `last`. Within a group the items with the most work start first.

    Two flags serve the sweep by keys. With `apart`, the gradients of k and of v each have a launch of
    their own. With `fused`, an item also adds its share to the gradient of q, so that no sweep by
    queries is needed.

    The other fields become the kernel's `#rtile.schedule`.
  }];
  let parameters = (ins "int64_t":$own, "int64_t":$met,
                        DefaultValuedParameter<"int64_t", "2">:$stages,
                        DefaultValuedParameter<"int64_t", "0">:$depth,
                        DefaultValuedParameter<"int64_t", "0">:$width,
                        DefaultValuedParameter<"int64_t", "1">:$fill,
                        DefaultValuedParameter<"int64_t", "0">:$ahead,
                        DefaultValuedParameter<"bool", "false">:$prefetch,
                        DefaultValuedParameter<"bool", "false">:$turns,
                        DefaultValuedParameter<"bool", "false">:$apart,
                        DefaultValuedParameter<"bool", "false">:$fused,
                        DefaultValuedParameter<"int64_t", "1">:$last);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_SweepsAttr : AttrDef<Raddle_Dialect, "Sweeps"> {
  let mnemonic = "sweeps";
  let summary = "How `raddle.attention_grad` is computed";
  let description = [{
    In `by_keys` an item has a block of keys, and sums the gradients of k and v. In `by_queries` it has a
    block of queries, and sums that of q. `by_pairs` also has blocks of queries. It serves the gradient of the
    bias, and rows whose `lse` is too large to be exact.
  }];
  let parameters = (ins Raddle_SweepAttr:$by_keys, Raddle_SweepAttr:$by_queries,
                        Raddle_SweepAttr:$by_pairs);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_AttentionGradOp : Raddle_Op<"attention_grad", [AttrSizedOperandSegments,
    Raddle_RealOfQ<"scale", "C5">, Raddle_RealOfQ<"softcap", "C5">,
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "The gradients of attention";
  let description = [{
    `out` and `lse` are the results of the `raddle.attention` that has the same other operands. This op
    gives the derivatives of `sum(out * d_out) + sum(lse * d_lse)` with respect to the operands that `wrt`
    names, in that order. Each has its operand's shape and type. It is summed in the type of `lse`,
    over the heads that share a KV head and over the axes along which a bias broadcasts.

    A pair that is hidden adds exactly 0, even where `score` has no finite slope. Rows and slots that take
    no part get 0. `score` is differentiated with respect to the score alone, and at a kink has a slope
    between those of its two sides.

    The same call gives the same bits. With `unordered`, the terms of q's gradient may be added in any
    order. A call that needs more than `max_scratch_bytes` is refused.

    ```mlir
    !h = tensor<?x8x?x64xf16>
    %dq, %dk, %dv = raddle.attention_grad %q, %k, %v, %out, %lse, %d_out wrt(["q", "k", "v"]) mask(%causal)
        : !h, !h, !h, !h, tensor<?x8x?xf32>, !h -> !h, !h, !h
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `out` and `d_out` have the shape and type of attention's `out`.
    - (C2) `lse` and `d_lse` have the shape and type of attention's `lse`.
    - (C3) `wrt` names one or more of `q`, `k`, `v`, `bias` and `sinks`, each once, and only operands
      that the op has.
    - (C4) There is a result for each, a tensor with that operand's shape and element type.
    - (C5) The other operands meet the constraints of `raddle.attention`.
    - (C6) `max_scratch_bytes` is at least 1.
    - (C7) A sweep's `own` and `met` are multiples of 16 from 16 to 256, its `stages` is from 1 to 8, its
      `ahead` at most 8, and its `fill` and `last` from 1 to 2^20. Its `depth` and `width` are multiples of 8, and a
      tile has at most 1,024 channels. Only `by_keys` can be `apart` or `fused`. `fused` excludes `apart`, a `depth`,
      a `width` and f64, and needs `met` equal to `own`, or else a head dim of at most `own`.
  }];
  let arguments = (ins AnyRankedTensor:$q, Raddle_Keys:$k, Raddle_Keys:$v, AnyRankedTensor:$out,
                       AnyRankedTensor:$lse, AnyRankedTensor:$d_out, Optional<AnyRankedTensor>:$d_lse,
                       Optional<Raddle_MaskType>:$mask, Optional<AnyFloat>:$scale,
                       Optional<AnyType>:$q_start, Optional<AnyRankedTensor>:$kv_lengths,
                       Optional<AnyRankedTensor>:$kv_starts, Optional<AnyRankedTensor>:$q_offsets,
                       Optional<AnyRankedTensor>:$kv_offsets, Optional<AnyFloat>:$softcap,
                       Optional<Raddle_ScoreType>:$score, Optional<AnyRankedTensor>:$bias,
                       Optional<AnyRankedTensor>:$sinks, Variadic<AnyType>:$dropout,
                       OptionalAttr<StrArrayAttr>:$wrt, UnitAttr:$unordered,
                       OptionalAttr<SI64Attr>:$max_scratch_bytes,
                       OptionalAttr<Raddle_SweepsAttr>:$plan);
  let results = (outs Variadic<AnyRankedTensor>:$gradients);
  let assemblyFormat = [{
    $q `,` $k `,` $v `,` $out `,` $lse `,` $d_out
    oilist(`wrt` `(` $wrt `)` | `d_lse` `(` $d_lse `:` type($d_lse) `)`
         | `mask` `(` $mask `)` | `scale` `(` $scale `)`
         | `q_start` `(` $q_start `:` type($q_start) `)`
         | `kv_lengths` `(` $kv_lengths `:` type($kv_lengths) `)`
         | `kv_starts` `(` $kv_starts `:` type($kv_starts) `)`
         | `q_offsets` `(` $q_offsets `:` type($q_offsets) `)`
         | `kv_offsets` `(` $kv_offsets `:` type($kv_offsets) `)`
         | `softcap` `(` $softcap `)` | `score` `(` $score `)`
         | `bias` `(` $bias `:` type($bias) `)` | `sinks` `(` $sinks `:` type($sinks) `)`
         | `dropout` `(` $dropout `:` type($dropout) `)` | `unordered` $unordered
         | `max_scratch_bytes` `(` $max_scratch_bytes `)` | `plan` `(` qualified($plan) `)`)
    attr-dict `:` type($q) `,` type($k) `,` type($v) `,` type($out) `,` type($lse) `,` type($d_out)
    `->` type($gradients)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The operand that `wrt` calls `name`, or null.
    ::mlir::Value operandNamed(::llvm::StringRef name);
    /// The result for such an operand, or null if `wrt` does not name it.
    ::mlir::Value gradientOf(::llvm::StringRef name);
    /// The operand whose gradient `result` is.
    ::mlir::Value operandOf(::mlir::Value result);
  }];
}

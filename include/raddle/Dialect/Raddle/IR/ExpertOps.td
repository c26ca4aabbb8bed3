// The ops of a mixture-of-experts layer.
include "raddle/Dialect/Raddle/IR/Base.td"

def Raddle_MoeRouteOp : Raddle_Op<"moe_route", [Pure, AttrSizedOperandSegments]> {
  let summary = "Chooses each token's experts";
  let description = [{
    Takes `logits` `[T,E]`, and gives `weights` and `ids`, both `[T,k]`, best first.
    It computes in f32. Scores are the softmax of a row's logits, or their `sigmoid`.

    Experts are ranked by logit. With `bias` `[E]` or `groups`, they are ranked by
    score plus bias. `groups(n, keep)` ranks `n` equal groups of experts by the sum of
    their best two, or with `by_best` by their best one, and chooses within the best `keep` alone. Ties go to the lower
    index and NaN ranks last, so a row's ids are always distinct and in range.

    The weights are the chosen scores, divided by their sum with `normalize` (a sum of 0
    gives 0), then multiplied by `scale`.

    Constraints:
    - (C1) `logits` has two axes of floats, and a static `E` of at most 65,536.
    - (C2) The results hold f32 and i32. `k` is static, and at most `E` and 256.
    - (C3) `bias` holds a float for each expert.
    - (C4) `n` is from 1 to 64 and divides `E`. `keep` is from 1 to `n`, and that many
      groups have at least `k` experts. `by_best` needs `groups`.
  }];
  let arguments = (ins AnyRankedTensor:$logits, Optional<AnyRankedTensor>:$bias,
                       Optional<F32>:$scale, UnitAttr:$sigmoid, UnitAttr:$normalize,
                       OptionalAttr<SI64Attr>:$groups, OptionalAttr<SI64Attr>:$keep,
                       UnitAttr:$by_best);
  let results = (outs AnyRankedTensor:$weights, AnyRankedTensor:$ids);
  let assemblyFormat = [{
    $logits
    oilist(`bias` `(` $bias `:` type($bias) `)` | `scale` `(` $scale `)` | `sigmoid` $sigmoid
         | `normalize` $normalize | `groups` `(` $groups `,` $keep `)` | `by_best` $by_best)
    attr-dict `:` type($logits) `->` type($weights) `,` type($ids)
  }];
  let hasVerifier = 1;
}

def Raddle_MoeSortOp : Raddle_Op<"moe_sort", [Pure]> {
  let summary = "Gives each of the tokens' choices a row, in the order of the experts";
  let description = [{
    Sorts the `T * k` entries of `ids` `[T,k]` by expert, then by token and choice.
    Those outside `[0,E)` come last. Expert `e` has the rows from `offsets[e]` up to
    `offsets[e+1]`. Row `r` is choice `choices[r]` of token `tokens[r]`. `places[c,t]`
    is the row of choice `c` of token `t`, or -1 if that names no expert.

    Unless `T` is static, a graph cannot return an array of `T * k` rows.

    Constraints:
    - (C1) `ids` has two axes of i32 or i64, and a static `k` of at most 256.
    - (C2) The results hold i32, and are `[E+1]`, `[T*k]`, `[T*k]` and `[k,T]`, for a
      static `E` of at most 65,536.
  }];
  let arguments = (ins AnyRankedTensor:$ids);
  let results = (outs AnyRankedTensor:$offsets, AnyRankedTensor:$tokens, AnyRankedTensor:$choices,
                      AnyRankedTensor:$places);
  let assemblyFormat = "$ids attr-dict `:` type($ids) `->` type(results)";
  let hasVerifier = 1;
}

def Raddle_MoeDispatchOp : Raddle_Op<"moe_dispatch", [Pure]> {
  let summary = "Gives each row its token";
  let description = [{
    Row `r` of the result is row `tokens[r]` of `x` `[T,H]`. With
    `weigh(%weights, %choices)` it is multiplied by `weights[tokens[r], choices[r]]`.
    What an index out of range names is 0.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `x` has two axes of floats, and a static `H`.
    - (C2) `tokens` has one axis of i32. If it comes from a sort, that had `T` tokens.
    - (C3) `weigh` is empty, or floats `[T,k]` and an array like `tokens`.
    - (C4) The result has a row of `x` for each of `tokens`.
  }];
  let arguments = (ins AnyRankedTensor:$x, AnyRankedTensor:$tokens,
                       Variadic<AnyRankedTensor>:$weigh);
  let results = (outs AnyRankedTensor:$rows);
  let assemblyFormat = [{
    $x `,` $tokens (`weigh` `(` $weigh^ `:` type($weigh) `)`)? attr-dict
    `:` type($x) `,` type($tokens) `->` type($rows)
  }];
  let hasVerifier = 1;
}

def Raddle_ActivationOp : Raddle_Op<"activation", [Pure, SingleBlock]> {
  let summary = "A function of one number, or of a gate's and an up projection's";
  let description = [{
    The region is like that of `raddle.mask.where`. For arrays of f64, its floats are
    f64 too.

    Constraints:
    - (C1) The region takes one or two `f32` and yields an `f32`, or the same in `f64`.
    - (C2) It meets (C2) of `raddle.mask.where`.
  }];
  let results = (outs Raddle_ActivationType:$activation);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$region attr-dict";
  let hasRegionVerifier = 1;
}

def Raddle_Gate : I32Enum<"Gate", "which of an array's columns are the gate's",
    [I32EnumCase<"First", 0, "first">, I32EnumCase<"Second", 1, "second">,
     I32EnumCase<"Interleaved", 2, "interleaved">]> {
  let cppNamespace = "::raddle";
}
def Raddle_GateAttr : EnumAttr<Raddle_Dialect, Raddle_Gate, "gate">;

def Raddle_MoeActivateOp : Raddle_Op<"moe_activate", [Pure]> {
  let summary = "Applies an activation to each element, or to each pair";
  let description = [{
    With `gate`, `x` is `[R,2I]` and the result `[R,I]`. The gate's columns are the
    `first` half, the `second` half, or if `interleaved` the even ones.

    Constraints:
    - (C1) `x` has two axes of floats, and a static number of columns.
    - (C2) The activation comes from a `raddle.activation`, which takes two numbers
      exactly if there is a `gate`, and f64 exactly if `x` holds it.
    - (C3) The result has the rows and the type of `x`, and its columns, or with `gate`
      exactly half of them.
  }];
  let arguments = (ins AnyRankedTensor:$x, Raddle_ActivationType:$activation,
                       OptionalAttr<Raddle_GateAttr>:$gate);
  let results = (outs AnyRankedTensor:$out);
  let assemblyFormat = [{
    $x `,` $activation (`gate` `` $gate^)? attr-dict `:` type($x) `->` type($out)
  }];
  let hasVerifier = 1;
}

def Raddle_GroupedMatmulOp : Raddle_Op<"grouped_matmul", [Pure, AttrSizedOperandSegments]> {
  let summary = "Multiplies each group of rows by its own matrix";
  let description = [{
    The rows of `x` `[T,K]` from `offsets[e]` up to `offsets[e+1]` are multiplied by
    `w[e]`, and `bias[e]` is added. `w` is `[E,K,N]`, or if `transposed` `[E,N,K]`. Sums
    are in f32, or in f64 if `x` is f64. Rows outside every group give 0. So do those of a
    group whose offsets run backwards or outside `x`, which is reported as bad data.
    Without `offsets`, there is one group of all the rows. `x` and `w` may be a
    `raddle.quantized` or a `raddle.concat`. With `invariant`, the router chooses plans under which
    a row has the same bits on one target, whatever the other rows and their number.

    ```mlir
    %y = raddle.grouped_matmul %x, %w, %offsets transposed
        : tensor<?x2048xbf16>, tensor<128x1536x2048xbf16>, tensor<129xi32> -> tensor<?x1536xbf16>
    ```

    `-raddle-fuse-dispatch` adds `gather` and `weigh`, which are applied to `x` as by
    `raddle.moe_dispatch`. `-raddle-fuse-activation` adds `activation` and `gate`, which
    are applied to the product as by `raddle.moe_activate`. The router adds `plan`, and
    `few` for calls of fewer rows, unless the op has a `plan`. A call takes the first that it can.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `x` has two axes of f16, bf16, f32 or f64, and a static `K`.
    - (C2) `w` has three static axes, the `K` and the type of `x`, and at most 65,536
      experts.
    - (C3) `offsets` is `[E+1]`, of i32 or i64. Without it, `E` is 1.
    - (C4) `bias` is `[E,N]`, of f32 or the type of `x`.
    - (C5) `gather` and `weigh` meet the constraints of `raddle.moe_dispatch`.
    - (C6) `activation` and `gate` meet those of `raddle.moe_activate`.
    - (C7) The result has the type of `x` or of the sums, and the shape that follows from these.
    - (C8) `few` comes with `plan`, and has at most 32 plans. With `fp8`, a plan has a depth of
      128, and `x` and each part of `w` are E4M3 of f32 or less, whose scales change along `K`
      only every 128. A `slice` excludes `fp8`, and needs a `w` whose parts are all
      quantised, with scales that follow its tiles. For `dealt` they also have four bits, and their
      scales change along `K` only every 32.
  }];
  let arguments = (ins AnyRankedTensor:$x, AnyRankedTensor:$w, Optional<AnyRankedTensor>:$offsets,
                       Optional<AnyRankedTensor>:$bias, Optional<AnyRankedTensor>:$gather,
                       Variadic<AnyRankedTensor>:$weigh,
                       Optional<Raddle_ActivationType>:$activation,
                       OptionalAttr<Raddle_GateAttr>:$gate, UnitAttr:$transposed,
                       OptionalAttr<Raddle_BlocksAttr>:$plan, 
                       OptionalAttr<TypedArrayAttrBase<Raddle_BlocksAttr, "plans">>:$few,
                       UnitAttr:$invariant);
  let results = (outs AnyRankedTensor:$out);
  let assemblyFormat = [{
    $x `,` $w (`,` $offsets^)?
    oilist(`transposed` $transposed | `invariant` $invariant
         | `bias` `(` $bias `:` type($bias) `)`
         | `gather` `(` $gather `:` type($gather) `)` | `weigh` `(` $weigh `:` type($weigh) `)`
         | `activation` `(` $activation `)`
         | `plan` `(` qualified($plan) `)` | `few` `(` $few `)`)
    (`gate` `` $gate^)? attr-dict `:` type($x) `,` type($w) (`,` type($offsets)^)? `->` type($out)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// Those of `few`, then `plan` if there is one.
    ::llvm::SmallVector<BlocksAttr> getPlans();
    /// `E`, `K` and `N`.
    int64_t getExperts() { return getW().getType().getDimSize(0); }
    int64_t getDepth() { return getW().getType().getDimSize(getTransposed() ? 2 : 1); }
    int64_t getColumns() { return getW().getType().getDimSize(getTransposed() ? 1 : 2); }
  }];
}

def Raddle_MoeCombineOp : Raddle_Op<"moe_combine", [Pure]> {
  let summary = "Adds up each token's rows";
  let description = [{
    Row `t` of the result is the sum, in the order of `c`, of row `places[c,t]` of `rows`
    `[R,H]`, times `weights[t,c]` if given. A place out of range adds nothing.

    Where `rows` holds f16 and is a grouped matmul's result that nothing else uses, and
    `places` comes from a sort, weights below 1 in magnitude are applied before the
    matmul rounds its sums. So a sum of 131,072 with a weight of 1/8 adds 16,384, not inf.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `rows` has two axes of floats, and a static `H`.
    - (C2) `places` is `[k,T]`, of i32, with a static `k`.
    - (C3) `weights` is `[T,k]`, of floats.
    - (C4) The result is `[T,H]`, of the type of `rows`.
  }];
  let arguments = (ins AnyRankedTensor:$rows, AnyRankedTensor:$places,
                       Optional<AnyRankedTensor>:$weights);
  let results = (outs AnyRankedTensor:$out);
  let assemblyFormat = [{
    $rows `,` $places (`weights` `(` $weights^ `:` type($weights) `)`)? attr-dict
    `:` type($rows) `,` type($places) `->` type($out)
  }];
  let hasVerifier = 1;
}

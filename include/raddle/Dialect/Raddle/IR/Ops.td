#ifndef RADDLE_DIALECT_RADDLE_IR_OPS_TD
#define RADDLE_DIALECT_RADDLE_IR_OPS_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Raddle_Dialect : Dialect {
  let name = "raddle";
  let cppNamespace = "::raddle";
  let summary = "Attention and its masks, on tensors";
  let description = [{
    A program is a module of `func.func`s. Their arguments are ranked tensors
    and `f32` or `i64` scalars, and their results are results of `raddle` ops.
    A tensor's type gives its logical axes; its strides are read at run time.
    The attribute `raddle.name = "q"` on an argument or a result names it in
    error messages.
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
}

def Raddle_MaskType : TypeDef<Raddle_Dialect, "Mask"> {
  let mnemonic = "mask";
  let summary = "A predicate on a query's position `p` and a key's position `j`";
}

def Raddle_PlanAttr : AttrDef<Raddle_Dialect, "Plan"> {
  let mnemonic = "plan";
  let summary = "How one attention op is computed";
  let description = [{
    `rows` queries meet `keys` keys at a time. The other fields become the
    kernel's `#rtile.schedule`. The router attaches a `plan`, a `split` or both to
    every op that has neither, so writing one by hand overrides it.
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$keys,
                        DefaultValuedParameter<"int64_t", "2">:$stages,
                        DefaultValuedParameter<"bool", "false">:$prefetch,
                        DefaultValuedParameter<"bool", "false">:$overlap,
                        DefaultValuedParameter<"bool", "false">:$hold,
                        DefaultValuedParameter<"bool", "false">:$turns,
                        DefaultValuedParameter<"bool", "false">:$claim);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_SplitAttr : AttrDef<Raddle_Dialect, "Split"> {
  let mnemonic = "split";
  let summary = "How an attention op with few queries is computed";
  let description = [{
    The query heads of a KV head share the rows of a tile, and the keys are cut
    into as many partitions as keep the work items within `fill`; a second kernel
    merges them. An op that also has a `plan` takes this route for up to `queries`
    queries a sequence.
  }];
  let parameters = (ins Raddle_PlanAttr:$plan, "int64_t":$queries, "int64_t":$fill);
  let assemblyFormat = "`<` struct(params) `>`";
}

class Raddle_Op<string mnemonic, list<Trait> traits = []>
    : Op<Raddle_Dialect, mnemonic, !listconcat([Pure], traits)>;

def Raddle_CausalMaskOp : Raddle_Op<"mask.causal"> {
  let summary = "Sees key `j` from position `p` when `j <= p`";
  let results = (outs Raddle_MaskType:$mask);
  let assemblyFormat = "attr-dict";
}

def Raddle_WindowMaskOp : Raddle_Op<"mask.window"> {
  let summary = "Sees key `j` from position `p` when `0 <= p - j < size`";
  let description = [{
    A size of 2^62 or more is no limit.

    Constraints:
    - (C1) `size` is at least 1.
  }];
  let arguments = (ins SI64Attr:$size);
  let results = (outs Raddle_MaskType:$mask);
  let assemblyFormat = "$size attr-dict";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t kUnlimited = int64_t{1} << 62;
  }];
}

def Raddle_AttentionOp : Raddle_Op<"attention", [AttrSizedOperandSegments]> {
  let summary = "Scaled dot-product attention";
  let description = [{
    Takes `q` `[B,Hq,Lq,D]`, `k` `[B,Hkv,Lk,D]` and `v` `[B,Hkv,Lk,Dv]`, and
    gives `out` `[B,Hq,Lq,Dv]` and, if asked for, `lse` `[B,Hq,Lq]`.

    Query head `h` reads KV head `h / (Hq / Hkv)`. Row `i` has position
    `p = i + q_start`, where `q_start` defaults to `Lk - Lq`, and key `j` has
    position `j`. A score is `scale * q.k`, where `scale` defaults to
    `1 / sqrt(D)`. A row of `out` is the mean of the rows of `v` that its mask
    lets it see, weighted by the exponentials of their scores, and `lse` is the
    natural logarithm of the sum of those weights. A row that sees no key gives
    0 and -inf. Keys before the first that any row sees may hold anything; the
    others must be finite.

    In a cache, sequence `b` has only the slots from `kv_starts[b]` up to
    `kv_lengths[b]`, and the others may hold anything. `Lk` is then their number,
    and positions count from the first. With `page_table`, `k` and `v` are
    `[pages,Hkv,page_size,D]`, and slot `j` is in page `page_table[b, j / page_size]`.
    A negative start, a length outside the capacity or a page that is read but
    does not exist is reported as bad data; other sequences stay right.

    `route` forces `"tiled"` or `"split"`, and `partitions` the number of the
    split route's partitions.

    ```mlir
    %causal = raddle.mask.causal
    %out = raddle.attention %q, %k, %v mask(%causal)
        : tensor<?x32x?x128xbf16>, tensor<?x8x?x128xbf16>, tensor<?x8x?x128xbf16>
       -> tensor<?x32x?x128xbf16>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `q`, `k`, `v` and `out` have rank 4.
    - (C2) `q` holds f16, bf16 or f32.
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
    - (C12) `lse` holds f32 and has the shape `[B,Hq,Lq]`.
    - (C13) `q_start` is an `i64`, or a tensor `[B]` of `i32` or `i64`.
    - (C14) A plan's `rows` and `keys` are multiples of 16 from 16 to 256, and
      its `stages` is from 1 to 8. A split's `queries` and `fill` are from 1 to 2^20.
    - (C15) `kv_lengths` and `kv_starts` are `[B]`, of `i32` or `i64`.
    - (C16) `page_table` is `[B,n]`, of `i32` or `i64`, and comes with `kv_lengths`.
    - (C17) The page size is static, and at least 1.
    - (C18) `route` is `"tiled"` or `"split"`. `partitions` is from 1 to 1,024, and
      more than 1 only on the split route. A route that they rule out has no plan.
  }];
  let arguments = (ins AnyRankedTensor:$q, AnyRankedTensor:$k, AnyRankedTensor:$v,
                       Optional<Raddle_MaskType>:$mask, Optional<F32>:$scale,
                       Optional<AnyType>:$q_start, Optional<AnyRankedTensor>:$kv_lengths,
                       Optional<AnyRankedTensor>:$kv_starts, Optional<AnyRankedTensor>:$page_table,
                       OptionalAttr<StrAttr>:$route, OptionalAttr<SI64Attr>:$partitions,
                       OptionalAttr<Raddle_PlanAttr>:$plan, OptionalAttr<Raddle_SplitAttr>:$split);
  let results = (outs AnyRankedTensor:$out, Optional<AnyRankedTensor>:$lse);
  let assemblyFormat = [{
    $q `,` $k `,` $v
    oilist(`mask` `(` $mask `)` | `scale` `(` $scale `)`
         | `q_start` `(` $q_start `:` type($q_start) `)`
         | `kv_lengths` `(` $kv_lengths `:` type($kv_lengths) `)`
         | `kv_starts` `(` $kv_starts `:` type($kv_starts) `)`
         | `page_table` `(` $page_table `:` type($page_table) `)`
         | `route` `(` $route `)` | `partitions` `(` $partitions `)`
         | `plan` `(` qualified($plan) `)` | `split` `(` qualified($split) `)`)
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->` type($out) (`,` type($lse)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    enum Axis : uint8_t { kBatch, kHead, kRow, kChannel };
    /// The size of the mask, if it is a window.
    std::optional<int64_t> getWindowSize();
  }];
}

#endif

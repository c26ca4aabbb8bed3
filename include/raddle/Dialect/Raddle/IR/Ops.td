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
    kernel's `#rtile.schedule`. The router attaches a plan to every op that has
    none, so writing one by hand overrides it.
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
    - (C6) `q`, `k` and `v` have the same batch size.
    - (C7) `k` and `v` have the same number of heads.
    - (C8) `Hq` is a multiple of `Hkv`.
    - (C9) `k` and `v` have the same length.
    - (C10) `q` and `k` have the same head dim.
    - (C11) `out` has the shape `[B,Hq,Lq,Dv]`.
    - (C12) `lse` holds f32 and has the shape `[B,Hq,Lq]`.
    - (C13) `q_start` is an `i64`, or a tensor `[B]` of `i32` or `i64`.
    - (C14) A plan's `rows` and `keys` are multiples of 16 from 16 to 256, and
      its `stages` is from 1 to 8.
  }];
  let arguments = (ins AnyRankedTensor:$q, AnyRankedTensor:$k, AnyRankedTensor:$v,
                       Optional<Raddle_MaskType>:$mask, Optional<F32>:$scale,
                       Optional<AnyType>:$q_start, OptionalAttr<Raddle_PlanAttr>:$plan);
  let results = (outs AnyRankedTensor:$out, Optional<AnyRankedTensor>:$lse);
  let assemblyFormat = [{
    $q `,` $k `,` $v
    oilist(`mask` `(` $mask `)` | `scale` `(` $scale `)`
         | `q_start` `(` $q_start `:` type($q_start) `)` | `plan` `(` qualified($plan) `)`)
    attr-dict `:` type($q) `,` type($k) `,` type($v) `->` type($out) (`,` type($lse)^)?
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    enum Axis : uint8_t { kBatch, kHead, kRow, kChannel };
  }];
}

#endif

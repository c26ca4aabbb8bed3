// Arrays that are stored as codes with scales, or in several parts.
include "raddle/Dialect/Raddle/IR/Base.td"

def Raddle_Format : I32Enum<"Format", "how a code stands for a number",
    [I32EnumCase<"E4M3", 0, "e4m3">, I32EnumCase<"E5M2", 1, "e5m2">,
     I32EnumCase<"Int8", 2, "int8">, I32EnumCase<"E2M1", 3, "e2m1">,
     I32EnumCase<"UInt4", 4, "uint4">]> {
  let cppNamespace = "::raddle";
}
def Raddle_FormatAttr : EnumAttr<Raddle_Dialect, Raddle_Format, "format">;

def Raddle_Scaling : I32Enum<"ScaleRule", "how a write chooses each block's scale",
    [I32EnumCase<"Absmax", 0, "absmax">, I32EnumCase<"Pow2", 1, "pow2">]> {
  let cppNamespace = "::raddle";
}
def Raddle_ScalingAttr : EnumAttr<Raddle_Dialect, Raddle_Scaling, "scaling">;

def Raddle_Stored : AnyTypeOf<[AnyRankedTensor, Raddle_CacheType]>;
def Raddle_Numbers : AnyTypeOf<[F32, AnyRankedTensor, Raddle_CacheType]>;

def Raddle_QuantizedOp : Raddle_Op<"quantized", [Pure, AttrSizedOperandSegments]> {
  let summary = "The values that codes and scales stand for";
  let description = [{
    The result is a view: it takes no memory, and the ops that read it widen the codes as
    they go. Its element `i` is
    `(codes[i] - zeros[i / block]) * scales[i / block] * factor[i]`, computed from left to right
    in f32. An op that reads it may round that to the result's type. The strides of a cache that is a
    view are those of its arrays, whatever its own type says.

    ```mlir
    %k = raddle.quantized e4m3 %codes scales(%scales : tensor<1x8x1x1xf32>)
        : !raddle.cache<?x8x16x128xf8E4M3FN, nhd> -> !raddle.cache<?x8x16x128xbf16, nhd>
    ```

    | format | a code | `codes` holds |
    | --- | --- | --- |
    | `e4m3` | FP8 with 4 exponent bits, no infinity, and at most 448 | `f8E4M3FN` or `ui8` |
    | `e5m2` | FP8 with 5 exponent bits, and at most 57,344 | `f8E5M2` or `ui8` |
    | `int8` | a signed byte | `i8` or `ui8` |
    | `e2m1` | a float of 4 bits: 0, 0.5, 1, 1.5, 2, 3, 4 or 6, and a sign | `ui8` |
    | `uint4` | an integer from 0 to 15 | `ui8` |

    Codes of four bits lie two to a byte along the axis `packed`, by default the last. The
    low half of a byte comes first.

    `block` has an extent for each axis, and by default all are 1. `scales`, `zeros` and `factor`
    are each an `f32`, or an array with as many axes as `codes`. An axis whose size is a static 1
    is broadcast. Scales of `ui8` or `f8E8M0FNU` stand for `2^(byte - 127)`, and 255 for NaN.

    `raddle.append_kv` and `raddle.copy_kv` write `x` to such a cache as the code nearest to
    `x / s`, with an f32 division and ties to even. Larger numbers become the largest code. NaN
    stays NaN, or becomes 0 in `int8`. `s` is read from `scales`, unless there is a `scaling`. Then
    it is written there: `absmax` makes it `max(m, 1e-4) / M`, where `m` is the largest magnitude
    in the block and `M` the largest code, and `pow2` rounds that up to a power of two.

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `codes` has 1 to 5 axes, of the type that the table gives.
    - (C2) Only a format of four bits has `packed`. That axis exists, and is static.
    - (C3) The result holds f16, bf16, f32 or f64, and has the shape of the values. It is a cache
      exactly if `codes` is, and only then can another operand be one.
    - (C4) `block` has an extent from 1 to 2^29 for each axis.
    - (C5) `scales` holds f32, f16, bf16, `f8E4M3FN`, `f8E8M0FNU` or `ui8`. Along each axis
      it has one element, or one for each block.
    - (C6) There are `zeros` exactly if the format is `uint4`. They are an integer from 0 to
      16, or an array of `ui8` with a shape as in (C5).
    - (C7) `factor` holds f32. Along each axis it has one element, or one for each value.
    - (C8) The result is used only as the q, k or v of `raddle.attention`, the q or k of
      `raddle.top_keys`, the x or w of
      `raddle.grouped_matmul`, a cache, k or v of `raddle.append_kv`, a cache of
      `raddle.copy_kv`, or by `raddle.concat`, `raddle.channels` or `raddle.dequantize`. Only a matmul and
      `raddle.dequantize` take codes of four bits.
    - (C9) A cache that is written has no `factor`. With a `scaling`, its blocks lie within one
      row, and its `scales` are a cache with an element for each row and block, of f32 or, for
      `pow2`, of `ui8` or `f8E8M0FNU`.
  }];
  let arguments = (ins Raddle_FormatAttr:$format, Raddle_Stored:$codes, Raddle_Numbers:$scales,
                       Optional<Raddle_Numbers>:$zeros, Optional<Raddle_Numbers>:$factor,
                       OptionalAttr<DenseI64ArrayAttr>:$block, OptionalAttr<SI64Attr>:$packed,
                       OptionalAttr<Raddle_ScalingAttr>:$scaling);
  let results = (outs Raddle_Stored:$values);
  let assemblyFormat = [{
    `` $format $codes `scales` `(` $scales `:` type($scales) `)`
    (`zeros` `(` $zeros^ `:` type($zeros) `)`)? (`factor` `(` $factor^ `:` type($factor) `)`)?
    (`block` `(` $block^ `)`)? (`packed` `(` $packed^ `)`)? (`scaling` `` $scaling^)?
    attr-dict `:` type($codes) `->` type($values)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    int64_t getRank() { return ::llvm::cast<::mlir::ShapedType>(getType()).getRank(); }
    /// The axis along which two codes share a byte, or -1.
    int64_t getPackedAxis();
    /// The extent of a block along `axis`.
    int64_t getExtent(int64_t axis) { return getBlock() ? (*getBlock())[axis] : 1; }
    /// How many adjacent values along `axis` have the same scale, zero and factor. It is 0 if all do.
    int64_t getRun(int64_t axis);
  }];
}

def Raddle_ConcatOp : Raddle_Op<"concat", [Pure]> {
  let summary = "Joins arrays along one axis, without copying them";
  let description = [{
    The result is a view, like that of `raddle.quantized`. `axis` is by default the last.

    ```mlir
    %k = raddle.concat %latent, %rope
        : tensor<?x1x?x512xbf16>, tensor<?x1x?x64xbf16> -> tensor<?x1x?x576xbf16>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) There are 1 to 4 parts, which hold the same floats. None is a `raddle.concat`.
    - (C2) They have `axis`, where their sizes are static, and agree on the other axes.
    - (C3) The result has their type and their joint shape. It is a cache exactly if one of them is.
    - (C4) The result is used as (C8) of `raddle.quantized` allows. Only `raddle.dequantize` takes
      any axis; the w of a matmul may be joined along either of its last two.
  }];
  let arguments = (ins Variadic<Raddle_Stored>:$parts, OptionalAttr<SI64Attr>:$axis);
  let results = (outs Raddle_Stored:$whole);
  let assemblyFormat = [{
    $parts (`axis` `(` $axis^ `)`)? attr-dict `:` type($parts) `->` type($whole)
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    int64_t getJoinedAxis() {
      return getAxis().value_or(::llvm::cast<::mlir::ShapedType>(getType()).getRank() - 1);
    }
  }];
}

def Raddle_ChannelsOp : Raddle_Op<"channels", [Pure]> {
  let summary = "The first channels of keys, as the values of latent attention";
  let description = [{
    The result is a view, like that of `raddle.quantized`. If the operand is also the k of the
    attention that takes it, the kernel can load both at once.

    ```mlir
    %v = raddle.channels %latent : tensor<?x1x?x576xbf16> -> tensor<?x1x?x512xbf16>
    ```

    Constraints:
    - (C1) The operand has 3 or 4 axes, and is no `raddle.channels`. The result has its type, but
      from one channel up to as many as the operand has. It is a cache exactly if the operand is.
    - (C2) The result is used only as the v of `raddle.attention`.
  }];
  let arguments = (ins Raddle_Stored:$keys);
  let results = (outs Raddle_Stored:$values);
  let assemblyFormat = "$keys attr-dict `:` type($keys) `->` type($values)";
  let hasVerifier = 1;
}

def Raddle_QuantizeOp : Raddle_Op<"quantize", [Pure]> {
  let summary = "Gives the codes of an array, and its scales unless those are given";
  let description = [{
    The rule is that of a write to a `raddle.quantized` cache. With a `scaling`, a block may
    reach along any axes, and the second result has each block's scale.

    ```mlir
    %codes, %scales = raddle.quantize e4m3 %x block([1, 128]) scaling absmax
        : tensor<?x4096xbf16> -> tensor<?x4096xui8>, tensor<?x32xf32>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `x` has 1 to 5 axes of f16, bf16, f32 or f64, the last static. The format has 8 bits.
    - (C2) `codes` has the shape of `x`, and a type that `raddle.quantized` allows.
    - (C3) There are `scales`, or else a `scaling` and a second result.
    - (C4) `block` meets (C4) of `raddle.quantized`.
    - (C5) `scales` meets (C5) of `raddle.quantized`.
    - (C6) The second result has an f32 for each block. Where `x` is dynamic, a block's extent is 1.
  }];
  let arguments = (ins Raddle_FormatAttr:$format, AnyRankedTensor:$x,
                       Optional<AnyTypeOf<[F32, AnyRankedTensor]>>:$scales,
                       OptionalAttr<DenseI64ArrayAttr>:$block,
                       OptionalAttr<Raddle_ScalingAttr>:$scaling);
  let results = (outs AnyRankedTensor:$codes, Optional<AnyRankedTensor>:$chosen);
  let assemblyFormat = [{
    `` $format $x
    (`scales` `(` $scales^ `:` type($scales) `)`)? (`block` `(` $block^ `)`)?
    (`scaling` `` $scaling^)?
    attr-dict `:` type($x) `->` type($codes) (`,` type($chosen)^)?
  }];
  let hasVerifier = 1;
}

def Raddle_DequantizeOp : Raddle_Op<"dequantize", [
    DeclareOpInterfaceMethods<MemoryEffectsOpInterface>]> {
  let summary = "Stores the values of a view";
  let description = [{
    Each value is rounded once, to the result's type.

    Constraints:
    - (C1) The operand is the result of `raddle.quantized` or `raddle.concat`.
    - (C2) The result has its shape, and holds f16, bf16, f32 or f64.
  }];
  let arguments = (ins Raddle_Stored:$view);
  let results = (outs AnyRankedTensor:$out);
  let assemblyFormat = "$view attr-dict `:` type($view) `->` type($out)";
  let hasVerifier = 1;
}

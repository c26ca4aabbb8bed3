// Masks and changes to scores. They are values, and hold no array until something needs their bytes.
include "raddle/Dialect/Raddle/IR/Base.td"

class Raddle_MaskOp<string mnemonic, list<Trait> traits = []>
    : Raddle_Op<"mask." # mnemonic, !listconcat([Pure], traits)> {
  let results = (outs Raddle_MaskType:$mask);
}

def Raddle_CausalMaskOp : Raddle_MaskOp<"causal"> {
  let summary = "Sees key `j` from position `p` when `j <= p`";
  let assemblyFormat = "attr-dict";
}

def Raddle_WindowMaskOp : Raddle_MaskOp<"window"> {
  let summary = "Sees key `j` from position `p` when `0 <= p - j < size`";
  let description = [{
    A size of 2^62 or more is no limit.

    Constraints:
    - (C1) `size` is at least 1.
  }];
  let arguments = (ins SI64Attr:$size);
  let assemblyFormat = "$size attr-dict";
  let hasVerifier = 1;
  let hasCanonicalizeMethod = 1;
  let extraClassDeclaration = [{
    static constexpr int64_t kUnlimited = int64_t{1} << 62;
  }];
}

def Raddle_BandMaskOp : Raddle_MaskOp<"band"> {
  let summary = "Sees key `j` from position `p` when `-right <= p - j <= left`";
  let description = [{
    A side that is not given has no limit. A negative one is a distance like any other.

    Constraints:
    - (C1) `left` and `right` are below 2^62 in magnitude.
  }];
  let arguments = (ins OptionalAttr<SI64Attr>:$left, OptionalAttr<SI64Attr>:$right);
  let assemblyFormat = "oilist(`left` `(` $left `)` | `right` `(` $right `)`) attr-dict";
  let hasVerifier = 1;
  let hasCanonicalizeMethod = 1;
}

def Raddle_ChunkedMaskOp : Raddle_MaskOp<"chunked"> {
  let summary = "Sees key `j` from position `p` when `j <= p` and both are in one chunk of `size`";
  let description = [{
    Constraints:
    - (C1) `size` is at least 1.
  }];
  let arguments = (ins SI64Attr:$size);
  let assemblyFormat = "$size attr-dict";
  let hasVerifier = 1;
}

class Raddle_DataMaskOp<string mnemonic> : Raddle_MaskOp<mnemonic> {
  let arguments = (ins AnyRankedTensor:$data);
  let assemblyFormat = "$data attr-dict `:` type($data)";
  let hasVerifier = 1;
}

def Raddle_PrefixMaskOp : Raddle_DataMaskOp<"prefix"> {
  let summary = "Sees key `j` of sequence `b` when `j < data[b]`";
  let description = [{
    Constraints:
    - (C1) `data` has one axis of `i32` or `i64`.
  }];
}

def Raddle_DocumentMaskOp : Raddle_DataMaskOp<"document"> {
  let summary = "Sees key `j` from position `p` when `data[b, p] == data[b, j]`";
  let description = [{
    An index out of range is clamped.

    Constraints:
    - (C1) `data` has two axes of `i32` or `i64`.
  }];
}

def Raddle_TreeMaskOp : Raddle_MaskOp<"tree"> {
  let summary = "Row `i` sees the keys before the queries' own, and of those `data[b, i, ...]`";
  let description = [{
    Key `j` is seen when `j < Lk - Lq`, or `data[b, i, j - (Lk - Lq)]`. An index out
    of range is clamped.

    With `depths`, draft `i` has the position of draft 0 plus `depths[b, i]`, as a query and as a key. That holds
    for the rest of the mask, but for arrays and lists, and for the score function of the op that takes it. A depth is
    clamped to lie from 0 to `i`.

    Constraints:
    - (C1) `data` has three axes of `i1`.
    - (C2) `depths` has two axes of `i32` or `i64`. Trees in one mask have the same, if they have any.
  }];
  let arguments = (ins AnyRankedTensor:$data, Optional<AnyRankedTensor>:$depths);
  let assemblyFormat = [{
    $data (`depths` `(` $depths^ `:` type($depths) `)`)? attr-dict `:` type($data)
  }];
  let builders = [
    OpBuilder<(ins "::mlir::Value":$data), [{ build($_builder, $_state, data, ::mlir::Value()); }]>,
    OpBuilder<(ins "::mlir::Type":$mask, "::mlir::Value":$data), [{
      build($_builder, $_state, mask, data, ::mlir::Value());
    }]>];
  let hasVerifier = 1;
}

def Raddle_ArrayMaskOp : Raddle_DataMaskOp<"array"> {
  let summary = "Row `i` sees a slot when `data[b, h, i, slot]`";
  let description = [{
    `data` broadcasts as the `bias` of `raddle.attention` does.

    Constraints:
    - (C1) `data` has one to four axes of `i1`.
  }];
}

def Raddle_SelectMaskOp : Raddle_MaskOp<"select"> {
  let summary = "Row `i` sees key `j` when its list has `j / block`";
  let description = [{
    `indices` is `[B,Hs,Lq,n]`, or `[total,Hs,n]` if the queries are ragged. Row `i` of query head
    `h` has the list `indices[b, h / (Hq / Hs), i]`. A list is a set, so its order and its repeats
    change nothing. An entry that is negative or lies past the last key names nothing.
    `block` is 1 by default.

    If such a mask stands alone or under `raddle.mask.and`, `raddle.attention` reads only the keys
    that it lists, and the other slots may hold anything. Anywhere else, and after the first such
    mask, it becomes a table in scratch with a byte for each list and block.

    ```mlir
    %listed = raddle.mask.select %blocks block(64) : tensor<?x8x?x?xi32>
    ```

    Constraints, of which those on dynamic sizes are checked at each call:
    - (C1) `indices` has 3 or 4 axes of `i32` or `i64`, and a static `Hs`.
    - (C2) `block` is at least 1, and `n * block` at most 2^20.
  }];
  let arguments = (ins AnyRankedTensor:$indices, DefaultValuedAttr<SI64Attr, "1">:$block);
  let assemblyFormat = "$indices (`block` `(` $block^ `)`)? attr-dict `:` type($indices)";
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    /// The most keys that one list can name.
    static constexpr int64_t kMostKeys = int64_t{1} << 20;
  }];
}

def Raddle_WhereMaskOp : Raddle_MaskOp<"where", [SingleBlock]> {
  let summary = "Sees a key when its region says so";
  let description = [{
    The region takes the sequence `b`, the query head `h`, the position `p` and the
    key `j`, and computes on `i1`, `i64` and `f32`. It may hold `raddle.lookup`,
    `raddle.mod` and `raddle.detach`; `arith`'s `constant`, `addi`, `subi`, `muli`,
    `floordivsi`, `minsi`, `maxsi`, `andi`, `ori`, `xori`, signed `cmpi`, `select`,
    `extui`, `sitofp`, `fptosi`, `addf`, `subf`, `mulf`, `divf`, `negf`, `minnumf`,
    `maxnumf` and ordered or `une` `cmpf`; and `math`'s `absf`, `erf`, `exp`, `exp2`,
    `floor`, `log`, `sqrt` and `tanh`.
    A division by 0 divides by 1, and `fptosi` clamps to 2^30 in magnitude.

    ```mlir
    %strided = raddle.mask.where {
    ^bb0(%b: i64, %h: i64, %p: i64, %j: i64):
      %step = raddle.lookup %steps[%h] : tensor<?xi32> -> i64
      %back = arith.subi %p, %j : i64
      %rest = raddle.mod %back, %step
      %zero = arith.constant 0 : i64
      %seen = arith.cmpi eq, %rest, %zero : i64
      raddle.yield %seen : i1
    }
    ```

    Constraints:
    - (C1) The region takes four `i64`, and yields an `i1`.
    - (C2) It holds at most 4,096 of those ops. From outside it uses only tables and
      constants.
  }];
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$region attr-dict";
  let hasRegionVerifier = 1;
}

class Raddle_JoinedMaskOp<string mnemonic> : Raddle_MaskOp<mnemonic, [Commutative]> {
  let arguments = (ins Raddle_MaskType:$lhs, Raddle_MaskType:$rhs);
  let assemblyFormat = "$lhs `,` $rhs attr-dict";
  let hasCanonicalizeMethod = 1;
}

def Raddle_AndMaskOp : Raddle_JoinedMaskOp<"and"> {
  let summary = "Sees the keys that both masks see";
}

def Raddle_OrMaskOp : Raddle_JoinedMaskOp<"or"> {
  let summary = "Sees the keys that either mask sees";
}

def Raddle_NotMaskOp : Raddle_MaskOp<"not"> {
  let summary = "Sees the keys that a mask hides";
  let arguments = (ins Raddle_MaskType:$input);
  let assemblyFormat = "$input attr-dict";
  let hasFolder = 1;
}

def Raddle_ScoreOp : Raddle_Op<"score", [Pure, SingleBlock]> {
  let summary = "A change to each score";
  let description = [{
    The region is like that of `raddle.mask.where`, but takes the score first.

    Constraints:
    - (C1) The region takes an `f32` and four `i64` and yields an `f32`, or the same in `f64`.
    - (C2) It meets (C2) of `raddle.mask.where`.
  }];
  let results = (outs Raddle_ScoreType:$score);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$region attr-dict";
  let hasRegionVerifier = 1;
}

defvar Raddle_InFormula = ParentOneOf<["WhereMaskOp", "ScoreOp", "ActivationOp"]>;

def Raddle_YieldOp : Raddle_Op<"yield", [Pure, Terminator, Raddle_InFormula]> {
  let summary = "Gives a region's value";
  let arguments = (ins AnyType:$value);
  let assemblyFormat = "$value attr-dict `:` type($value)";
}

def Raddle_LookupOp : Raddle_Op<"lookup", [Pure, Raddle_InFormula]> {
  let summary = "An element of a table; an index out of range is clamped, and an empty table gives 0";
  let description = [{
    With `wrap`, a negative index first counts from the end of its axis, as in Python.

    Constraints:
    - (C1) There is one index for each axis, and at least one.
    - (C2) A table of `i1` gives `i1`, one of `i32` or `i64` gives `i64`, and one of floats
      gives the region's floats.
  }];
  let arguments = (ins AnyRankedTensor:$table, Variadic<I64>:$indices, UnitAttr:$wrap);
  let results = (outs AnyTypeOf<[I1, I64, F32, F64]>:$value);
  let assemblyFormat = [{
    $table `[` $indices `]` (`wrap` $wrap^)? attr-dict `:` type($table) `->` type($value)
  }];
  let hasVerifier = 1;
}

def Raddle_ModOp : Raddle_Op<"mod", [Pure, Raddle_InFormula]> {
  let summary = "The remainder of `arith.floordivsi`, which has the divisor's sign";
  let arguments = (ins I64:$lhs, I64:$rhs);
  let results = (outs I64:$value);
  let assemblyFormat = "$lhs `,` $rhs attr-dict";
}

def Raddle_DetachOp : Raddle_Op<"detach", [Pure, SameOperandsAndResultType, Raddle_InFormula]> {
  let summary = "Its operand, which `raddle.attention_grad` takes as a constant";
  let arguments = (ins AnyTypeOf<[F32, F64]>:$operand);
  let results = (outs AnyTypeOf<[F32, F64]>:$value);
  let assemblyFormat = "$operand attr-dict `:` type($value)";
}

def Raddle_BlockTableOp : Raddle_Op<"block_table", [Pure, SameVariadicOperandSize]> {
  let summary = "Lists of blocks of keys, as a table of booleans `[B,H,rows,columns]`";
  let description = [{
    Each pair of `counts` `[B,H,rows]` and `indices` `[B,H,rows,n]` holds a list for each
    row: the first `counts[b,h,r]` entries of `indices[b,h,r]`, in any order. The result is
    true at `[b,h,r,c]` if a list of that row names `c`. An entry outside `[0, columns)`
    names nothing, and a count past `n` takes the whole row.

    A mask that reads the table at `[b, h, p // 128, j // 128]` is block-sparse, and its
    hidden blocks are skipped.

    ```mlir
    %listed = raddle.block_table %columns counts(%n : tensor<1x1x?xi32>)
        indices(%blocks : tensor<1x1x?x?xi32>) : i64 -> tensor<1x1x?x?xi1>
    ```

    Constraints, of which those on sizes are checked at each call:
    - (C1) There is at least one list. `counts` has three axes and `indices` four, of `i32`
      or `i64`, and the result four of `i1`.
    - (C2) The first three sizes of all these arrays agree, and the result's last is `columns`.
  }];
  let arguments = (ins I64:$columns, Variadic<AnyRankedTensor>:$counts,
                       Variadic<AnyRankedTensor>:$indices);
  let results = (outs AnyRankedTensor:$table);
  let assemblyFormat = [{
    $columns `counts` `(` $counts `:` type($counts) `)` `indices` `(` $indices `:` type($indices) `)`
    attr-dict `:` type($columns) `->` type($table)
  }];
  let hasVerifier = 1;
}

def Raddle_BuildMaskOp : Raddle_Op<"build_mask", [Pure]> {
  let summary = "A mask as an additive array `[lq,lk]`: 0 where a key is seen, else -inf";
  let description = [{
    Row `i` has position `i + q_start`, where `q_start` defaults to `lk - lq`. The mask
    must not depend on the sequence or the head. If the array is returned, each dynamic
    size must be an argument of the graph.

    Constraints, of which those on sizes are checked at each call:
    - (C1) The result has two axes of f16, bf16, f32 or f64, whose sizes are `lq` and `lk`.
  }];
  let arguments = (ins Raddle_MaskType:$mask, I64:$lq, I64:$lk, Optional<I64>:$q_start);
  let results = (outs AnyRankedTensor:$out);
  let assemblyFormat = "$mask `,` $lq `,` $lk (`q_start` `(` $q_start^ `)`)? attr-dict `:` type($out)";
  let hasVerifier = 1;
}

// The ops that compute tiles.
include "raddle/Dialect/Tile/IR/Base.td"

def Tile_SplatOp : Tile_Op<"splat", [Pure, TypesMatchWith<"the operand is an element of the tile",
    "tile", "value", "::llvm::cast<TileType>($_self).getElementType()">]> {
  let summary = "A tile with one value everywhere";
  let arguments = (ins AnyType:$value);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = "$value attr-dict `:` qualified(type($tile))";
}

def Tile_IotaOp : Tile_Op<"iota", [Pure]> {
  let summary = "Counts up from `start` along one row or one column";
  let description = [{
    Constraints:
    - (C1) The result is one row or one column of `i32`.
  }];
  let arguments = (ins I32:$start);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = "$start attr-dict `:` qualified(type($tile))";
  let hasVerifier = 1;
}

def Tile_MapOp : Tile_Op<"map", [RecursiveMemoryEffects, SingleBlock]> {
  let summary = "Applies a scalar function to each element";
  let description = [{
    An input of one row or one column is broadcast. The body may use scalars from
    outside.

    ```mlir
    %centred = rtile.map (%x = %scores, %m = %top)
        : (!rtile.tile<64x64xf32>, !rtile.tile<64x1xf32>) -> !rtile.tile<64x64xf32> {
      %d = arith.subf %x, %m : f32
      rtile.yield %d : f32
    }
    ```

    Constraints:
    - (C1) Each extent of an input is 1 or the result's.
    - (C2) The body takes an element of each input, and yields one of the result.
    - (C3) The body holds only `arith` and `math` ops, `rtile.dim`, `rtile.read`
      and `rtile.write`.
  }];
  let arguments = (ins Variadic<Tile_TileType>:$inputs);
  let results = (outs Tile_TileType:$tile);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
}

def Tile_ConvertOp : Tile_Op<"convert", [Pure]> {
  let summary = "Changes a tile's float type, rounding to nearest even";
  let description = [{
    With `loose`, a target that holds 16-bit tiles in f32 need not round.

    Constraints:
    - (C1) Both tiles have one shape, and hold floats of different widths.
  }];
  let arguments = (ins Tile_TileType:$input, UnitAttr:$loose);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    $input (`loose` $loose^)? attr-dict `:` qualified(type($input)) `->` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_UnzipOp : Tile_Op<"unzip", [Pure, AllTypesMatch<["even", "odd"]>]> {
  let summary = "A tile's even columns, and its odd ones";
  let description = [{
    Constraints:
    - (C1) The input holds f32 or f64, and has the results' rows and twice their columns.
  }];
  let arguments = (ins Tile_TileType:$input);
  let results = (outs Tile_TileType:$even, Tile_TileType:$odd);
  let assemblyFormat = "$input attr-dict `:` qualified(type($input)) `->` qualified(type($even))";
  let hasVerifier = 1;
}

def Tile_StackOp : Tile_Op<"stack", [Pure, AllTypesMatch<["first", "second"]>]> {
  let summary = "Two tiles as one of twice the rows, so that one dot serves both";
  let description = [{
    The result has eight rows of `first`, then eight of `second`, and so on in turn. That moves
    nothing on a GPU, where a thread holds rows that lie eight apart. There the two have half the rows
    of the kernel's other tiles, and so cost half as much. Only maps, conversions, splats, iotas and
    reductions can work on such a tile, and loads and stores that do not transpose.

    ```mlir
    %both = rtile.stack %high, %low : !rtile.tile<32x128xf32> -> !rtile.tile<64x128xf32>
    ```

    Constraints:
    - (C1) The tiles hold f32 and have the same columns. The operands have 8 rows or more, and the result
      twice as many.
  }];
  let arguments = (ins Tile_TileType:$first, Tile_TileType:$second);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    $first `,` $second attr-dict `:` qualified(type($first)) `->` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_UnstackOp : Tile_Op<"unstack", [Pure, AllTypesMatch<["first", "second"]>]> {
  let summary = "The two tiles whose `rtile.stack` a tile is";
  let description = [{
    Constraints:
    - (C1) The tiles hold f32 and have the same columns. The results have 8 rows or more, and the operand
      twice as many.
  }];
  let arguments = (ins Tile_TileType:$input);
  let results = (outs Tile_TileType:$first, Tile_TileType:$second);
  let assemblyFormat = "$input attr-dict `:` qualified(type($input)) `->` qualified(type($first))";
  let hasVerifier = 1;
}

def Tile_ReduceOp : Tile_Op<"reduce", [Pure]> {
  let summary = "Reduces each row, to one value or to eight";
  let description = [{
    Column `c` of a result of `n` columns joins the input's columns `c`, `c + n`,
    `c + 2n` and so on, and `init` if given. Reducing to eight is much the
    cheaper on every target, so a loop carries eight partial sums and joins them
    at its end. `max` ignores NaN.

    Constraints:
    - (C1) Both tiles hold f32, or both f64, and have the same rows.
    - (C2) The result has 1 or 8 columns, and the input at least 8.
    - (C3) `init` has the type of the result.
  }];
  let arguments = (ins EnumAttr<Tile_Dialect, Tile_Combiner, "combiner">:$combiner,
                       Tile_TileType:$input, Optional<Tile_TileType>:$init);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    `` $combiner $input (`into` $init^)? attr-dict `:` qualified(type($input)) `->`
    custom<Accumulator>(ref($init), type($init), type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_ReviseOp : Tile_Op<"revise", [SingleBlockImplicitTerminator<"YieldOp">, NoRegionArguments,
    RecursiveMemoryEffects, RangedTypesMatchWith<"the results have the guesses' types", "guesses",
                                                 "results", "$_self">]> {
  let summary = "Keeps guesses that were cheap to make, or else computes their rows properly";
  let description = [{
    A row of the results comes from the body if that row of `measure` has an element that is NaN or
    exceeds `limit`. Any other row may come from the body or from the guesses, so the two should agree
    there. A GPU decides for the rows of each warp, and the CPU for the whole tile.

    ```mlir
    %weights = rtile.revise (%guess : !rtile.tile<64x64xf32>)
        if %sums : !rtile.tile<64x8xf32> exceeds 48.0 {
      ...
      rtile.yield %exact : !rtile.tile<64x64xf32>
    }
    ```

    Constraints:
    - (C1) The body yields the results, which have the rows of `measure`. That holds f32 or f64.
    - (C2) The body holds only scalar ops, maps, conversions, splats and reductions, and writes
      nothing.
  }];
  let arguments = (ins Variadic<Tile_TileType>:$guesses, Tile_TileType:$measure, F32Attr:$limit);
  let results = (outs Variadic<Tile_TileType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = [{
    ` ` `(` $guesses `:` qualified(type($guesses)) `)` `if` $measure `:` qualified(type($measure))
    `exceeds` $limit $region attr-dict
  }];
  let hasRegionVerifier = 1;
}

def Tile_DotOperand : AnyTypeOf<[Tile_TileType, Tile_StageType]>;

def Tile_ColumnsOp : Tile_Op<"columns", [Pure]> {
  let summary = "Some adjacent columns of a tile, for a dot; it copies nothing";
  let description = [{
    They start at column `from`. If `halved`, the [second half](#rtilehalf-raddletilehalfop) of an item
    gets those that come next. On a GPU the tile is in shared memory, and each start must be a
    multiple of 128 bytes.

    ```mlir
    %values = rtile.columns %keys from 0 halved : !rtile.tile<64x576xbf16> -> !rtile.tile<64x256xbf16>
    ```

    Constraints:
    - (C1) The result has the input's rows and floats, and its columns lie within the input's. It is a
      stage exactly if the input is.
    - (C2) It is used only as a factor of dots.
  }];
  let arguments = (ins Tile_DotOperand:$input, I64Attr:$from, UnitAttr:$halved);
  let results = (outs Tile_DotOperand:$tile);
  let assemblyFormat = [{
    $input `from` $from (`halved` $halved^)? attr-dict `:` type($input) `->` type($tile)
  }];
  let hasVerifier = 1;
}

def Tile_RowOp : Tile_Op<"row", [Pure]> {
  let summary = "One row of a loaded tile";
  let description = [{
    It lets a number for each column of a kernel's tiles come through a ring. On a GPU the input must come
    straight from a load.

    ```mlir
    %second = rtile.row %loaded, 1 : !rtile.tile<8x64xf32> -> !rtile.tile<1x64xf32>
    ```

    Constraints:
    - (C1) The input has that row, and 8 columns or more of f32 or f64. The result has one row of those.
  }];
  let arguments = (ins Tile_DotOperand:$input, I64Attr:$row);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = "$input `,` $row attr-dict `:` type($input) `->` qualified(type($tile))";
  let hasVerifier = 1;
}

def Tile_UnpackOp : Tile_Op<"unpack", [Pure, AttrSizedOperandSegments]> {
  let summary = "Widens a tile of codes to floats";
  let description = [{
    Codes of four bits lie two to a byte along a row, the low half first. Each code becomes
    `(code - zero) * scale`, rounded once. A tile of scales or of zeros has a column for each `run`
    codes of a row, or one for all. Zeros are integers from 0 to 16. With `from`, the result has
    only some of each row's values, from that one on. On a GPU, the codes must
    come straight from a load.

    With `dealt`, the values of each 32 come in the order in which a GPU widens them fastest: column
    `8p + 2t + e` has value `8t + 4e + p`, for `p` and `t` below 4. A dot gives the same sums if the
    terms of its other operand have that order too.

    ```mlir
    %w = rtile.unpack e2m1 %codes scales(%s : !rtile.tile<64x8xbf16>) run 32
        : !rtile.tile<64x128xi8> -> !rtile.tile<64x256xbf16>
    ```

    Constraints:
    - (C1) The codes are bytes, and the result has a float for each code. Neither extent is 1.
      With `from`, that and the result's columns are multiples of 32, and the codes cover them.
    - (C2) `scales` holds f32 or the result's type. `zeros` holds the result's type, and is there
      exactly if the format is `uint4`.
    - (C3) Both have the result's rows. Unless they have one column, `run` is a multiple of 8,
      and they have a column for each run, and perhaps more.
    - (C4) With `dealt`, the format has four bits, `from` and the result's columns are multiples of 64,
      and `run` is a multiple of 32.
  }];
  let arguments = (ins Tile_FormatAttr:$format, Tile_DotOperand:$codes,
                       Optional<Tile_TileType>:$scales, Optional<Tile_TileType>:$zeros,
                       OptionalAttr<I64Attr>:$run, OptionalAttr<I64Attr>:$from, UnitAttr:$dealt);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    `` $format $codes (`scales` `(` $scales^ `:` qualified(type($scales)) `)`)?
    (`zeros` `(` $zeros^ `:` qualified(type($zeros)) `)`)? (`run` $run^)? (`from` $from^)?
    (`dealt` $dealt^)? attr-dict `:` type($codes) `->` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_PackOp : Tile_Op<"pack", [Pure]> {
  let summary = "Rounds a tile of f32 to the nearest codes";
  let description = [{
    Ties go to the even code, and larger numbers to the largest. NaN stays NaN, or is 0 in `int8`.

    Constraints:
    - (C1) The format has 8 bits. The input holds f32, and the result as many bytes.
  }];
  let arguments = (ins Tile_FormatAttr:$format, Tile_TileType:$input);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    `` $format $input attr-dict `:` qualified(type($input)) `->` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_DotOp : Tile_Op<"dot", [Pure]> {
  let summary = "A matrix product, accumulated in f32 or f64";
  let description = [{
    Gives `a * b`, plus `init` if given. `transposed` after `b` transposes it first,
    and so does `transposed_a` before `a`, which on a GPU must then come from a load.

    A GPU's tensor cores round f32 to 11 bits. So there each f32 factor is split into a high and
    a low part, and three products of parts give each term about 21 bits.

    Bytes are E4M3 codes. Of the GPUs only sm_90a multiplies them, and its sums then keep about
    14 bits. It needs either `transposed`, or a computed `a` and a loaded `b` of 128
    rows that is not transposed.

    Constraints:
    - (C1) `a` and `b` hold one float type or bytes, and the result holds f32, or f64 if they do.
    - (C2) The shapes, once transposed, are `MxK`, `KxN` and `MxN`, with no extent of 1.
    - (C3) `init` has the type of the result.
  }];
  let arguments = (ins Tile_DotOperand:$a, Tile_DotOperand:$b, Optional<Tile_TileType>:$init,
                       UnitAttr:$transposed, UnitAttr:$transposed_a);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    (`transposed_a` $transposed_a^)? $a `,` $b (`transposed` $transposed^)? (`into` $init^)?
    attr-dict `:` type($a) `,` type($b)
    `->` custom<Accumulator>(ref($init), type($init), type($tile))
  }];
  let hasVerifier = 1;
}

// The ops in which a kernel is written.
include "mlir/IR/SymbolInterfaces.td"
include "raddle/Dialect/Tile/IR/Base.td"

def Tile_KernelOp : Tile_Op<"kernel",
    [IsolatedFromAbove, Symbol, SingleBlock, NoTerminator, HasParent<"::mlir::ModuleOp">]> {
  let summary = "A function that runs on the target";
  let description = [{
    ```mlir
    rtile.kernel @fill(%out: !rtile.view<?x64xf32>, %x: f32) schedule <stages = 3> {
      rtile.for_work %item { ... }
    }
    ```

    Constraints:
    - (C1) Arguments are views, `i32`, `i64`, `f32` or `f64`.
    - (C2) The body, or each of its roles, has one `rtile.for_work`, which holds
      every op on tiles.
    - (C3) Other dialects' ops are `scf.if`, `arith` ops but `remf` and those
      with a rounding mode, and `math`'s `absf`, `ceil`, `ctpop`, `erf`, `exp`, `exp2`,
      `floor`, `fma`, `log`, `log2`, `sqrt` and `tanh`. On a GPU, an `arith.divf` of f32 may be
      2 ulp off, unless it has the attribute `rtile.exact`.
    - (C4) Scalars are `i1`, `i32`, `i64`, `f16`, `bf16`, `f32` or `f64`, and only they
      and tiles pass through `scf.if` and `rtile.stream`.
  }];
  let arguments = (ins SymbolNameAttr:$sym_name, OptionalAttr<Tile_ScheduleAttr>:$schedule);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "$sym_name `` custom<KernelBody>($schedule, $region) attr-dict";
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ScheduleAttr getScheduleOrDefault();
  }];
}

def Tile_ForWorkOp : Tile_Op<"for_work", [SingleBlock, NoTerminator]> {
  let summary = "Runs its body once for each work item of the launch";
  let description = [{
    Items are numbered from 0 and run in parallel, so none may read what another
    writes. Low numbers start first: give them the heaviest work.

    With `queue(%q : !rtile.view<?xi32>)`, an earlier launch says how many of the
    items exist: `q[0]`. It must also have set `q[1]` to 0, for a GPU's blocks to
    claim items from. If `q` has fewer than two elements, all items exist.

    Constraints:
    - (C1) The body has one argument, an `i32`.
    - (C2) A queue is an argument with one axis of `i32`.
  }];
  let arguments = (ins Optional<Tile_ViewType>:$queue);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "custom<WorkBody>($queue, type($queue), $region) attr-dict";
  let hasVerifier = 1;
}

def Tile_StreamOp : Tile_Op<"stream", [SingleBlockImplicitTerminator<"YieldOp">,
                                       RecursiveMemoryEffects]> {
  let summary = "A loop whose loads may run ahead of its arithmetic";
  let description = [{
    Runs `steps` times, or not at all if that is not positive.

    ```mlir
    %sum = rtile.stream %step to %steps carry (%acc = %zero) -> (!rtile.tile<64x64xf32>) {
      ...
      rtile.yield %next : !rtile.tile<64x64xf32>
    }
    ```

    Constraints:
    - (C1) The initial, carried, yielded and resulting values have the same types.
  }];
  let arguments = (ins I32:$steps, Variadic<AnyType>:$inits);
  let results = (outs Variadic<AnyType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
  let extraClassDeclaration = [{
    ::mlir::BlockArgument getStep() { return getBody()->getArgument(0); }
    ::mlir::Block::BlockArgListType getCarried() { return getBody()->getArguments().drop_front(); }
    ::mlir::OperandRange getYielded() { return getBody()->getTerminator()->getOperands(); }
  }];
}

def Tile_ScanOp : Tile_Op<"scan", [SingleBlockImplicitTerminator<"YieldOp">,
                                   RecursiveMemoryEffects]> {
  let summary = "A loop over scalars, whose steps may run side by side";
  let description = [{
    Steps learn of each other through `rtile.prefix` alone. The results are what
    the last step yields, or 0 if `steps` is not positive. On a GPU, a kernel with
    both dots and a scan cannot claim its items.

    ```mlir
    %total = rtile.scan %i to %steps -> (i64) {
      %length = rtile.read %lengths[%i] : !rtile.view<?xi64>
      %before = rtile.prefix sum %length : i64
      rtile.write %before, %offsets[%i] : !rtile.view<?xi64>
      %end = arith.addi %before, %length : i64
      rtile.yield %end : i64
    }
    ```

    Constraints:
    - (C1) The body takes an `i32`, and yields the results: `i32`, `i64` or `f32`.
    - (C2) The body holds no op on tiles, and no scan.
  }];
  let arguments = (ins I32:$steps);
  let results = (outs Variadic<AnyType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let hasCustomAssemblyFormat = 1;
  let hasRegionVerifier = 1;
}

def Tile_PrefixOp : Tile_Op<"prefix", [HasParent<"ScanOp">, SameOperandsAndResultType]> {
  let summary = "Joins 0 and the values that its operand had in a scan's earlier steps";
  let description = "Each target adds floats in a fixed order of its own.";
  let arguments = (ins EnumAttr<Tile_Dialect, Tile_Combiner, "combiner">:$combiner,
                       AnyTypeOf<[I32, I64, F32]>:$value);
  let results = (outs AnyTypeOf<[I32, I64, F32]>:$before);
  let assemblyFormat = "`` $combiner $value attr-dict `:` type($value)";
}

def Tile_YieldOp : Tile_Op<"yield", [Pure, Terminator,
                                     ParentOneOf<["StreamOp", "ScanOp", "MapOp", "LeadOp"]>]> {
  let summary = "Ends a step of a loop, or gives an element of a map or the results of a lead";
  let arguments = (ins Variadic<AnyType>:$values);
  let builders = [OpBuilder<(ins), [{ build($_builder, $_state, ::mlir::ValueRange()); }]>];
  let assemblyFormat = "attr-dict ($values^ `:` type($values))?";
}

def Tile_DimOp : Tile_Op<"dim", [Pure]> {
  let summary = "The size of one axis of a view, which is at most 2^29";
  let description = [{
    Constraints:
    - (C1) The view has that axis.
  }];
  let arguments = (ins Tile_ViewType:$view, I64Attr:$axis);
  let results = (outs I32:$size);
  let assemblyFormat = "$view `,` $axis attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
  let hasFolder = 1;
}

def Tile_ReadOp : Tile_Op<"read", [TypesMatchWith<"the result is an element of the view",
    "view", "value", "::llvm::cast<ViewType>($_self).getScalarType()">]> {
  let summary = "Reads one scalar, or 0 outside the view";
  let description = [{
    A byte becomes an i32 from 0 to 255.

    Constraints:
    - (C1) There is one index for each axis.
  }];
  let arguments = (ins Arg<Tile_ViewType, "", [MemRead]>:$view, Variadic<I32>:$indices);
  let results = (outs AnyType:$value);
  let assemblyFormat = "$view `[` $indices `]` attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_WriteOp : Tile_Op<"write", [Tile_InConsumers, TypesMatchWith<"the value is an element of the view",
    "view", "value", "::llvm::cast<ViewType>($_self).getScalarType()">]> {
  let summary = "Writes one scalar, unless it lies outside the view";
  let description = [{
    A view of bytes takes the low bits of an i32.

    Constraints:
    - (C1) There is one index for each axis.
  }];
  let arguments = (ins AnyType:$value, Arg<Tile_ViewType, "", [MemWrite]>:$view,
                       Variadic<I32>:$indices);
  let assemblyFormat = "$value `,` $view `[` $indices `]` attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_LocalOp : Tile_Op<"local", [HasParent<"ForWorkOp">]> {
  let summary = "An array that only its work item sees, and that at first holds anything";
  let description = [{
    What one scan writes there, later ops can read. On a GPU it lies in shared memory, and the
    kernel's scans run 512 steps side by side. Such a kernel cannot have tiles.

    ```mlir
    %counts = rtile.local : !rtile.view<2048xi32>
    ```

    Constraints:
    - (C1) It has one static axis of 1 to 16,384 `i32`.
    - (C2) It is used by `rtile.read` outside maps, and by `rtile.write` and `rtile.update` within scans.
  }];
  let results = (outs Res<Tile_ViewType, "", [MemAlloc]>:$view);
  let assemblyFormat = "attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_UpdateOp : Tile_Op<"update", [Tile_InConsumers]> {
  let summary = "Adds to an element of a local array, or sets some of its bits";
  let description = [{
    Any steps of a scan may update the same element, and do so in any order. The result is what
    the element held before. An index outside the array changes nothing, and gives 0.

    ```mlir
    %before = rtile.update add %one, %counts[%bin] : !rtile.view<2048xi32>
    ```

    Constraints:
    - (C1) The view is an `rtile.local`.
  }];
  let arguments = (ins EnumAttr<Tile_Dialect, Tile_Update, "update">:$kind, I32:$value,
                       Arg<Tile_ViewType, "", [MemRead, MemWrite]>:$view, I32:$index);
  let results = (outs I32:$before);
  let assemblyFormat = "`` $kind $value `,` $view `[` $index `]` attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_PrefetchOp : Tile_Op<"prefetch", [MemoryEffects<[MemWrite]>]> {
  let summary = "Says that some whole rows of a view will be read soon";
  let description = [{
    They are `rows` rows from the element at the indices on. It changes no result. On sm_90a the
    producer, which runs ahead of the consumers, brings them to the L2 if they lie close together.

    ```mlir
    rtile.prefetch %scales[%expert, %column, %c0] rows 128 : !rtile.view<8x512x64xi8>
    ```

    Constraints:
    - (C1) There is one index for each axis.
    - (C2) `rows` is from 1 to 1,024, and the view is no `rtile.rows`.
  }];
  let arguments = (ins Arg<Tile_ViewType, "", [MemRead]>:$view, Variadic<I32>:$indices,
                       I64Attr:$rows);
  let assemblyFormat = "$view `[` $indices `]` `rows` $rows attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_FaultOp : Tile_Op<"fault"> {
  let summary = "Records bad data in the call's status word, if a condition holds";
  let description = [{
    The kernel goes on, so it must still do no harm. The word keeps its first fault.
  }];
  let arguments = (ins EnumAttr<Tile_Dialect, Tile_Fault, "fault">:$kind, I32:$sequence,
                       I1:$condition);
  let assemblyFormat = "`` $kind `in` $sequence `if` $condition attr-dict";
}

def Tile_RowsOp : Tile_Op<"rows", [Tile_MakesView, AttrSizedOperandSegments]> {
  let summary = "A view of some rows of one matrix of a view";
  let description = [{
    The indices choose the matrix. Its rows keep their numbers, and those before
    `begin` or from `end` on are outside the result: loads never read them.

    - With `fold n`, `n` matrices from the last index on take turns: row `r` is
      row `r / n` of matrix `r % n`.
    - With `pages`, the view's first axis counts pages of `n` rows, and the first
      index chooses a row of the table instead. Row `r` is row `r % n` of page
      `table[index, r / n]`. A page that the view lacks is outside the result, and
      reading it is a `page` fault, unless the table may have `gaps`. Pages of one
      row make a gather.
    - With `slots` too, row `r` is the row that `e = table[index, r]` names. If the other indices
      choose a matrix, that is its row `e`. If they leave out the first axis, it is row `e % n` of
      page `e / n`.

    ```mlir
    %keys = rtile.rows %pool[%sequence, %head] from %start to %length
        pages(%table : !rtile.view<?x?xi32>) : !rtile.view<?x8x16x64xf16> -> !rtile.view<?x64xf16>
    ```

    Constraints:
    - (C1) There is one index for each axis but the last two, and at least one. With `slots`
      there may be one more.
    - (C2) The result has dynamic rows, and the view's columns and type.
    - (C3) `fold` is from 1 to 2^29, and excludes `pages`.
    - (C4) A table is an argument with two axes of integers, and pages have a static
      size that is not 0. Only a table can have `gaps` or `slots`.
  }];
  let arguments = (ins Tile_ViewType:$view, Variadic<I32>:$indices, I32:$begin, I32:$end,
                       Optional<Tile_ViewType>:$table, OptionalAttr<I64Attr>:$fold,
                       UnitAttr:$gaps, UnitAttr:$slots);
  let results = (outs Tile_ViewType:$matrix);
  let assemblyFormat = [{
    $view `[` $indices `]` `from` $begin `to` $end (`fold` $fold^)?
    (`pages` `(` $table^ `:` qualified(type($table)) `)`)? (`gaps` $gaps^)? (`slots` $slots^)? attr-dict
    `:` qualified(type($view)) `->` qualified(type($matrix))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = Tile_viewSource # [{
    /// The rows that one entry of the table stands for.
    int64_t getPageSize() { return getSlots() ? 1 : getMatrixRows(); }
    int64_t getMatrixRows() { return getView().getType().getShape().drop_back().back(); }
    /// Whether the table chooses along the view's first axis.
    bool hasPages() { return getTable() && std::ssize(getIndices()) == getView().getType().getRank() - 2; }
  }];
}

def Tile_SliceOp : Tile_Op<"slice", [Tile_MakesView]> {
  let summary = "A view of evenly spaced indices along one axis";
  let description = [{
    Index `i` of the result is index `begin + i * step` of the view, for those
    below `end`. The result is empty if `begin` is negative or `step` is below 1.
    On a GPU, a tile from a slice cannot be the second operand of a dot. A host function's
    slice must have a contiguous last axis.

    ```mlir
    %odd = rtile.slice %x, 1 from %one to %n step %two : !rtile.view<?x64xf16> -> !rtile.view<?x?xf16>
    ```

    Constraints:
    - (C1) The view has that axis.
    - (C2) The result is dynamic along it, and has no strides in its type.
    - (C3) The view is no `rtile.rows`.
  }];
  let arguments = (ins Tile_ViewType:$view, I64Attr:$axis, I32:$begin, I32:$end, I32:$step);
  let results = (outs Tile_ViewType:$slice);
  let assemblyFormat = [{
    $view `,` $axis `from` $begin `to` $end `step` $step attr-dict
    `:` qualified(type($view)) `->` qualified(type($slice))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = Tile_viewSource;
}

def Tile_LoadOp : Tile_Op<"load"> {
  let summary = "Reads a tile, with 0 wherever it lies outside the view";
  let description = [{
    The indices place the tile's first element. Its columns run along the view's
    last axis, and its rows along the one before. With `column`, a tile of one
    column runs along the last axis instead. With `transposed`, the tile is the
    transpose of the one that would be loaded with its extents swapped. With `ahead`, a GPU
    copies the tile to shared memory ahead of its use, as it does for a dot's operands.

    Constraints:
    - (C1) There is one index for each axis.
    - (C2) The tile and the view hold the same type.
    - (C3) With `column` the tile has one column, and the view is no `rtile.rows`.
      Without it, a tile of several rows needs a view of several axes.
    - (C4) With `transposed`, neither extent is 1.
    - (C5) With `ahead`, neither extent is 1, the tile is not transposed, and the view is not
      made from an `rtile.slice`.
  }];
  let arguments = (ins Arg<Tile_ViewType, "", [MemRead]>:$view, Variadic<I32>:$indices,
                       UnitAttr:$column, UnitAttr:$transposed, UnitAttr:$ahead);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    $view `[` $indices `]` (`column` $column^)? (`transposed` $transposed^)? (`ahead` $ahead^)?
    attr-dict `:` qualified(type($view)) `->` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

def Tile_StoreOp : Tile_Op<"store"> {
  let summary = "Writes the part of a tile that lies inside the view";
  let description = [{
    The tile is placed as `rtile.load` places it. A launch's stores have no order,
    even within one work item, so they must not overlap.

    Constraints:
    - (C1) There is one index for each axis.
    - (C2) The tile and the view hold the same type, which is not i1, or f32 and f64.
    - (C3) With `column` the tile has one column, and the view is no `rtile.rows`.
      Without it, a tile of several rows needs a view of several axes.
    - (C4) With `transposed`, neither extent is 1.
  }];
  let arguments = (ins Tile_TileType:$tile, Arg<Tile_ViewType, "", [MemWrite]>:$view,
                       Variadic<I32>:$indices, UnitAttr:$column, UnitAttr:$transposed);
  let assemblyFormat = [{
    $tile `,` $view `[` $indices `]` (`column` $column^)? (`transposed` $transposed^)? attr-dict
    `:` qualified(type($tile)) `->` qualified(type($view))
  }];
  let hasVerifier = 1;
}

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

def Tile_DotOperand : AnyTypeOf<[Tile_TileType, Tile_StageType]>;

def Tile_HalfOp : Tile_Op<"half", [Pure, Tile_InConsumers]> {
  let summary = "Which half of its work item this is: 0 or 1";
  let description = [{
    A kernel with this op, an `rtile.lead` or a `halved` `rtile.columns` runs each item twice, once for
    each half. The halves must store to different places. On sm_90a they are two consumers, each
    with all 64 rows of every tile, and read the same stages. So there no branch, loop, view or
    dot's load may depend on the half. sm_80 has no halves.
  }];
  let results = (outs I32:$half);
  let assemblyFormat = "attr-dict";
}

def Tile_LeadOp : Tile_Op<"lead", [SingleBlockImplicitTerminator<"YieldOp">, NoRegionArguments,
                                   RecursiveMemoryEffects, Tile_InConsumers]> {
  let summary = "Work that is the same in both halves of an item, so that one can do it for both";
  let description = [{
    On sm_90a the first half runs the body, and hands the second those results that are used
    outside other leads. The body's dots must take tiles that were loaded before it.

    ```mlir
    %weights = rtile.lead -> (!rtile.tile<64x64xbf16>) {
      ...
      rtile.yield %rounded : !rtile.tile<64x64xbf16>
    }
    ```

    Constraints:
    - (C1) The body yields the results, which are tiles of f16, bf16 or f32.
    - (C2) It holds no lead, store or write, and nothing in it depends on the half.
  }];
  let results = (outs Variadic<Tile_TileType>:$results);
  let regions = (region SizedRegion<1>:$region);
  let assemblyFormat = "`->` `(` qualified(type($results)) `)` $region attr-dict";
  let hasRegionVerifier = 1;
}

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

// A kernel, its control flow, and its accesses to memory.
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

    Two attributes let launches overlap on sm_90a. A kernel with `rtile.follows` does not wait for the launch
    just before it, which must be of a kernel with `rtile.leads`. It takes whatever multiprocessors that one
    leaves, and neither may touch what the other writes, except after an `rtile.await`. Both wait for earlier
    launches, and later ones wait for both.

    `rtile.brief` says that the kernel's launches often take only microseconds, and that its queue is then empty.
    On sm_90a such a kernel gets more code for a quicker start. Its results are the same.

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
    claim items from, and they leave it 0 again. If `q` has fewer than two elements, all items exist.
    If it has a third, that many blocks of a kernel with `rtile.leads` do all the work.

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
    the last step yields, or 0 if `steps` is not positive.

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
    ParentOneOf<["StreamOp", "ScanOp", "MapOp", "LeadOp", "ReviseOp"]>]> {
  let summary = "Ends a step of a loop, or gives an element of a map or the results of a body";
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
    In a GPU's kernel without a producer, the steps of a scan do so for themselves.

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

def Tile_SignalOp : Tile_Op<"signal", [Tile_InConsumers]> {
  let summary = "Adds to a count, after all of the work item's earlier stores";
  let description = [{
    Any items may add to the same element. An index outside the view changes nothing. If a GPU's producer has
    the op too, the consumers' only tells its copiers that the stores have been made, and those add.

    ```mlir
    rtile.signal %stored, %counts[%expert] : !rtile.view<32xi32>
    ```

    Constraints:
    - (C1) The view is an argument with one axis of `i32`, and the op is in a work item, but in no
      map, scan or lead.
  }];
  let arguments = (ins I32:$amount, Arg<Tile_ViewType, "", [MemWrite]>:$view, I32:$index);
  let assemblyFormat = "$amount `,` $view `[` $index `]` attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_AwaitOp : Tile_Op<"await", [MemoryEffects<[MemWrite]>]> {
  let summary = "Waits until the launch before has brought a count to an amount";
  let description = [{
    The item's later loads for dots then see what was stored before each `rtile.signal` to that count.
    An index outside the view waits for nothing. A count that stops at another amount leaves a GPU waiting
    for ever. Where the CPU runs a GPU's schedule, it fills the item's stages with NaN instead.

    ```mlir
    rtile.await %wanted, %counts[%expert] : !rtile.view<32xi32>
    ```

    Constraints:
    - (C1) As for `rtile.signal`.
  }];
  let arguments = (ins I32:$amount, Arg<Tile_ViewType, "", [MemRead]>:$view, I32:$index);
  let assemblyFormat = "$amount `,` $view `[` $index `]` attr-dict `:` qualified(type($view))";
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

def Tile_AccumulateOp : Tile_Op<"accumulate", [AttrSizedOperandSegments]> {
  let summary = "Adds a tile to a sum in memory, which many work items share";
  let description = [{
    Each row of `sums` is one sum, whose elements lie in an order of the target's own. A later launch reads it with
    `rtile.collect`. An index outside the view changes nothing.

    Without a turn, tiles are added in any order, to a sum that must start as zeros. With one, the op waits until
    `counts[index]` is `turn`, and afterwards adds 1 to that count. Turn 0 replaces the sum, so only the counts must
    start as zeros. Every earlier turn must belong to the same work item or to a lower one, or else the kernel
    waits for ever.

    ```mlir
    rtile.accumulate %tile to %sums[%i] turn %t of %counts : !rtile.view<?xi32>
        : !rtile.tile<128x64xf32> -> !rtile.view<?x8192xf32>
    ```

    Of the GPUs only sm_90a has it. There `-rtile-build-rings` stashes the tile, and gives this op the ring in its
    place. The copiers then add each stage, so the consumers do not wait for their turn.

    Constraints:
    - (C1) The tile holds f32, in 16 rows and 8 columns or more. `sums` is an argument with a row of as many f32
      for each sum, and every launch gives it an `rtile.scratch`.
    - (C2) The counts are an argument with one axis of `i32`. They come with a turn, and with a queue for the kernel's work.
  }];
  let arguments = (ins AnyTypeOf<[Tile_TileType, Tile_RingType]>:$source,
                       Arg<Tile_ViewType, "", [MemWrite]>:$sums, I32:$index, Optional<I32>:$turn,
                       Arg<Optional<Tile_ViewType>, "", [MemWrite]>:$counts);
  let assemblyFormat = [{
    $source `to` $sums `[` $index `]` (`turn` $turn^ `of` $counts `:` qualified(type($counts)))? attr-dict
    `:` type($source) `->` qualified(type($sums))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = [{
    TileType getTileType();
  }];
}

def Tile_CollectOp : Tile_Op<"collect"> {
  let summary = "Reads a sum that an earlier launch made with `rtile.accumulate`";
  let description = [{
    The result must have the type of the tiles that were added. It is 0 for an index outside the view.

    Constraints:
    - (C1) As for `rtile.accumulate`.
  }];
  let arguments = (ins Arg<Tile_ViewType, "", [MemRead]>:$sums, I32:$index);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    $sums `[` $index `]` attr-dict `:` qualified(type($sums)) `->` qualified(type($tile))
  }];
  let hasVerifier = 1;
}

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

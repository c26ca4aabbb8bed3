// The ops that the scheduling passes add to a kernel.
include "raddle/Dialect/Tile/IR/Base.td"

def Tile_RingOp : Tile_Op<"ring", [HasParent<"KernelOp">]> {
  let summary = "Declares a ring, at first empty";
  let description = [{
    `rtile.ring at 16384 : ...` gives its first stage's offset in shared memory, in bytes.
  }];
  let arguments = (ins OptionalAttr<I64Attr>:$offset);
  let results = (outs Res<Tile_RingType, "", [MemAlloc]>:$ring);
  let assemblyFormat = "(`at` $offset^)? attr-dict `:` qualified(type($ring))";
  let builders = [OpBuilder<(ins "::mlir::Type":$ring), [{
    build($_builder, $_state, ring, ::mlir::IntegerAttr());
  }]>];
}

def Tile_PushOp : Tile_Op<"push"> {
  let summary = "Waits until a ring's next stage is free, and starts a load into it";
  let description = [{
    `by` says who copies the tile:

    - `tma`: the copy engine. The copiers step in for an address or a stride that is no
      multiple of 16 bytes, and for a tile that an `rtile.rows` cuts short.
    - `copiers`: the three warps beside the producer's.
    - `consumers`: the consumers themselves, with `cp.async`.

    Constraints:
    - (C1) There is one index for each axis.
    - (C2) The ring's tiles and the view hold the same type.
    - (C3) A tile of several rows needs a view of several axes.
    - (C4) The view is not made from an `rtile.slice`.
  }];
  let arguments = (ins Arg<Tile_ViewType, "", [MemRead]>:$view, Variadic<I32>:$indices,
                       Arg<Tile_RingType, "", [MemWrite]>:$ring,
                       OptionalAttr<EnumAttr<Tile_Dialect, Tile_Copier, "copier">>:$by);
  let assemblyFormat = [{
    $view `[` $indices `]` `to` $ring (`by` `` $by^)? attr-dict
    `:` qualified(type($view)) `->` qualified(type($ring))
  }];
  let builders = [OpBuilder<(ins "::mlir::Value":$view, "::mlir::ValueRange":$indices,
                                 "::mlir::Value":$ring), [{
    build($_builder, $_state, view, indices, ring, CopierAttr());
  }]>];
  let hasVerifier = 1;
}

def Tile_StashOp : Tile_Op<"stash", [TypesMatchWith<"the operand is the ring's tile",
    "ring", "tile", "::llvm::cast<RingType>($_self).getTile()">]> {
  let summary = "Waits until a ring's next stage is free, and fills it from registers";
  let description = "The stage is full once every consumer has stored its rows.";
  let arguments = (ins Tile_TileType:$tile, Arg<Tile_RingType, "", [MemWrite]>:$ring);
  let assemblyFormat = "$tile `to` $ring attr-dict `:` qualified(type($ring))";
}

def Tile_RelayOp : Tile_Op<"relay"> {
  let summary = "Has the copiers move one ring's next stage into another's";
  let description = [{
    With a format, they widen its codes as `rtile.unpack` does. Without one, they turn a tile of
    bytes into the order in which wgmma needs a second operand that is not transposed. They
    release the first stage themselves.

    Constraints:
    - (C1) The rings' tiles have one shape, and the first holds bytes. The second holds f16 or bf16
      if there is a format, which has 8 bits, and else bytes in 128 rows.
  }];
  let arguments = (ins OptionalAttr<Tile_FormatAttr>:$format,
                       Arg<Tile_RingType, "", [MemRead, MemWrite]>:$from,
                       Arg<Tile_RingType, "", [MemWrite]>:$ring);
  let assemblyFormat = [{
    $from `to` $ring (`as` `` $format^)? attr-dict
    `:` qualified(type($from)) `->` qualified(type($ring))
  }];
  let hasVerifier = 1;
}

def Tile_AcquireOp : Tile_Op<"acquire", [TypesMatchWith<"the result is a stage of the ring",
    "ring", "stage", "StageType::get($_ctxt, ::llvm::cast<RingType>($_self).getTile())">]> {
  let summary = "Waits until a ring's next stage is loaded";
  let arguments = (ins Arg<Tile_RingType, "", [MemRead, MemWrite]>:$ring);
  let results = (outs Tile_StageType:$stage);
  let assemblyFormat = "$ring attr-dict `:` qualified(type($ring))";
}

def Tile_FetchOp : Tile_Op<"fetch", [TypesMatchWith<"the result is the stage's tile",
    "stage", "tile", "::llvm::cast<StageType>($_self).getTile()">]> {
  let summary = "Copies a stage from shared memory to registers";
  let arguments = (ins Arg<Tile_StageType, "", [MemRead]>:$stage);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = "$stage attr-dict `:` qualified(type($stage))";
}

def Tile_ReleaseOp : Tile_Op<"release"> {
  let summary = "Gives a stage back; it is free when every consumer has done so";
  let arguments = (ins Arg<Tile_StageType, "", [MemWrite]>:$stage);
  let assemblyFormat = "$stage attr-dict `:` qualified(type($stage))";
}

def Tile_StartDotOp : Tile_Op<"start_dot"> {
  let summary = "Starts an `rtile.dot`, which reads its stages until it is waited for";
  let description = [{
    Constraints:
    - (C1) The types are those of `rtile.dot`.
    - (C2) The shapes are those of `rtile.dot`.
    - (C3) `init` has the type of the finished result.
    - (C4) The result has one use, an `rtile.wait` in the same block.
  }];
  let arguments = (ins AnyTypeOf<[Tile_TileType, Tile_StageType]>:$a, Tile_StageType:$b,
                       Optional<Tile_TileType>:$init, UnitAttr:$transposed, UnitAttr:$transposed_a);
  let results = (outs Tile_PendingType:$pending);
  let assemblyFormat = [{
    (`transposed_a` $transposed_a^)? $a `,` $b (`transposed` $transposed^)? (`into` $init^)?
    attr-dict `:` type($a) `,` qualified(type($b))
    `->` custom<Accumulator>(ref($init), type($init), type($pending))
  }];
  let hasVerifier = 1;
}

def Tile_WaitOp : Tile_Op<"wait", [TypesMatchWith<"the result is the dot's tile",
    "pending", "tile", "::llvm::cast<PendingType>($_self).getTile()">]> {
  let summary = "Waits for a dot, and for all that started before it";
  let description = [{
    With `after`, the wait does not begin until that tile has been computed.
  }];
  let arguments = (ins Tile_PendingType:$pending, Optional<Tile_TileType>:$after);
  let results = (outs Tile_TileType:$tile);
  let assemblyFormat = [{
    $pending (`after` `(` $after^ `:` qualified(type($after)) `)`)? attr-dict
    `:` qualified(type($pending))
  }];
}

def Tile_SendOp : Tile_Op<"send"> {
  let summary = "Hands integers to the consumers; at most two sets wait for them";
  let description = [{
    Constraints:
    - (C1) A kernel has at most one, in its producer, and then its consumers have one
      `rtile.receive` of the same types.
  }];
  let arguments = (ins Variadic<AnyTypeOf<[I1, I32, I64]>>:$values);
  let assemblyFormat = "$values attr-dict `:` type($values)";
  let hasVerifier = 1;
}

def Tile_ReceiveOp : Tile_Op<"receive"> {
  let summary = "Waits for the producer's next `rtile.send`, and gives its values";
  let description = [{
    Constraints:
    - (C1) It is the one that (C1) of `rtile.send` asks for.
  }];
  let results = (outs Variadic<AnyType>:$values);
  let assemblyFormat = "attr-dict `:` type($values)";
  let hasVerifier = 1;
}

def Tile_TakeTurnOp : Tile_Op<"take_turn", [Tile_InConsumers]> {
  let summary = "Waits until this consumer has the turn; the first starts with it";
  let assemblyFormat = "attr-dict";
}

def Tile_PassTurnOp : Tile_Op<"pass_turn", [Tile_InConsumers]> {
  let summary = "Hands the turn to the next consumer";
  let assemblyFormat = "attr-dict";
}

class Tile_RoleOp<string mnemonic> : Tile_Op<mnemonic,
    [HasParent<"KernelOp">, SingleBlock, NoTerminator, NoRegionArguments]> {
  let regions = (region SizedRegion<1>:$region);
}

def Tile_ProducerOp : Tile_RoleOp<"producer"> {
  let summary = "The role that fills the rings, beside the consumers";
  let description = [{
    `-rtile-allocate` gives each role its `threads`, and the `registers` of each thread. A producer
    of 256 threads has a second warpgroup, the wideners, which do the relays into one ring.
  }];
  let arguments = (ins OptionalAttr<I64Attr>:$threads, OptionalAttr<I64Attr>:$registers);
  let assemblyFormat = "(`threads` $threads^)? (`registers` $registers^)? $region attr-dict";
  let builders = [OpBuilder<(ins), [{ $_state.addRegion(); }]>];
}

def Tile_ConsumersOp : Tile_RoleOp<"consumers"> {
  let summary = "The role that computes, in `count` copies that share each tile's rows";
  let description = [{
    In a kernel with halves there are two, and each has all rows.

    Constraints:
    - (C1) `count` is from 1 to 3.
  }];
  let arguments = (ins I64Attr:$count, OptionalAttr<I64Attr>:$threads,
                       OptionalAttr<I64Attr>:$registers);
  let assemblyFormat = "$count (`threads` $threads^)? (`registers` $registers^)? $region attr-dict";
  let builders = [OpBuilder<(ins "uint64_t":$count), [{
    build($_builder, $_state, count, ::mlir::IntegerAttr(), ::mlir::IntegerAttr());
  }]>];
  let hasVerifier = 1;
}

// The ops of host functions.
include "mlir/IR/SymbolInterfaces.td"
include "raddle/Dialect/Tile/IR/Base.td"

def Tile_RequireOp : Tile_HostOp<"require"> {
  let summary = "Refuses the call, before any launch, unless a condition holds";
  let description = [{
    Each `{}` in the message stands for the next of `values`.

    Constraints:
    - (C1) The message has one `{}` for each value.
  }];
  let arguments = (ins I1:$condition, StrAttr:$message, Variadic<I64>:$values);
  let assemblyFormat = "$condition `,` $message (`(` $values^ `)`)? attr-dict";
  let hasVerifier = 1;
}

def Tile_ScratchOp : Tile_HostOp<"scratch"> {
  let summary = "A contiguous array in the caller's workspace";
  let description = [{
    It holds anything, unless it is `zeroed`. An `aligned` one starts at a multiple of
    256 bytes within the workspace, so that its rows need not straddle cache lines.

    Constraints:
    - (C1) There is one size for each dynamic axis.
    - (C2) The type has no strides.
  }];
  let arguments = (ins Variadic<I32>:$sizes, UnitAttr:$zeroed, UnitAttr:$aligned);
  let results = (outs Res<Tile_ViewType, "", [MemAlloc]>:$view);
  let assemblyFormat = [{
    `(` $sizes `)` (`zeroed` $zeroed^)? (`aligned` $aligned^)? attr-dict `:` qualified(type($view))
  }];
  let hasVerifier = 1;
}

def Tile_DataOp : Tile_HostOp<"data", [Pure]> {
  let summary = "A contiguous array that the module holds, such as a model's weights";
  let description = [{
    `bytes` has its elements in order, as they lie in memory. A GPU gets its copy at the first call there.

    Constraints:
    - (C1) The type has static sizes and no strides, and `bytes` is as long as it needs.
  }];
  let arguments = (ins SignlessIntElementsAttr<8>:$bytes);
  let results = (outs Tile_ViewType:$view);
  let assemblyFormat = "$bytes attr-dict `->` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_FreeOp : Tile_HostOp<"free"> {
  let summary = "Lets later scratch arrays take this one's place in the workspace";
  let description = [{
    An array that is never freed lasts until the end of its block.

    Constraints:
    - (C1) The array is an `rtile.scratch` of the same block.
    - (C2) No later op but `rtile.dim` uses it, or a view made from it.
  }];
  let arguments = (ins Tile_ViewType:$view);
  let assemblyFormat = "$view attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_ReshapeOp : Tile_HostOp<"reshape", [ViewLikeOpInterface]> {
  let summary = "Another view of an array, with one axis cut into several, or several joined into one";
  let description = [{
    The change begins at `axis`. `sizes` has the size of each dynamic axis that it makes. The
    call is refused unless the number of elements stays the same, and axes that are joined
    follow each other in memory.

    Constraints:
    - (C1) The other axes and the element type are the view's.
    - (C2) There is one size for each dynamic axis that is made.
    - (C3) The result has no strides in its type, or if the view is strided only `?`.
  }];
  let arguments = (ins Tile_ViewType:$view, I64Attr:$axis, Variadic<I32>:$sizes);
  let results = (outs Tile_ViewType:$reshaped);
  let assemblyFormat = [{
    $view `,` $axis `(` $sizes `)` attr-dict `:` qualified(type($view)) `->` qualified(type($reshaped))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = Tile_viewSource # [{
    /// How many axes of the view change, and how many they become.
    std::pair<int64_t, int64_t> getCounts() {
      int64_t more = getType().getRank() - getView().getType().getRank();
      return {1 - std::min<int64_t>(more, 0), 1 + std::max<int64_t>(more, 0)};
    }
  }];
}

def Tile_PermuteOp : Tile_HostOp<"permute", [Tile_MakesView]> {
  let summary = "Another view of an array, with its axes in another order";
  let description = [{
    `axes` gives the source of each axis of the result; -1 adds one of size 1.

    Constraints:
    - (C1) `axes` names each axis once.
    - (C2) The result has the shape and strides that `axes` gives, and the view's type.
  }];
  let arguments = (ins Tile_ViewType:$view, DenseI64ArrayAttr:$axes);
  let results = (outs Tile_ViewType:$permuted);
  let assemblyFormat = [{
    $view $axes attr-dict `:` qualified(type($view)) `->` qualified(type($permuted))
  }];
  let hasVerifier = 1;
  let extraClassDeclaration = Tile_viewSource;
}

def Tile_ChooseOp : Tile_HostOp<"choose", [Pure, AllTypesMatch<["first", "second", "view"]>]> {
  let summary = "The first of two arrays if a condition holds, else the second; it can only be read";
  let arguments = (ins I1:$condition, Tile_ViewType:$first, Tile_ViewType:$second);
  let results = (outs Tile_ViewType:$view);
  let assemblyFormat = "$condition `,` $first `,` $second attr-dict `:` qualified(type($view))";
}

def Tile_LaunchOp : Tile_HostOp<"launch", [DeclareOpInterfaceMethods<SymbolUserOpInterface>]> {
  let summary = "Runs a kernel over `items` work items, after earlier launches";
  let description = [{
    The call is refused if `items` is negative or over 2^30.

    Constraints:
    - (C1) `kernel` names an `rtile.kernel`.
    - (C2) The arguments have the kernel's types.
    - (C3) A view that the kernel stores to or takes as its queue is an output, an
      `rtile.written` input or scratch. It is passed once, or only as slices that do not overlap.
  }];
  let arguments = (ins FlatSymbolRefAttr:$kernel, I64:$items, Variadic<AnyType>:$arguments);
  let assemblyFormat = [{
    $kernel `(` $arguments `)` `items` $items attr-dict (`:` type($arguments)^)?
  }];
}

def Tile_AddressOp : Tile_HostOp<"address", [Pure]> {
  let summary = "The address of a view's first element";
  let arguments = (ins Tile_ViewType:$view);
  let results = (outs I64:$address);
  let assemblyFormat = "$view attr-dict `:` qualified(type($view))";
}

def Tile_StatusOp : Tile_HostOp<"status", [Pure]> {
  let summary = "The address of the call's status word, or 0; made by the lowerings";
  let results = (outs I64:$address);
  let assemblyFormat = "attr-dict";
}

def Tile_StrideOp : Tile_HostOp<"stride", [Pure]> {
  let summary = "The stride of one axis of a view, in elements";
  let description = [{
    Constraints:
    - (C1) The view has that axis.
  }];
  let arguments = (ins Tile_ViewType:$view, I64Attr:$axis);
  let results = (outs I64:$stride);
  let assemblyFormat = "$view `,` $axis attr-dict `:` qualified(type($view))";
  let hasVerifier = 1;
}

def Tile_TensorMapOp : Tile_HostOp<"tensor_map"> {
  let summary = "Describes a view to the GPU's copy engine; made by the GPU lowering";
  let description = [{
    The map copies boxes of `rows` rows of 128 bytes. `usable` is false where the
    view's address or strides rule the engine out. Whatever the view holds, the map
    counts along its last axis in units of two bytes. If it is `promoted`, the L2 cache
    fetches 256 bytes of a row at a time.
  }];
  let arguments = (ins Tile_ViewType:$view, I64Attr:$rows, UnitAttr:$promoted);
  let results = (outs AnyType:$map, I1:$usable);
  let assemblyFormat = [{
    $view `rows` $rows (`promoted` $promoted^)? attr-dict `:` qualified(type($view)) `->` type($map)
  }];
}

def Tile_MultiprocessorsOp : Tile_HostOp<"multiprocessors", [Pure]> {
  let summary = "The number of multiprocessors of the call's GPU; made by the GPU lowering";
  let results = (outs I64:$count);
  let assemblyFormat = "attr-dict";
}

def Tile_ParallelOp : Tile_HostOp<"parallel"> {
  let summary = "Calls a function for each item on the thread pool; made by the CPU lowering";
  let description = [{
    The function takes a pointer to `words`, the item, and a pointer to
    `tile_bytes` bytes that are the thread's own.
  }];
  let arguments = (ins FlatSymbolRefAttr:$callee, I64:$items, Variadic<I64>:$words,
                       I64Attr:$tile_bytes);
  let assemblyFormat = "$callee `(` $words `)` `items` $items `tile_bytes` $tile_bytes attr-dict";
}

#ifndef RADDLE_DIALECT_TILE_IR_BASE_TD
#define RADDLE_DIALECT_TILE_IR_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"
include "mlir/Interfaces/ViewLikeInterface.td"

def Tile_Dialect : Dialect {
  let name = "rtile";
  let cppNamespace = "::raddle::tile";
  let summary = "Kernels on tiles, and the host functions that launch them";
  let description = [{
    A kernel is a loop over independent work items. It moves small matrices
    (tiles) between views of memory, and computes on whole tiles. Scalars come
    from `arith` and `math`, and branches are `scf.if`. No scalar is derived
    from a tile, so every branch is uniform over a work item. An integer
    division that would trap, such as one by 0, divides by 1 instead.

    A host function is a `func.func` without results, whose arguments are views
    and `f32`, `f64`, `i32` or `i64` scalars. Its outputs come last. Each has the
    attribute `rtile.out`, which lists an `[argument, axis]` pair for each of
    its dynamic axes: the size that it must have. An `i64` argument, with axis 0,
    gives its value. What is written may overlap no other argument. These attributes of arguments say more:

    - `rtile.written`: an input that is written in place.
    - `rtile.shared = [...]`: it may overlap other shared arguments, except those
      listed.
    - `rtile.holds = f8E4M3FN`: the type that callers give for a view of bytes, if not `i8`.
    - `rtile.replaces = n`: it may be argument `n`, element for element.
    - `rtile.row_strides = [...]`: the stride of each axis whose entry is not 0 must
      be that entry times the size of the last axis but one.
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let hasConstantMaterializer = 1;
  let hasCanonicalizer = 1;
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

class Tile_Op<string mnemonic, list<Trait> traits = []> : Op<Tile_Dialect, mnemonic, traits>;

// An op that only host functions hold.
def Tile_InHost : NativeOpTrait<"InHost"> { let cppNamespace = "::raddle::tile"; }
class Tile_HostOp<string mnemonic, list<Trait> traits = []>
    : Tile_Op<mnemonic, traits # [Tile_InHost]>;

// An op that only the consumers run, though it touches no tile.
def Tile_InConsumers : NativeOpTrait<"InConsumers"> { let cppNamespace = "::raddle::tile"; }

// An op whose result is another view of the memory of its operand `view`.
def Tile_MakesView : TraitList<[Pure, ViewLikeOpInterface]>;
defvar Tile_viewSource = [{ ::mlir::Value getViewSource() { return getView(); } }];

def Tile_ViewType : TypeDef<Tile_Dialect, "View"> {
  let mnemonic = "view";
  let summary = "An array in memory";
  let description = [{
    `!rtile.view<?x8x?x64xbf16>` has 1 to 5 axes of f16, bf16, f32, f64, i32 or i64,
    or of i8 or i1, a byte each. The last axis is
    contiguous, and the other strides are run-time values.
    `!rtile.view<?x8x?x64xbf16, strides = [?, 64, 512]>` compiles some of them in,
    and a call with others is refused. One stride more, as in `[?, ?, ?, ?]`, is the
    last axis's own: such a view is read and written element by element.
  }];
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape, "::mlir::Type":$elementType,
                        ArrayRefParameter<"int64_t">:$strides);
  let assemblyFormat = "`<` custom<Shape>($shape, $elementType) `` custom<Strides>($strides) `>`";
  let builders = [TypeBuilder<(ins "::llvm::ArrayRef<int64_t>":$shape, "::mlir::Type":$element), [{
    return $_get($_ctxt, shape, element, ::llvm::ArrayRef<int64_t>());
  }]>];
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    /// In elements, or `ShapedType::kDynamic`.
    int64_t getStride(int64_t axis) const;
    bool isStrided() const { return getStride(getRank() - 1) != 1; }
    /// The view of `rtile.permute`.
    ViewType permuted(::llvm::ArrayRef<int64_t> axes) const;
    /// What `rtile.read` gives: the element's type, or an i32 for a byte.
    ::mlir::Type getScalarType() const;
    int64_t getRank() const { return static_cast<int64_t>(getShape().size()); }
    int64_t getElementBytes() const { return (getElementType().getIntOrFloatBitWidth() + 7) / 8; }
  }];
}

def Tile_TileType : TypeDef<Tile_Dialect, "Tile"> {
  let mnemonic = "tile";
  let summary = "A small matrix, as a value";
  let description = [{
    `!rtile.tile<128x64xf32>` holds f16, bf16, f32, f64, i32, i1, or bytes of codes as i8. Each
    extent is 1 or a multiple of 8 up to 1,024. On the CPU it may also have 4 rows, unless
    it is transposed.
  }];
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape, "::mlir::Type":$elementType);
  let assemblyFormat = "`<` custom<Shape>($shape, $elementType) `>`";
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    int64_t getRows() const { return getShape()[0]; }
    int64_t getColumns() const { return getShape()[1]; }
    int64_t getElementBytes() const { return (getElementType().getIntOrFloatBitWidth() + 7) / 8; }
    int64_t getBytes() const { return getRows() * getColumns() * getElementBytes(); }
  }];
}

def Tile_RingType : TypeDef<Tile_Dialect, "Ring"> {
  let mnemonic = "ring";
  let summary = "A queue of tiles in shared memory, with room for `stages` of them";
  let parameters = (ins "int64_t":$stages, Tile_TileType:$tile);
  let assemblyFormat = "`<` $stages `of` $tile `>`";
  let genVerifyDecl = 1;
}

class Tile_HolderType<string name, string typeMnemonic> : TypeDef<Tile_Dialect, name> {
  let mnemonic = typeMnemonic;
  let parameters = (ins Tile_TileType:$tile);
  let assemblyFormat = "$tile";
}

def Tile_StageType : Tile_HolderType<"Stage", "stage"> {
  let summary = "A tile in a ring, which dots and `rtile.fetch` may read until it is released";
}

def Tile_PendingType : Tile_HolderType<"Pending", "pending"> {
  let summary = "The result of a dot in flight, which only `rtile.wait` accepts";
}

def Tile_ScheduleAttr : AttrDef<Tile_Dialect, "Schedule"> {
  let mnemonic = "schedule";
  let summary = "How a GPU runs a kernel; it never changes a result";
  let description = [{
    - `stages`: the depth of the ring behind each load in an `rtile.stream`.
    - `prefetch`: other loads get two stages, so that the next item's can start.
    - `overlap`: a stream's last dot runs during the next step's other work.
    - `hold`: the wait for that dot stays below the other work. Otherwise the
      assembler may raise it, and mix that work with what follows.
    - `defer`: each dot runs during the work after it, until its result is needed or a few more have
      started. One that reads a stash and is only accumulated runs a step late. A step has one turn, for
      the dots after its first wait. It takes the place of `overlap`.
    - `turns`: consumers start their dots in rotation, so that one computes on
      registers while another has the tensor cores.
    - `stagger`: with `overlap` and no `turns`, consumers take a stream's first step one after the
      other. That starts them apart, but does not keep them so.
    - `claim`: a block that finishes takes the next item from a counter in the
      workspace; without dots, each item has a block of its own. Otherwise the items
      are dealt out in advance.
    - `once`: what the dots read is not loaded again, so the L2 drops it first.
    - `ahead`: the depth of the ring behind a load that is marked so, or that feeds an
      `rtile.unpack`; 0 is `stages`.
    - `resident`: the blocks, from 1 to 4, that share a multiprocessor's registers and shared
      memory. With several, one's start and end hide behind the others' work.

    Where the consumers load their own tiles (`-rtile-interleave-pushes`), each item has
    a block, and only `stages`, `ahead` and `resident` count.
  }];
  let parameters = (ins DefaultValuedParameter<"int64_t", "2">:$stages,
                        DefaultValuedParameter<"bool", "false">:$prefetch,
                        DefaultValuedParameter<"bool", "false">:$overlap,
                        DefaultValuedParameter<"bool", "false">:$hold,
                        DefaultValuedParameter<"bool", "false">:$turns,
                        DefaultValuedParameter<"bool", "false">:$claim,
                        DefaultValuedParameter<"bool", "false">:$once,
                        DefaultValuedParameter<"int64_t", "0">:$ahead,
                        DefaultValuedParameter<"int64_t", "1">:$resident,
                        DefaultValuedParameter<"bool", "false">:$defer,
                        DefaultValuedParameter<"bool", "false">:$stagger);
  let assemblyFormat = "`<` struct(params) `>`";
  let builders = [
    AttrBuilder<(ins "const Schedule &":$s), [{
      return $_get($_ctxt, s.stages, s.prefetch, s.overlap, s.hold, s.turns, s.claim, s.once,
                   s.ahead, s.resident, s.defer, s.stagger);
    }]>,
    AttrBuilder<(ins "int64_t":$stages, "bool":$prefetch, "bool":$overlap, "bool":$hold,
                     "bool":$turns, "bool":$claim, "bool":$once), [{
      return $_get($_ctxt, stages, prefetch, overlap, hold, turns, claim, once, 0, 1, false, false);
    }]>
  ];
  let genVerifyDecl = 1;
}

// The values are those of RaddleFault.
def Tile_Fault : I32Enum<"Fault", "what was wrong with data on the device",
    [I32EnumCase<"Length", 1, "length">, I32EnumCase<"Start", 2, "start">,
     I32EnumCase<"Page", 3, "page">, I32EnumCase<"QueryOffsets", 4, "q_offsets">,
     I32EnumCase<"KeyOffsets", 5, "kv_offsets">, I32EnumCase<"Slot", 6, "slot">,
     I32EnumCase<"Position", 7, "position">, I32EnumCase<"CopyLength", 8, "copy_length">,
     I32EnumCase<"Origin", 9, "q_start">, I32EnumCase<"Extent", 10, "extent">,
     I32EnumCase<"GroupOffsets", 11, "offsets">]> {
  let cppNamespace = "::raddle::tile";
}

def Tile_Copier : I32Enum<"Copier", "who copies a tile into a ring",
    [I32EnumCase<"Tma", 0, "tma">, I32EnumCase<"Copiers", 1, "copiers">,
     I32EnumCase<"Consumers", 2, "consumers">]> {
  let cppNamespace = "::raddle::tile";
}

// The cases are those of `raddle.quantized`.
def Tile_Format : I32Enum<"CodeFormat", "how a code stands for a number",
    [I32EnumCase<"E4M3", 0, "e4m3">, I32EnumCase<"E5M2", 1, "e5m2">,
     I32EnumCase<"Int8", 2, "int8">, I32EnumCase<"E2M1", 3, "e2m1">,
     I32EnumCase<"UInt4", 4, "uint4">]> {
  let cppNamespace = "::raddle::tile";
}
def Tile_FormatAttr : EnumAttr<Tile_Dialect, Tile_Format, "format">;

def Tile_Update : I32Enum<"Update", "how a value changes an element",
    [I32EnumCase<"Add", 0, "add">, I32EnumCase<"Or", 1, "or">]> {
  let cppNamespace = "::raddle::tile";
}

def Tile_Combiner : I32Enum<"Combiner", "how a reduction joins two values",
    [I32EnumCase<"Sum", 0, "sum">, I32EnumCase<"Max", 1, "max">]> {
  let cppNamespace = "::raddle::tile";
}

#endif

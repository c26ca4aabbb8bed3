#ifndef RADDLE_DIALECT_RADDLE_IR_BASE_TD
#define RADDLE_DIALECT_RADDLE_IR_BASE_TD

include "mlir/IR/AttrTypeBase.td"
include "mlir/IR/BuiltinTypeInterfaces.td"
include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Raddle_Dialect : Dialect {
  let name = "raddle";
  let cppNamespace = "::raddle";
  let summary = "Attention, its masks and its caches, and mixtures of experts";
  let description = [{
    A program is a module of `func.func`s. Their arguments are ranked tensors,
    caches and `f32`, `f64` or `i64` scalars, and their results are tensors that ops
    compute. A tensor's type gives its logical axes; its strides are read at run time, and
    the last must be 1. An argument or a result can have these attributes:

    - `raddle.name = "q"` names it in error messages.
    - `raddle.strided` lets the last axis of an array of floats or of bytes have any stride. It is then
      read or written element by element, which is slow.
    - `raddle.misaligned` tells a plan that an argument's rows will not start at multiples of 16 bytes.
      The code is the same without it.
  }];
  let useDefaultTypePrinterParser = 1;
  let useDefaultAttributePrinterParser = 1;
  let dependentDialects = ["::mlir::arith::ArithDialect"];
}

def Raddle_MaskType : TypeDef<Raddle_Dialect, "Mask"> {
  let mnemonic = "mask";
  let summary = "A predicate on a query's position `p` and a key's position `j`";
}

def Raddle_ScoreType : TypeDef<Raddle_Dialect, "Score"> {
  let mnemonic = "score";
  let summary = "A function from a score and its place to another score";
}

def Raddle_ActivationType : TypeDef<Raddle_Dialect, "Activation"> {
  let mnemonic = "activation";
  let summary = "A function that an expert applies between its two matmuls";
}

def Raddle_CacheType : TypeDef<Raddle_Dialect, "Cache", [ShapedTypeInterface]> {
  let mnemonic = "cache";
  let summary = "Keys or values in the caller's memory, with their layout";
  let description = [{
    The axes are `[B,Hkv,capacity,D]` or `[pages,Hkv,page_size,D]`. Each has a
    stride in elements: a product of `kv_heads`, `capacity`, `page_size`, `head_dim`
    and constants, or `?` for one that is read at run time.

    | layout | order in memory |
    | --- | --- |
    | `bnsh`, or `kv_layout = 0` | sequence, head, slot, channel |
    | `bsnh`, or `kv_layout = 1` | sequence, slot, head, channel |
    | `hnd` | page, head, slot, channel |
    | `nhd` | page, slot, head, channel |
    | `strides = [...]` | any other |

    ```mlir
    !raddle.cache<?x8x?x128xbf16, bsnh>
    // The keys, or the values, of a pool [pages,2,page_size,Hkv,D].
    !raddle.cache<?x8x16x128xbf16,
        strides = [2 * page_size * kv_heads * head_dim, head_dim, kv_heads * head_dim, 1]>
    // One layer's keys of [B,capacity,32 layers,2,Hkv,D], or any slice of those slots.
    !raddle.cache<?x8x?x128xbf16, strides = [?, head_dim, 64 * kv_heads * head_dim, 1]>
    ```

    A call passes a cache as an array with these axes, and is refused if its strides
    are not the layout's. A last stride of `?` must be 1, unless the argument is
    `raddle.strided`; one that is not 1 can only be read. A base offset is part of that array: its address, or
    DLPack's `byte_offset`.

    A cache holds floats, or the bytes of a `raddle.quantized`. It is an argument or a view of
    arguments, and a reference: ops read and write it in their order,
    and nothing copies it. Any two caches may overlap, except the two of one write.
  }];
  let parameters = (ins ArrayRefParameter<"int64_t">:$shape, "::mlir::Type":$elementType,
                        ArrayRefParameter<"::raddle::Stride">:$strides);
  let hasCustomAssemblyFormat = 1;
  let genVerifyDecl = 1;
  let extraClassDeclaration = [{
    bool hasRank() const { return true; }
    ::mlir::ShapedType cloneWith(std::optional<::llvm::ArrayRef<int64_t>> shape,
                                 ::mlir::Type element) const;
    /// Both leave run-time strides for the call to check.
    bool hasContiguousChannels() const;
    bool overlapsItself() const;
  }];
}

def Raddle_PlanAttr : AttrDef<Raddle_Dialect, "Plan"> {
  let mnemonic = "plan";
  let summary = "How one attention op is computed";
  let description = [{
    `rows` queries meet `keys` keys at a time. For heads too wide for one tile, scores are
    summed `depth` channels at a time, and a work item has `width` channels of the values;
    0 is all of them, padded to a multiple of 16. If `ahead` is not 0, the tiles of a bias or a mask
    array come through a ring of that many stages, and so do the codes of k and v.

    With `fp8`, which needs k and v to be E4M3, the dots take those codes as they are. If q is then
    bf16 and not E4M3, it and the softmax weights each become the sum of two codes, and keep bf16's
    precision. The dots then have twice `rows`. With `paired` in the place of `fp8`, only such a q
    becomes pairs of codes: k is taken as it is, by two dots, and v is widened.

    With `lazy`, a row keeps its running maximum until a score passes it by a factor of 2^6 in weight,
    so that most steps need not rescale the sums. A plan with `halves` always does that.

    With `guess`, a step does not even look for its maximum. It computes its weights with the old one, and
    computes them again if their sums show that it must move. A row then keeps its maximum as long as
    the weights' type allows: up to a factor of 2^32, or of 2^15 in f16, which beside codes is 2^11.

    In a split plan for listed blocks, `prefetch` also asks for the listed keys and values while the
    lists are sorted, so that they are in the L2 cache when they are read.

    Three flags serve latent attention:

    - `shared`: v is the first channels of k, and one tile serves both dots.
    - `parts`: a q or k that is a `raddle.concat`, or has scales that change along a head, is loaded a
      part at a time instead of element by element.
    - `halves`: an item has all channels of the values, in two halves that use the same scores. On a
      GPU each half has a consumer, and the first computes the scores for both.

    The other fields become the kernel's `#rtile.schedule`. The router
    attaches a `plan`, a `split` or both to every op that has neither, so writing one by
    hand overrides it.
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$keys,
                        DefaultValuedParameter<"int64_t", "2">:$stages,
                        DefaultValuedParameter<"bool", "false">:$prefetch,
                        DefaultValuedParameter<"bool", "false">:$overlap,
                        DefaultValuedParameter<"bool", "false">:$hold,
                        DefaultValuedParameter<"bool", "false">:$turns,
                        DefaultValuedParameter<"bool", "false">:$claim,
                        DefaultValuedParameter<"bool", "false">:$once,
                        DefaultValuedParameter<"int64_t", "0">:$depth,
                        DefaultValuedParameter<"int64_t", "0">:$width,
                        DefaultValuedParameter<"int64_t", "0">:$ahead,
                        DefaultValuedParameter<"int64_t", "1">:$resident,
                        DefaultValuedParameter<"bool", "false">:$fp8,
                        DefaultValuedParameter<"bool", "false">:$shared,
                        DefaultValuedParameter<"bool", "false">:$parts,
                        DefaultValuedParameter<"bool", "false">:$halves,
                        DefaultValuedParameter<"bool", "false">:$paired,
                        DefaultValuedParameter<"bool", "false">:$lazy,
                        DefaultValuedParameter<"bool", "false">:$guess,
                        DefaultValuedParameter<"bool", "false">:$stagger);
  let builders = [
    AttrBuilder<(ins "int64_t":$rows, "int64_t":$keys, "int64_t":$stages, "bool":$prefetch,
                     "bool":$overlap, "bool":$hold, "bool":$turns, "bool":$claim, "bool":$once,
                     "int64_t":$depth, "int64_t":$width), [{
      return $_get($_ctxt, rows, keys, stages, prefetch, overlap, hold, turns, claim, once, depth,
                   width, 0, 1, false, false, false, false, false, false, false, false);
    }]>
  ];
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_SplitAttr : AttrDef<Raddle_Dialect, "Split"> {
  let mnemonic = "split";
  let summary = "How an attention op with few queries is computed";
  let description = [{
    The query heads of a KV head share the rows of a tile, and the keys are cut
    into as many partitions as keep the work items within `fill`; a second kernel
    merges them. An op that also has a `plan` takes this route for sequences of up
    to `queries` queries.

    If `cost` is set, the host estimates the time of both routes for each call that is not
    ragged. A call with more than `queries` queries then still takes the split route if its
    estimate is no higher and it has more keys than queries, or twice as many if the tiled plan
    sets `claim`. The estimate also drops partitions that would not pay for their merge.

    Times count in hundredths of what an item of the tiled route spends on one key. `cost` is
    what an item of this route spends on one, `merge` is the time to merge one row, and `read` is
    the time in which memory gives `fill` items a key each.
    `multiprocessors` is the count that the plan was made for. The estimate takes it that items
    share one if `fill` is more, and the merge expects as many partitions as fill them.

    If `share` is set, the two routes of a ragged call run side by side. Each gets multiprocessors in proportion
    to its work, but this one at most `share` hundredths of them. With 100, this one gets all, and the tiled
    route takes each as it becomes free.
  }];
  let parameters = (ins Raddle_PlanAttr:$plan, "int64_t":$queries, "int64_t":$fill,
                        DefaultValuedParameter<"int64_t", "0">:$cost,
                        DefaultValuedParameter<"int64_t", "0">:$merge,
                        DefaultValuedParameter<"int64_t", "0">:$read,
                        DefaultValuedParameter<"int64_t", "132">:$multiprocessors,
                        DefaultValuedParameter<"int64_t", "0">:$share);
  let builders = [
    AttrBuilder<(ins "PlanAttr":$plan, "int64_t":$queries, "int64_t":$fill, "int64_t":$cost,
                     "int64_t":$merge, "int64_t":$read), [{
      return $_get($_ctxt, plan, queries, fill, cost, merge, read, 132, 0);
    }]>
  ];
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_ShortAttr : AttrDef<Raddle_Dialect, "Short"> {
  let mnemonic = "short";
  let summary = "How an attention op with short sequences is computed";
  let description = [{
    A call on the tiled route takes this `plan` instead of the op's own if its sequences have at
    most `keys` keys, and it then has at least `items` work items. So does a call that has fewer
    items, which larger tiles would leave to fewer multiprocessors: up to `few_keys` keys, or four
    times as many if it has at most half of `items`. The plan builds no block map.
  }];
  let parameters = (ins Raddle_PlanAttr:$plan, "int64_t":$keys, "int64_t":$items,
                        DefaultValuedParameter<"int64_t", "0">:$few_keys);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_TallAttr : AttrDef<Raddle_Dialect, "Tall"> {
  let mnemonic = "tall";
  let summary = "Taller tiles for the calls of an attention op that have the rows to fill them";
  let description = [{
    A call on the tiled route that does not take the `short` plan takes this `plan` if it should end
    sooner than the op's own. Each of its rows takes `cost` percent of the time, but it may pad more
    rows, or leave more of a last wave of `fill` work items idle.

    The plan uses no block map. So a call with a predicate takes it only if the device finds that the
    predicate hides none of the band's keys. With `q_offsets` or `max_scratch_bytes` the device does
    not look, and the plan tests every pair.
  }];
  let parameters = (ins Raddle_PlanAttr:$plan, "int64_t":$cost, "int64_t":$fill);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_RankingAttr : AttrDef<Raddle_Dialect, "Ranking"> {
  let mnemonic = "ranking";
  let summary = "How `raddle.top_keys` computes its scores";
  let description = [{
    A dot multiplies `keys` keys by `heads` heads of one query, `depth` channels at a time. Each
    query's keys are cut into as many work items as keep all queries' within `fill`. With `fp8`,
    the dots take the E4M3 codes of q and k as they are. With `wide`, they take f64, since a GPU's
    dots of f32 drop the last bits. `stages` and `resident` go to the kernel's `#rtile.schedule`.
  }];
  let parameters = (ins "int64_t":$keys, "int64_t":$heads, "int64_t":$depth, "int64_t":$fill,
                        DefaultValuedParameter<"int64_t", "2">:$stages,
                        DefaultValuedParameter<"bool", "false">:$fp8,
                        DefaultValuedParameter<"bool", "false">:$wide,
                        DefaultValuedParameter<"int64_t", "1">:$resident);
  let assemblyFormat = "`<` struct(params) `>`";
}

def Raddle_BlocksAttr : AttrDef<Raddle_Dialect, "Blocks"> {
  let mnemonic = "blocks";
  let summary = "How a grouped matmul is computed";
  let description = [{
    A work item is up to `rows` rows of one group by `columns` columns of its matrix,
    a gate's among them, and adds `depth` terms at a time. If `swapped`, it computes
    the transpose, so that the weights are the operand whose height a GPU fixes.
    In an op's `few`, the plan is for calls of `up_to` rows or fewer. With `fp8`, which needs
    x and w to be E4M3 and a `depth` of 128, the dots take those codes as they are.
    Otherwise codes of w are widened `slice` terms at a time, if that is not 0, each slice while the
    dot of the one before runs. A `swapped` item without a gate takes its columns 64 at a time if more
    than two blocks are `resident`, since each then has registers for one consumer.

    With `dealt`, a first kernel copies the rows of x to scratch, with their terms in the order of a
    dealt `rtile.unpack`. That needs weights of four bits whose scales change along K only every 32,
    and slices of a multiple of 64. With `staged`, such a kernel copies the rows of a `gather` as they are, so that
    the matmul finds them side by side.

    With `follows`, the second matmul of a layer starts on the multiprocessors that the first has left, and each
    item waits only for its own expert's rows. That needs both ops to have plans for the same numbers of rows.
    The other fields become the kernel's `#rtile.schedule`.
  }];
  let parameters = (ins "int64_t":$rows, "int64_t":$columns, "int64_t":$depth,
                        DefaultValuedParameter<"int64_t", "2">:$stages,
                        DefaultValuedParameter<"bool", "false">:$swapped,
                        DefaultValuedParameter<"bool", "false">:$once,
                        DefaultValuedParameter<"int64_t", "0">:$up_to,
                        DefaultValuedParameter<"bool", "false">:$fp8,
                        DefaultValuedParameter<"int64_t", "0">:$slice,
                        DefaultValuedParameter<"int64_t", "1">:$resident,
                        DefaultValuedParameter<"bool", "false">:$dealt,
                        DefaultValuedParameter<"bool", "false">:$staged,
                        DefaultValuedParameter<"bool", "false">:$follows);
  let builders = [
    AttrBuilder<(ins "int64_t":$rows, "int64_t":$columns, "int64_t":$depth, "int64_t":$stages,
                     "bool":$swapped, "bool":$once, "int64_t":$up_to), [{
      return $_get($_ctxt, rows, columns, depth, stages, swapped, once, up_to, false, 0, 1, false,
                   false, false);
    }]>
  ];
  let assemblyFormat = "`<` struct(params) `>`";
  let genVerifyDecl = 1;
}

def Raddle_Keys : AnyTypeOf<[AnyRankedTensor, Raddle_CacheType]>;

class Raddle_RealOfQ<string name, string constraint> : OptionalTypesMatchWith<
    "(" # constraint # ") " # name # " is an f32, or an f64 if q holds that", "q", name,
    "::raddle::sumTypeOf(::mlir::getElementTypeOrSelf($_self))">;

class Raddle_Op<string mnemonic, list<Trait> traits = []>
    : Op<Raddle_Dialect, mnemonic, traits>;

#endif

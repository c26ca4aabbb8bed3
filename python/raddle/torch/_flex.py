"""A stand-in for PyTorch's `flex_attention`."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import torch
from torch import Tensor
from torch._ops import HigherOrderOperator
from torch.nn.attention import flex_attention as theirs

from raddle._calls.masks import SCORE_ARGUMENTS, block_lists
from raddle._native import Error
from raddle._tracing import BOOL, REAL, Region, trace
from raddle.mask import Mask
from raddle.torch._calls import Results, attention_like_q, autocast, refuse_gradients

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxOutput, AuxRequest, BlockMask
    from typing_extensions import Unpack

_Mod: TypeAlias = Callable[..., object]
_Lists: TypeAlias = "tuple[int, int, Unpack[tuple[Tensor, ...]]]"
"""The two sides of a block, and then a BlockMask's lists."""
# These say how Triton's kernels are tiled and what they may assume, and none changes the result.
_TUNING = frozenset(
    (*theirs.FlexKernelOptions.__annotations__, "FLOAT32_PRECISION", "IS_DIVISIBLE", "SPLIT_KV")
)
# PyTorch's default BlockMask is one block with sides of this length, and fits any sequences.
_ENDLESS = 1 << 30


def _traced(label: str, function: _Mod, result: str, query: Tensor, keys: int) -> Region:
    """Traces it for this call, so that it sees its variables as they are now."""
    names = SCORE_ARGUMENTS if result == REAL else SCORE_ARGUMENTS[1:]
    wide = result == REAL and query.dtype == torch.float64
    region = trace(
        label, function, names, result, wide=wide, kept=False, flex=True, device=query.device
    )
    for table in region.tables:
        refuse_gradients(**{f"a tensor of {label}": table})
    for table, axis, argument in region.reaches:
        size = region.tables[table].shape[axis]  # type: ignore[attr-defined]
        needed = keys if argument == "j" else query.shape["bhp".index(argument)]
        if size != 1 and size < needed:
            what = {"b": "sequences", "h": "heads", "p": "queries", "j": "keys"}[argument]
            raise Error(
                f"{label} indexes an axis of {size} by the {what}, of which there are {needed}"
            )
    return region


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Mod | None,
    mask_mod: _Mod | None,
    lists: "_Lists | tuple[()]",
    scale: float | None,
    return_lse: bool,
) -> Results:
    keys, mask, score = key.shape[2], None, None
    if mask_mod is not None:
        region = _traced("mask_mod", mask_mod, BOOL, query, keys)
        mask = Mask("mask_mod", f"where {region.text}", (), region.tables)
    if lists:
        listed = block_lists((int(lists[0]), int(lists[1])), lists[2:])
        mask = listed if mask is None else mask & listed
    if score_mod is not None:
        score = _traced("score_mod", score_mod, REAL, query, keys)
    return attention_like_q(
        query, key, value, mask=mask, score=score, scale=scale, q_start=0, return_lse=return_lse
    )


class _InCompiledCode(HigherOrderOperator):
    """What `torch.compile` records for a call.

    Dynamo has a rule for any operator of this name: it turns the two functions into graphs, and
    passes the tensors that they capture as further arguments. So a function may capture what the
    compiled code computes, and no graph breaks.
    """

    def __init__(self) -> None:
        super().__init__("raddle_flex_attention")  # type: ignore[no-untyped-call]
        self.__name__, self.__module__ = "flex_attention", __name__

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        score_mod: _Mod,
        blocks: Sequence[object],
        scale: float | None,
        options: Mapping[str, bool],
        score_tensors: Sequence[Tensor] = (),
        mask_tensors: Sequence[Tensor] = (),
    ) -> Results:
        """`blocks` has the `_Lists`, if there are any, and last the `mask_mod`."""

        def as_tensor(x: Tensor | float) -> Tensor:
            """A number that has changed comes as a symbol, and is then read at each call."""
            if isinstance(x, Tensor):
                return x
            kind = torch.float32 if isinstance(x, float | torch.SymFloat) else torch.int64
            return torch.full((), x, dtype=kind, device=query.device)

        def bound(function: object, captured: Sequence[Tensor]) -> _Mod:
            run, tensors = getattr(function, "forward", function), [*map(as_tensor, captured)]
            return lambda *indices: run(*indices, *tensors)  # type: ignore[operator]

        score = bound(score_mod, score_tensors) if options["score"] else None
        mask = bound(blocks[-1], mask_tensors) if options["mask"] else None
        lists = cast("_Lists | tuple[()]", tuple(blocks[:-1]))
        return _attend(query, key, value, score, mask, lists, scale, return_lse=True)


_in_compiled_code = _InCompiledCode()


def from_op(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: torch.fx.GraphModule,
    blocks: Sequence[object],
    scale: float | None,
    score_tensors: Sequence[Tensor] = (),
    mask_tensors: Sequence[Tensor] = (),
) -> tuple[Tensor, Tensor]:
    """Takes the arguments of PyTorch's own op in a graph, where `blocks` is a BlockMask's tuple."""
    *sides, mask_mod = blocks[-3:]
    lists = [x for x in blocks[2:6] if x is not None]
    is_endless = sides == [_ENDLESS] * 2
    if key.shape[0] == 1 and query.shape[0] != 1:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    given = (mask_mod,) if is_endless else (*sides, *lists, mask_mod)
    keeps_scores = all(node.op in ("placeholder", "output") for node in score_mod.graph.nodes)
    last = cast(torch.fx.GraphModule, mask_mod).graph.output_node().all_input_nodes[0]
    options = {"score": not keeps_scores, "mask": "new_ones" not in str(last.target)}
    results = _in_compiled_code(
        query, key, value, score_mod, given, scale, options, score_tensors, mask_tensors
    )
    return cast(tuple[Tensor, Tensor], results)


def _lists_of(block_mask: "BlockMask", query: Tensor, keys: int) -> _Lists:
    size, (batch, heads, queries, _) = block_mask.BLOCK_SIZE, query.shape
    endless = size[0] == _ENDLESS and size[1] == _ENDLESS
    if not endless and tuple(block_mask.seq_lengths) != (queries, keys):
        raise Error(
            f"block_mask is for {block_mask.seq_lengths[0]} queries and "
            f"{block_mask.seq_lengths[1]} keys, but there are {queries} and {keys}"
        )
    pairs = [(block_mask.kv_num_blocks, block_mask.kv_indices)]
    if block_mask.full_kv_num_blocks is not None and block_mask.full_kv_indices is not None:
        pairs.append((block_mask.full_kv_num_blocks, block_mask.full_kv_indices))
    lists = tuple(
        x if x.ndim == rank else x[(None,) * (rank - x.ndim)]
        for pair in pairs
        for x, rank in zip(pair, (3, 4), strict=True)
    )
    shape = lists[0].shape
    if (
        len(shape) != 3
        or (shape[0] != 1 and shape[0] != batch)
        or (shape[1] != 1 and shape[1] != heads)
        or shape[2] * size[0] < queries
    ):
        raise Error(
            f"block_mask has lists for {list(shape)} sequences, heads and blocks of queries, "
            f"expected 1 or {batch}, 1 or {heads}, and {-(-queries // size[0])}"
        )
    return size[0], size[1], *lists


def _check_options(kernel_options: Mapping[str, object]) -> None:
    for name in kernel_options:
        if name.removeprefix("fwd_").removeprefix("bwd_") not in _TUNING:
            raise Error(f"kernel_options has {name!r}, which is not one of FlexAttention's")


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: _Mod | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Mapping[str, object] | None = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> "Tensor | tuple[Tensor, Tensor] | tuple[Tensor, AuxOutput]":
    """As in PyTorch, and as fast without `torch.compile` as with it.

    A key is seen if its block is in one of `block_mask`'s lists and its `mask_mod` keeps it.
    """
    if any(x.is_nested or x.ndim != 4 for x in (query, key, value)):
        raise Error("query, key and value must have 4 axes: [batch, heads, length, head dim]")
    if not enable_gqa and query.shape[1] != key.shape[1]:
        raise Error(
            f"query has {query.shape[1]} heads and key {key.shape[1]}, which needs enable_gqa=True"
        )
    if return_aux is not None and (return_lse or return_aux.max_scores):
        raise Error(
            "return_aux excludes return_lse"
            if return_lse
            else "return_aux asks for max_scores, which Raddle does not compute"
        )
    if block_mask is not None and not isinstance(block_mask, theirs.BlockMask):
        raise Error(f"block_mask must be a BlockMask of PyTorch's, got {type(block_mask).__name__}")
    _check_options(kernel_options or {})
    query, key, value = autocast(query, key, value)
    if key.shape[0] == 1 and query.shape[0] != 1:
        key, value = (x.expand(query.shape[0], -1, -1, -1) for x in (key, value))
    lists = () if block_mask is None else _lists_of(block_mask, query, key.shape[2])
    mask_mod = (
        None
        if block_mask is None or block_mask.mask_mod is theirs.noop_mask
        else block_mask.mask_mod
    )
    if mask_mod is not None and mask_mod is getattr(theirs, "_sliced_mask_mod_error", None):
        raise Error("block_mask was sliced, which drops its mask_mod; set that again")
    wants_lse = return_lse or (return_aux is not None and return_aux.lse)

    if torch.compiler.is_dynamo_compiling():
        # The number of heads and the head dim are compiled in, so they need no symbols.
        for x in (query, key, value):
            torch._dynamo.mark_static(x, 1)
            torch._dynamo.mark_static(x, 3)
        options = {"score": score_mod is not None, "mask": mask_mod is not None}
        blocks = (*lists, theirs.noop_mask if mask_mod is None else mask_mod)
        score = theirs._identity if score_mod is None else score_mod
        out, lse = _in_compiled_code(query, key, value, score, blocks, scale, options)
    else:
        results = _attend(query, key, value, score_mod, mask_mod, lists, scale, wants_lse)
        if not isinstance(results, tuple):
            return results if return_aux is None else (results, theirs.AuxOutput())
        out, lse = results
    if return_aux is not None:
        return out, theirs.AuxOutput(lse=lse if wants_lse else None)
    return (out, lse) if return_lse else out

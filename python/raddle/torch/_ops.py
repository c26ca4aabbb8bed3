"""Raddle's calls as PyTorch's custom ops, which take only tensors, numbers and text."""

import sys
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import raddle
from raddle._native import Error
from raddle._tracing import Region, current_table
from raddle.mask import Mask

# It joins the parts of a mask in one string. No op's text contains it.
_JOINT = ";"
_INDUCTOR_WRITES_FIELDS = torch.__version__ >= "2.16"


def one_line(text: str) -> str:
    """Inductor copies an op's arguments into comments in the source that it writes."""
    return text.replace("\n", " ")


def flatten(mask: Mask | None) -> tuple[str, list[object]]:
    """A mask as text, and the arrays that it reads."""
    if mask is None:
        return "", []
    parts = [flatten(part) for part in mask._masks]
    words = [str(len(parts)), str(len(mask._arrays)), one_line(mask._op)]
    words += [text for text, _ in parts]
    own = [current_table(x) for x in mask._arrays]
    return _JOINT.join(words), own + [x for _, arrays in parts for x in arrays]


def _unflatten(words: Iterator[str], arrays: Iterator[Tensor]) -> Mask:
    parts, count, op = int(next(words)), int(next(words)), next(words)
    own = tuple(next(arrays) for _ in range(count))
    return Mask(op, op, tuple(_unflatten(words, arrays) for _ in range(parts)), own)


def mask_of(text: str, arrays: Sequence[Tensor]) -> Mask | None:
    return _unflatten(iter(text.split(_JOINT)), iter(arrays)) if text else None


def sums(dtype: torch.dtype) -> torch.dtype:
    return torch.float64 if dtype == torch.float64 else torch.float32


def empty_by_token(q: Tensor, v: Tensor) -> Tensor:
    return q.new_empty((q.shape[0], q.shape[2], q.shape[1], v.shape[-1])).transpose(1, 2)


def run_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: str,
    mask_arrays: Sequence[Tensor],
    score: str,
    score_tables: Sequence[Tensor],
    scale: float | None,
    softcap: float | None,
    bias: Tensor | None,
    sinks: Tensor | None,
    kv_lengths: Tensor | None,
    kv_starts: Tensor | None,
    page_table: Tensor | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    q_starts: Tensor | None,
    q_start: int | None,
    invariant: bool,
    max_scratch_bytes: int | None,
    route: str | None,
    partitions: int | None,
    all_queries: bool = False,
    dropout: float | None = None,
    dropout_seed: Tensor | None = None,
    deterministic: bool = True,
    by_token: bool = False,
) -> tuple[Tensor, Tensor]:
    """`deterministic` is for the backward pass. With `by_token`, `out` lies as `[B,Lq,Hq,Dv]`."""
    # Compiled code runs this at every call, and `options_in(locals())` would add over 1 us.
    return raddle.attention(
        q,
        k,
        v,
        mask=mask_of(mask, mask_arrays),
        score=Region(score, tuple(score_tables)) if score else None,
        scale=scale,
        softcap=softcap,
        bias=bias,
        sinks=sinks,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        page_table=page_table,
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        q_start=q_start if q_starts is None else q_starts,
        return_lse=True,
        invariant="all" if all_queries else invariant,
        max_scratch_bytes=max_scratch_bytes,
        route=route,
        partitions=partitions,
        dropout=dropout,
        dropout_seed=dropout_seed,
        out=empty_by_token(q, v) if by_token else None,
    )


attention = torch.library.custom_op("raddle::attention", run_attention, mutates_args=())
ATTENTION_OPTIONS = tuple(x.name for x in torch.ops.raddle.attention.default._schema.arguments[3:])
"""The names of the op's arguments after q, k and v, in their order."""


def keep_slices_as_views(name: str) -> None:
    """Has Inductor store a k that it computes before it slices v from it, for the op `name`.

    By itself it learns of an op too late for the first graph that has it, and stores v apart.
    """
    if lowering := sys.modules.get("torch._inductor.lowering"):
        lowering.add_needs_realized_inputs(getattr(torch.ops.raddle, name).default)


@attention.register_fake
def _(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> tuple[Tensor, Tensor]:
    keep_slices_as_views("attention")
    by_token = dict(zip(ATTENTION_OPTIONS, rest, strict=False)).get("by_token")
    out = empty_by_token(q, v) if by_token else q.new_empty((*q.shape[:-1], v.shape[-1]))
    return out, q.new_empty(q.shape[:-1], dtype=sums(q.dtype))


def run_top_keys(
    q: Tensor,
    k: Tensor,
    weights: Tensor,
    n: int,
    mask: str,
    mask_arrays: Sequence[Tensor],
    kv_lengths: Tensor | None,
    kv_starts: Tensor | None,
    page_table: Tensor | None,
    q_offsets: Tensor | None,
    kv_offsets: Tensor | None,
    q_starts: Tensor | None,
    q_start: int | None,
    max_scratch_bytes: int | None,
) -> Tensor:
    return raddle.top_keys(
        q,
        k,
        weights,
        n,
        mask=mask_of(mask, mask_arrays),
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        page_table=page_table,
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        q_start=q_start if q_starts is None else q_starts,
        max_scratch_bytes=max_scratch_bytes,
    )


def fake_top_keys(_q: object, _k: object, weights: Tensor, n: int, *_: object) -> Tensor:
    """`weights` has the axes of the rows, and is never a view. The call refuses a bad `n`."""
    shape = *weights.shape[:1], 1, *weights.shape[2:], max(n, 0)
    return weights.new_empty(shape, dtype=torch.int32)


top_keys = torch.library.custom_op("raddle::top_keys", run_top_keys, mutates_args=())
top_keys.register_fake(fake_top_keys)


@torch.library.custom_op("raddle::merge", mutates_args=())
def merge(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return raddle.merge(outs, lses)


@merge.register_fake
def _(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    return outs[0].new_empty(outs[0].shape), lses[0].new_empty(lses[0].shape)


@torch.library.custom_op("raddle::rope", mutates_args=())
def rope(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    return raddle.rope(x, cos, sin, positions, interleaved=interleaved)


@rope.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def fake_write(*_: object) -> None:
    """The shape function of an op that only writes. Inductor runs it as it lowers that op.

    Inductor copies a written `view(dtype)` with `as_strided`. If the view changes the size of an
    element, older versions count its offset twice, which shifts all that the op does not write.
    """
    lowering = sys.modules.get("torch._inductor.virtualized")
    if _INDUCTOR_WRITES_FIELDS or lowering is None:
        return
    node, aten = lowering.V.current_node, torch.ops.aten
    if not isinstance(node, torch.fx.Node):
        return
    for view in node.graph.find_nodes(op="call_function", target=aten.view.dtype):
        strided = any(user.target is aten.as_strided.default for user in view.users)
        field, source = view.meta["val"], view.all_input_nodes[0].meta["val"]
        if strided and field.itemsize != source.itemsize and field.storage_offset() != 0:
            raise Error(
                "before PyTorch 2.16, Inductor corrupts a cache that is a view(dtype) of a later "
                "part of a buffer; write it outside torch.compile, or give it a tensor of its own"
            )


def run_append_kv(
    k_cache: Tensor,
    v_cache: Tensor | None,
    k: Tensor,
    v: Tensor | None,
    starts: Tensor | None,
    start: int | None,
    slots: Tensor | None,
    page_table: Tensor | None,
    q_offsets: Tensor | None,
) -> None:
    raddle.append_kv(
        k_cache,
        v_cache,
        k,
        v,
        start if starts is None else starts,
        slots=slots,
        page_table=page_table,
        q_offsets=q_offsets,
    )


append_kv = torch.library.custom_op(
    "raddle::append_kv", run_append_kv, mutates_args=("k_cache", "v_cache")
)
append_kv.register_fake(fake_write)


@torch.library.custom_op("raddle::copy_kv", mutates_args=("present",))
def copy_kv(past: Tensor, present: Tensor, lengths: Tensor) -> None:
    raddle.copy_kv(past, present, lengths)


copy_kv.register_fake(fake_write)


def run_copy_slots(cache: Tensor, sources: Tensor, destinations: Tensor, pages: bool) -> None:
    raddle.copy_slots(cache, sources, destinations, pages=pages)


copy_slots = torch.library.custom_op("raddle::copy_slots", run_copy_slots, mutates_args=("cache",))
copy_slots.register_fake(fake_write)


def run_grouped_matmul(
    x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None, invariant: bool = False
) -> Tensor:
    return raddle.grouped_matmul(x, w, offsets, bias=bias, invariant=invariant)


grouped_matmul = torch.library.custom_op(
    "raddle::grouped_matmul", run_grouped_matmul, mutates_args=()
)


@grouped_matmul.register_fake
def _(x: Tensor, w: Tensor, *_: object) -> Tensor:
    return x.new_empty((x.shape[0], w.shape[2]))


@torch.library.custom_op("raddle::moe_route", mutates_args=())
def moe_route(
    logits: Tensor,
    top_k: int,
    score: str,
    normalize: bool,
    choice_bias: Tensor | None,
    groups: Sequence[int] | None,
    scale: float,
    group_rank: str = "best_two",
) -> tuple[Tensor, Tensor]:
    return raddle.moe_route(
        logits,
        top_k,
        score=score,
        normalize=normalize,
        choice_bias=choice_bias,
        groups=groups,
        group_rank=group_rank,
        scale=scale,
    )


@moe_route.register_fake
def _(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def run_moe(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    weights: Tensor,
    ids: Tensor,
    activation: str,
    traced: bool,
    tables: Sequence[Tensor],
    gate: str | None,
    b_in: Tensor | None,
    b_out: Tensor | None,
    weigh: str,
    quantize: str | None = None,
    scaling: str = "absmax",
    invariant: bool = False,
) -> Tensor:
    function = Region(activation, tuple(tables)) if traced else activation
    return raddle.moe(
        x,
        w_in,
        w_out,
        weights,
        ids,
        activation=function,
        gate=gate,
        b_in=b_in,
        b_out=b_out,
        weigh=weigh,
        quantize=quantize,
        scaling=scaling,
        invariant=invariant,
    )


moe = torch.library.custom_op("raddle::moe", run_moe, mutates_args=())


@moe.register_fake
def _(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)

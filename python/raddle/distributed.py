"""Attention and experts that are sharded across the ranks of a `torch.distributed` group."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypedDict

import torch
import torch.distributed as dist
from torch import Tensor

import raddle
from raddle._arguments.numbers import integer
from raddle._arguments.protocols import ArrayLike, Out, Stream
from raddle._calls.attention import options_in
from raddle._native import Error
from raddle._tracing import Region
from raddle.mask import Mask

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["attention", "moe"]


class _MoeOptions(TypedDict, total=False):
    activation: str | Callable[..., object] | Region
    gate: str | None
    b_in: ArrayLike | None
    b_out: ArrayLike | None
    weigh: str
    out: Out[Tensor]
    stream: Stream | None


def _gathered(x: Tensor, group: "dist.ProcessGroup | None") -> list[Tensor]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group)
    return parts


def _per_sequence(name: str, given: object, q: Tensor) -> Tensor:
    if not isinstance(given, Tensor) or given.ndim == 0:
        return torch.full((q.shape[0],), integer(name, given), device=q.device)
    if given.shape != q.shape[:1] or given.is_floating_point():
        raise Error(
            f"{name} must hold {q.shape[0]} integers, got {given.dtype} {list(given.shape)}"
        )
    return given.long().contiguous()


def _require_tensors(rank: int, **arrays: object) -> None:
    for name, x in arrays.items():
        if not isinstance(x, Tensor) or x.ndim != rank:
            raise Error(f"{name} must be a PyTorch tensor with {rank} axes")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    sinks: Tensor | None = None,
    kv_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    q_start: Tensor | int | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attention of the same q `[B,Hq,Lq,D]` on every rank, over the keys of them all.

    Each rank has a run of each sequence's keys, in the order of the ranks. `bias`, `kv_lengths` and
    `page_table` are of its own keys; `mask` and `q_start` count in the whole sequence.
    """
    options = options_in(locals())
    if isinstance(mask, Mask) and not mask._follows_distances:
        raise Error(
            f"mask is {mask}, but sharded keys take only causal, window and band; pass "
            "others as each rank's bias"
        )
    _require_tensors(4, q=q, k=k)
    rank = dist.get_rank(group)
    if mask is not None:
        own = _per_sequence("kv_lengths", k.shape[2] if kv_lengths is None else kv_lengths, q)
        start = None if q_start is None else _per_sequence("q_start", q_start, q)
        lengths = torch.stack(_gathered(own, group))
        start = lengths.sum(0) - q.shape[2] if start is None else start
        options["q_start"] = start - lengths[:rank].sum(0)
    if rank != 0:
        # The merge adds the ranks' denominators, so only one of them may include the sinks.
        options["sinks"] = None
    out, lse = raddle.attention(q, k, v, return_lse=True, **options)
    results = raddle.merge(_gathered(out, group), _gathered(lse, group))
    return results if return_lse else results[0]


def moe(
    x: Tensor,
    w_in: Tensor,
    w_out: Tensor,
    weights: Tensor,
    ids: Tensor,
    *,
    group: "dist.ProcessGroup | None" = None,
    first: int | None = None,
    **same: "Unpack[_MoeOptions]",
) -> Tensor:
    """`raddle.moe` of the same tokens on every rank, over the experts of them all.

    A rank has the experts from `first` on; by default they follow those of the ranks before it.
    """
    _require_tensors(2, x=x, ids=ids)
    _require_tensors(3, w_in=w_in)
    if first is None:
        counts = _gathered(torch.full((1,), w_in.shape[0], device=x.device), group)
        ids = ids - sum(counts[: dist.get_rank(group)])
    else:
        ids = ids - integer("first", first)
    part = raddle.moe(x, w_in, w_out, weights, ids, **same)
    total = part.to(torch.promote_types(part.dtype, torch.float32))
    dist.all_reduce(total, group=group)
    return part.copy_(total)

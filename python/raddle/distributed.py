"""Attention and experts that are sharded across the ranks of a `torch.distributed` group."""

from typing import Any

import torch
import torch.distributed as dist

import raddle
from raddle._arguments.numbers import integer
from raddle._native import Error
from raddle.mask import Mask

__all__ = ["attention", "moe"]


def _gathered(x: Any, group: Any) -> list[Any]:
    parts = [torch.empty_like(x) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x, group)
    return parts


def _per_sequence(name: str, given: Any, q: Any) -> Any:
    if not isinstance(given, torch.Tensor) or given.ndim == 0:
        return torch.full((q.shape[0],), integer(name, given), device=q.device)
    if given.shape != q.shape[:1] or given.is_floating_point():
        raise Error(
            f"{name} must hold {q.shape[0]} integers, got {given.dtype} {list(given.shape)}"
        )
    return given.long().contiguous()


def _require_tensors(rank: int, **arrays: Any) -> None:
    for name, x in arrays.items():
        if not isinstance(x, torch.Tensor) or x.ndim != rank:
            raise Error(f"{name} must be a PyTorch tensor with {rank} axes")


def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    group: Any = None,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    sinks: Any = None,
    kv_lengths: Any = None,
    page_table: Any = None,
    q_start: Any = None,
    return_lse: bool = False,
) -> Any:
    """Attention of the same q `[B,Hq,Lq,D]` on every rank, over the keys of them all.

    Each rank has a run of each sequence's keys, in the order of the ranks. `bias`, `kv_lengths` and
    `page_table` are of its own keys; `mask` and `q_start` count in the whole sequence.
    """
    if isinstance(mask, Mask) and not mask._follows_distances:
        raise Error(
            f"mask is {mask}, but sharded keys take only causal, window and band; pass "
            "others as each rank's bias"
        )
    _require_tensors(4, q=q, k=k)
    rank = dist.get_rank(group)
    if mask is not None:
        own = _per_sequence("kv_lengths", k.shape[2] if kv_lengths is None else kv_lengths, q)
        q_start = None if q_start is None else _per_sequence("q_start", q_start, q)
        lengths = torch.stack(_gathered(own, group))
        q_start = lengths.sum(0) - q.shape[2] if q_start is None else q_start
        q_start = q_start - lengths[:rank].sum(0)
    out, lse = raddle.attention(
        q,
        k,
        v,
        mask=mask,
        scale=scale,
        softcap=softcap,
        bias=bias,
        sinks=sinks if rank == 0 else None,
        kv_lengths=kv_lengths,
        page_table=page_table,
        q_start=q_start,
        return_lse=True,
    )
    results = raddle.merge(_gathered(out, group), _gathered(lse, group))
    return results if return_lse else results[0]


def moe(
    x: Any,
    w_in: Any,
    w_out: Any,
    weights: Any,
    ids: Any,
    *,
    group: Any = None,
    first: int | None = None,
    **same: Any,
) -> Any:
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

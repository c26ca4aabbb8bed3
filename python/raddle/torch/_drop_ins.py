"""Calls with the signatures and the conventions of PyTorch's and of FlashAttention's."""

import math
from typing import Any

import torch

import raddle
from raddle._native import Error
from raddle._scalars import Region
from raddle.torch._calls import (
    append_kv,
    attention,
    attention_by_token,
    autocast,
    rope,
    trace_score,
)

_CAUSAL = raddle.mask.causal()
_SLOPES = raddle.table(torch.zeros(1, 1, device="meta"))
_ALIBI = {
    dtype: trace_score(lambda s, b, h, p, j: s - _SLOPES[b, h] * abs(p - j), dtype).text
    for dtype in (torch.float32, torch.float64)
}


def _with_four_axes(x: Any, batch: tuple[int, ...]) -> Any:
    """`[...,H,L,E]` as `[B,H,L,E]`, with the axes before the heads broadcast to `batch`."""
    x = x[(None,) * (len(batch) + 3 - x.ndim)]
    return x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:])


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As in PyTorch: `is_causal` aligns top left, and True in `attn_mask` keeps a key."""
    if dropout_p != 0:
        raise Error(f"dropout_p is {dropout_p}, but Raddle has no dropout")
    if is_causal and attn_mask is not None:
        raise Error("attn_mask must be None when is_causal is True")
    arrays = query, key, value = autocast(query, key, value)
    if min(x.ndim for x in arrays) < 2:
        raise Error("query, key and value must have at least 2 axes")
    rank, batch = max(x.ndim for x in arrays), None
    if not (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
    ):
        shapes = [x.shape[:-3] for x in (*arrays, attn_mask) if x is not None]
        try:
            batch = tuple(torch.broadcast_shapes(*shapes))
        except RuntimeError:
            raise Error(
                f"the axes before the heads, {[*map(list, shapes)]}, do not broadcast"
            ) from None
        query, key, value = (_with_four_axes(x, batch) for x in arrays)
        if attn_mask is not None and attn_mask.ndim > 3:
            attn_mask = _with_four_axes(attn_mask, batch)
    heads = query.shape[1], key.shape[1], value.shape[1]
    if not enable_gqa and any(n not in (1, max(heads)) for n in heads):
        raise Error(f"query, key and value have {heads} heads, which needs enable_gqa=True")
    if heads[0] == 1 and max(heads) > 1:
        query = query.expand(-1, max(heads), -1, -1)
    if heads[1] != heads[2]:
        common = math.lcm(heads[1], heads[2])
        key, value = (x.repeat_interleave(common // x.shape[1], 1) for x in (key, value))

    if is_causal:
        out = attention(query, key, value, mask=_CAUSAL, scale=scale, q_start=0)
    elif attn_mask is not None and attn_mask.dtype == torch.bool:
        out = attention(query, key, value, mask=raddle.mask.array(attn_mask), scale=scale)
    else:
        out = attention(query, key, value, bias=attn_mask, scale=scale)
    return out if batch is None else out.view((*batch, *out.shape[1:])[-rank:])


def flash_attn_with_kvcache(
    q: Any,
    k_cache: Any,
    v_cache: Any,
    k: Any = None,
    v: Any = None,
    rotary_cos: Any = None,
    rotary_sin: Any = None,
    cache_seqlens: Any = None,
    cache_batch_idx: Any = None,
    cache_leftpad: Any = None,
    block_table: Any = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Any = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """As in FlashAttention-2, on `[B,S,H,D]`. Pages may have any size.

    `cache_seqlens` counts the slots before k and v, which are appended in place.
    """
    if any(x.ndim != 4 for x in (q, k_cache, v_cache)):
        raise Error("q, k_cache and v_cache must have 4 axes: [batch, length, heads, head dim]")
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise Error("k and v come together, and so do rotary_cos and rotary_sin")
    if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
        raise Error("k and v need cache_seqlens, and rotary_cos needs k and v")
    if cache_batch_idx is not None and block_table is not None:
        raise Error("cache_batch_idx and block_table exclude each other")
    q, k_cache, v_cache = (x.transpose(1, 2) for x in (q, k_cache, v_cache))
    batch, count = q.shape[0], q.shape[2]
    # A cache that is indexed by sequence is a pool of large pages.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if cache_seqlens is None and table is not None:
        cache_seqlens = table.shape[1] * k_cache.shape[2]
    if cache_seqlens is not None and not isinstance(cache_seqlens, torch.Tensor):
        cache_seqlens = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)
    left, right = (None if n < 0 else n for n in window_size)
    masked = causal or left is not None or right is not None

    if k is not None:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if rotary_cos is not None:
            # Without a mask, every query has the first new position.
            q, k = (
                rope(
                    x,
                    rotary_cos,
                    rotary_sin,
                    cache_seqlens[:, None] + step * torch.arange(x.shape[2], device=q.device),
                    interleaved=rotary_interleaved,
                )
                for x, step in ((q, int(masked)), (k, 1))
            )
        append_kv(k_cache, v_cache, k, v, cache_seqlens, page_table=table)
        cache_seqlens = cache_seqlens + k.shape[2]
    score = None
    if alibi_slopes is not None:
        if tuple(alibi_slopes.shape) not in ((q.shape[1],), (1, q.shape[1]), (batch, q.shape[1])):
            raise Error(f"alibi_slopes has shape {list(alibi_slopes.shape)}, expected [H] or [B,H]")
        score = Region(
            _ALIBI[torch.promote_types(q.dtype, torch.float32)],
            (alibi_slopes.reshape(-1, q.shape[1]),),
        )
    results = attention_by_token(
        q,
        k_cache,
        v_cache,
        mask=raddle.mask.band(left, 0 if causal else right) if masked and count > 0 else None,
        scale=softmax_scale,
        softcap=softcap or None,
        score=score,
        kv_lengths=cache_seqlens,
        kv_starts=cache_leftpad,
        page_table=table,
        return_lse=return_softmax_lse,
        partitions=num_splits or None,
    )
    if not return_softmax_lse:
        return results
    out, lse = results
    return out, lse.masked_fill(lse == -math.inf, math.inf)

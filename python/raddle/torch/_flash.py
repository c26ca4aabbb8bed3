"""Stand-ins for the calls of FlashAttention-2, on `[B,S,H,D]` or `[total,H,D]`."""

import math
from typing import TypeAlias, cast

import torch
from torch import Tensor

import raddle
from raddle._calls.attention import Options
from raddle._native import Error
from raddle._tracing import Region
from raddle.torch import _descales
from raddle.torch._calls import (
    append_kv,
    attention,
    attention_by_token,
    needs_autograd,
    refuse_gradients,
    rope,
    trace_score,
)
from raddle.torch._ops import sums

_Window: TypeAlias = tuple[int, int]
_Results: TypeAlias = Tensor | tuple[Tensor, Tensor, Tensor]

_SLOPES = raddle.table(torch.zeros(1, 1, device="meta"))
_ALIBI = {
    dtype: trace_score(lambda s, b, h, p, j: s - _SLOPES[b, h] * abs(p - j), dtype).text
    for dtype in (torch.float32, torch.float64)
}


def _options(
    q: Tensor,
    batch: int,
    scale: float | None,
    causal: bool,
    window_size: _Window,
    softcap: float,
    slopes: Tensor | None,
) -> Options:
    """What every call shares, in Raddle's terms."""
    left, right = (None if n < 0 else n for n in window_size)
    masked = causal or left is not None or right is not None
    heads, score = q.shape[-2], None
    if slopes is not None:
        if tuple(slopes.shape) not in ((heads,), (1, heads), (batch, heads)):
            raise Error(f"alibi_slopes has shape {list(slopes.shape)}, expected [H] or [B,H]")
        text = _ALIBI[sums(q.dtype)]
        score = Region(text, (slopes.reshape(-1, heads),))
    return {
        "mask": raddle.mask.band(left, 0 if causal else right) if masked else None,
        "scale": scale,
        "softcap": None if softcap <= 0 else softcap,
        "score": score,
    }


def _check_axes(axes: str, **tensors: Tensor) -> None:
    for name, x in tensors.items():
        if x.ndim != axes.count(",") + 1:
            raise Error(f"{name} has shape {list(x.shape)}, expected [{axes}]")


def _unpacked(name: str, packed: Tensor, axes: str, count: int) -> tuple[Tensor, ...]:
    if packed.ndim != axes.count(",") + 4 or packed.shape[-3] != count:
        raise Error(
            f"{name} has shape {list(packed.shape)}, expected [{axes}, {count}, heads, head dim]"
        )
    return tuple(packed.unbind(-3))


def _dropout(dropout_p: float, return_attn_probs: bool) -> Options:
    if dropout_p != 0 and return_attn_probs:
        raise Error("return_attn_probs with dropout_p asks for the weights, which are never stored")
    return {"dropout": dropout_p}


def _their_lse(lse: Tensor) -> Tensor:
    """FlashAttention-2 marks a row that sees no key with +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def _with_gaps(options: Options, rows: Tensor, slots: Tensor, ends: Tensor) -> Options:
    """The unused keys after each sequence's `ends` become a sequence without queries."""
    changed: Options = {
        "q_offsets": rows.repeat_interleave(2)[1:],
        "kv_offsets": torch.cat((slots[:1], torch.stack((ends, slots[1:]), 1).flatten())),
    }
    if isinstance(score := options["score"], Region):
        slopes = cast(Tensor, score.tables[0])
        changed["score"] = Region(score.text, (slopes.repeat_interleave(2, 0),))
    return changed


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> _Results:
    """As in FlashAttention-2, on `[B,S,H,D]`. Masks align bottom right.

    Every call is `deterministic`, and so are its gradients. With `return_attn_probs` it gives
    `(out, lse, probs)`, where `lse` is `[B,H,Sq]` and `probs` is empty, as it is there without
    dropout. With dropout it is refused.

    As in FlashAttention-3, the arrays may hold FP8. Each descale is then float32 `[B,Hkv]`, and
    an FP8 q gives a result of bfloat16.
    """
    _check_axes("batch, length, heads, head dim", q=q, k=k, v=v)
    options = _options(q, q.shape[0], softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _dropout(dropout_p, return_attn_probs)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    descales = _descales.checked(q, k, v, q.shape[0], q_descale, k_descale, v_descale)
    given = _descales.operands(q, k, v, descales)
    results = attention_by_token(*given[:3], return_lse=return_attn_probs, **options)
    if not isinstance(results, tuple):
        return results
    return results[0], _their_lse(results[1]), results[0].new_empty(0)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> _Results:
    """As in FlashAttention-2, on `[total,H,D]`, and `lse` is `[H,total]`.

    With `block_table`, k and v are `[pages,page_size,Hkv,D]`, and pages may have any size. With
    `seqused_k`, sequence `b` has only its first `seqused_k[b]` keys. The two `max_seqlen`s are
    upper bounds that Raddle does not need, since it reads the lengths on the device. FP8 and the
    descales are as in `flash_attn_func`.
    """
    _check_axes("tokens, heads, head dim", q=q)
    _check_axes("batch + 1", cu_seqlens_q=cu_seqlens_q)
    batch = cu_seqlens_q.shape[0] - 1
    options = _options(q, batch, softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _dropout(dropout_p, return_attn_probs)
    options["q_offsets"] = cu_seqlens_q
    if block_table is not None:
        _check_axes("pages, page size, heads, head dim", k=k, v=v)
        if seqused_k is None:
            if cu_seqlens_k is None:
                raise Error("block_table needs seqused_k or cu_seqlens_k")
            seqused_k = torch.diff(cu_seqlens_k)
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        options["page_table"], options["kv_lengths"] = block_table, seqused_k
    elif cu_seqlens_k is None:
        raise Error("cu_seqlens_k must be given, unless block_table and seqused_k are")
    else:
        _check_axes("tokens, heads, head dim", k=k, v=v)
        if seqused_k is None:
            options["kv_offsets"] = cu_seqlens_k
        else:
            if seqused_k.shape != (batch,) or cu_seqlens_k.shape != (batch + 1,):
                raise Error(f"seqused_k and cu_seqlens_k must have {batch} and {batch + 1} entries")
            starts = cu_seqlens_k[:-1]
            if needs_autograd(k, v):
                options |= _with_gaps(options, cu_seqlens_q, cu_seqlens_k, starts + seqused_k)
            else:
                # Each sequence has all the keys as its cache, and uses one run of them.
                k, v = (x.transpose(0, 1).expand(batch, -1, -1, -1) for x in (k, v))
                options["kv_starts"], options["kv_lengths"] = starts, starts + seqused_k
    descales = _descales.checked(q, k, v, batch, q_descale, k_descale, v_descale)
    shared = block_table is not None or seqused_k is None
    given = _descales.operands(q, k, v, descales, shared=shared, offsets=cu_seqlens_q)
    results = attention(*given[:3], return_lse=return_attn_probs, **options)
    if not isinstance(results, tuple):
        return given.finish(results)
    out, lse = results
    return given.finish(out), _their_lse(lse.t()).contiguous(), out.new_empty(0)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> _Results:
    """`flash_attn_func` of `qkv` `[B,S,3,H,D]`."""
    q, k, v = _unpacked("qkv", qkv, "batch, length", 3)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    flags = deterministic, return_attn_probs
    return flash_attn_func(
        q, k, v, *(options + flags), q_descale=q_descale, k_descale=k_descale, v_descale=v_descale
    )


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_func` of `kv` `[B,S,2,Hkv,D]`."""
    k, v = _unpacked("kv", kv, "batch, length", 2)
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_func(q, k, v, *options, deterministic, return_attn_probs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_varlen_func` of `qkv` `[total,3,H,D]`."""
    q, k, v = _unpacked("qkv", qkv, "tokens", 3)
    given = cu_seqlens, cu_seqlens, max_seqlen, max_seqlen
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(q, k, v, *(given + options), deterministic, return_attn_probs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> _Results:
    """`flash_attn_varlen_func` of `kv` `[total,2,Hkv,D]`."""
    k, v = _unpacked("kv", kv, "tokens", 2)
    given = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    options = dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes
    return flash_attn_varlen_func(q, k, v, *(given + options), deterministic, return_attn_probs)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """As in FlashAttention-2, on `[B,S,H,D]`. Pages may have any size.

    `cache_seqlens` counts the slots before k and v, which are appended in place. FP8 and the
    descales are as in `flash_attn_func`. A k and v of floats are quantised into caches of FP8.
    """
    _check_axes("batch, length, heads, head dim", q=q, k_cache=k_cache, v_cache=v_cache)
    if (k is None) != (v is None) or (rotary_cos is None) != (rotary_sin is None):
        raise Error("k and v come together, and so do rotary_cos and rotary_sin")
    if (k is not None and cache_seqlens is None) or (rotary_cos is not None and k is None):
        raise Error("k and v need cache_seqlens, and rotary_cos needs k and v")
    if cache_batch_idx is not None and block_table is not None:
        raise Error("cache_batch_idx and block_table exclude each other")
    if rotary_cos is not None and k is not None and {q.dtype, k.dtype} & set(_descales.FP8):
        raise Error("rotary_cos cannot turn a q or k of FP8; rotate them before they are quantised")
    batch = q.shape[0]
    # FlashAttention takes a side of the window that reaches past the cache as no limit.
    capacity = k_cache.shape[1] * (1 if block_table is None else block_table.shape[-1])
    left, right = (-1 if n >= capacity else n for n in window_size)
    options = _options(q, batch, softmax_scale, causal, (left, right), softcap, alibi_slopes)
    q, k_cache, v_cache = (x.transpose(1, 2) for x in (q, k_cache, v_cache))
    # A cache that is indexed by sequence is a pool of large pages.
    table = block_table if cache_batch_idx is None else cache_batch_idx[:, None]
    if table is None and k_cache.shape[0] > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    if cache_seqlens is None and table is not None:
        cache_seqlens = table.shape[1] * k_cache.shape[2]
    if cache_seqlens is None or isinstance(cache_seqlens, Tensor):
        lengths = cache_seqlens
    else:
        lengths = torch.full((batch,), cache_seqlens, dtype=torch.int32, device=q.device)

    # These may refuse, which they must do before the caches are written.
    if k is not None:
        refuse_gradients(q=q, alibi_slopes=alibi_slopes)
    descales = _descales.checked(q, k_cache, v_cache, batch, q_descale, k_descale, v_descale)
    given = _descales.operands(q, k_cache, v_cache, descales, shared=table is not None)
    if k is not None and v is not None and lengths is not None:
        k, v = k.transpose(1, 2), v.transpose(1, 2)
        if rotary_cos is not None and rotary_sin is not None:
            # Without a mask, every query has the first new position.
            q, k = (
                rope(
                    x,
                    rotary_cos,
                    rotary_sin,
                    lengths[:, None] + step * torch.arange(x.shape[2], device=q.device),
                    interleaved=rotary_interleaved,
                )
                for x, step in ((q, int(options["mask"] is not None)), (k, 1))
            )
            given = given._replace(q=q)
        k_side, k = _descales.written(k_cache, k, descales.k if descales else None)
        v_side, v = _descales.written(v_cache, v, descales.v if descales else None)
        append_kv(k_side, v_side, k, v, lengths, page_table=table)
        lengths = lengths + k.shape[2]
    options["kv_lengths"], options["kv_starts"] = lengths, cache_leftpad
    options["page_table"], options["partitions"] = table, num_splits if num_splits > 0 else None
    results = attention_by_token(*given[:3], return_lse=return_softmax_lse, **options)
    if not isinstance(results, tuple):
        return given.finish(results)
    return given.finish(results[0]), _their_lse(results[1])

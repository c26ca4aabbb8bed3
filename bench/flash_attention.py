"""FlashAttention-3 as vLLM builds it, which takes ragged queries only. FP8 has scales of 1."""

from collections.abc import Iterable, Sequence
from types import ModuleType

import torch
from torch import Tensor

from bench.caches import Pages, integers, starts_of
from bench.dense import Dense
from bench.peers import Call, fastest


def decode(
    fa3: ModuleType,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pages: Pages,
    splits: Iterable[int],
    queries: Sequence[int] = (),
    **options: object,
) -> Call:
    """q is `[tokens,H,D]` and the pools `[pages,size,Hkv,D]`. The schedule is made ahead.

    Each sequence has one query, unless `queries` says how many.
    """
    (_, heads, dim), (_, size, kv_heads, _) = q.shape, k.shape
    batch, counts = len(pages.lengths), queries or [1] * len(pages.lengths)
    rows = starts_of(counts)

    def with_splits(count: int) -> Call:
        both = {
            "cu_seqlens_q": rows,
            "max_seqlen_q": max(counts),
            "max_seqlen_k": max(pages.lengths),
            "causal": True,
            "num_splits": count,
        }
        schedule = fa3.get_scheduler_metadata(
            batch,
            num_heads_q=heads,
            num_heads_kv=kv_heads,
            headdim=dim,
            headdim_v=v.shape[-1],
            qkv_dtype=q.dtype,
            cache_seqlens=pages.kv_lengths,
            page_size=size,
            **both,
        )
        return lambda: fa3.flash_attn_varlen_func(
            q,
            k,
            v,
            seqused_k=pages.kv_lengths,
            block_table=pages.table,
            scheduler_metadata=schedule,
            fa_version=3,
            **both,
            **options,
        )[:, :, None]

    return fastest(map(with_splits, splits), cold=True)


def prefill(fa3: ModuleType, call: Dense) -> Call:
    """Keys are ragged, with packed heads or not, or in a batch whose schedule is made ahead."""
    (q, k, v), starts, most = call.ragged, starts_of(call.sequences), max(call.sequences)
    sizes = {"cu_seqlens_q": starts, "max_seqlen_q": most, "max_seqlen_k": most, "num_splits": 1}
    given = sizes | {
        "q": q,
        "softmax_scale": q.shape[-1] ** -0.5,
        "is_causal": call.causal,
        "window_size_left": call.window - 1 if call.window else -1,
        "window_size_right": 0 if call.window else -1,
        "softcap": call.softcap or 0.0,
        "s_aux": call.sinks,
        "is_rotary_interleaved": True,
        "sm_margin": 0,
        "cp_world_size": 1,
        "cp_rank": 0,
    }
    # Its function in Python does not pass `pack_gqa` on.
    op = torch.ops._vllm_fa3_C.fwd.default

    def with_setting(**setting: object) -> Call:
        arguments = [(given | setting).get(x.name) for x in op._schema.arguments]
        return lambda: call.by_head(op(*arguments)[0])

    packings = (None,) if q.shape == k.shape else (False, True)
    settings = [with_setting(k=k, v=v, cu_seqlens_k=starts, pack_gqa=x) for x in packings]
    if not (call.lengths or call.window or call.softcap):
        lengths = integers(call.sequences)
        schedule = fa3.get_scheduler_metadata(
            len(lengths),
            num_heads_q=q.shape[1],
            num_heads_kv=k.shape[1],
            headdim=q.shape[2],
            qkv_dtype=q.dtype,
            cache_seqlens=lengths,
            causal=call.causal,
            **sizes,
        )
        settings.append(
            with_setting(k=call.k, v=call.v, seqused_k=lengths, scheduler_metadata=schedule)
        )
    return fastest(settings, cold=False)

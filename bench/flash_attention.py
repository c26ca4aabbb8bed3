"""FlashAttention-3 as vLLM builds it, which takes ragged queries only. FP8 has scales of 1."""

import itertools
from collections.abc import Iterable, Sequence
from types import ModuleType

from torch import Tensor

from bench.caches import Pages, integers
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
    rows = integers([0, *itertools.accumulate(counts)])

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


def prefill(fa3: ModuleType, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Call:
    """The arrays are `[B,L,H,D]`. Keys are ragged, or in a batch whose schedule is made ahead."""
    batch, n, heads, dim = q.shape
    starts, lengths = integers(range(0, batch * n + 1, n)), integers([n] * batch)
    both = {
        "cu_seqlens_q": starts,
        "max_seqlen_q": n,
        "max_seqlen_k": n,
        "causal": causal,
        "num_splits": 1,
    }
    schedule = fa3.get_scheduler_metadata(
        batch,
        num_heads_q=heads,
        num_heads_kv=k.shape[2],
        headdim=dim,
        qkv_dtype=q.dtype,
        cache_seqlens=lengths,
        **both,
    )

    def with_keys(k: Tensor, v: Tensor, **options: Tensor) -> Call:
        return lambda: (
            fa3.flash_attn_varlen_func(q.flatten(0, 1), k, v, fa_version=3, **both, **options)
            .view(q.shape)
            .transpose(1, 2)
        )

    ragged = with_keys(k.flatten(0, 1), v.flatten(0, 1), cu_seqlens_k=starts)
    batched = with_keys(k, v, seqused_k=lengths, scheduler_metadata=schedule)
    return fastest((ragged, batched), cold=False)

"""Latent decode from pages of bf16, with a cold L2.

Each peer plans ahead, and has its fastest setting. Raddle's time includes its planning.
"""

import itertools
from collections.abc import Container, Iterator
from types import ModuleType

import torch
from torch import Tensor

import raddle
from bench.caches import Pages, integers, lengths_up_to
from bench.deepseek import DIM, HEADS, LATENT, OPERATIONS, PAGE, ROPE, SCALE, flashmla_decode
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import Call, fastest, if_installed

# Sequences, and the most keys of one.
SHAPES = [(1, 8192), (32, 8192), (128, 4096), (128, 16384)]


def _flash_attention(fa3: ModuleType, q: Tensor, pool: Tensor, pages: Pages) -> Call:
    """It takes the rope channels as q and k, and multiplies the latent ones by v."""
    (batch, heads, _), most = q.shape, max(pages.lengths)
    rows = integers(range(batch + 1))
    arrays = q[..., LATENT:], pool[..., LATENT:], pool[..., :LATENT]

    def with_splits(splits: int) -> Call:
        both = {
            "cu_seqlens_q": rows,
            "max_seqlen_q": 1,
            "max_seqlen_k": most,
            "causal": True,
            "num_splits": splits,
        }
        schedule = fa3.get_scheduler_metadata(
            batch,
            num_heads_q=heads,
            num_heads_kv=1,
            headdim=ROPE,
            headdim_v=LATENT,
            cache_seqlens=pages.kv_lengths,
            page_size=PAGE,
            **both,
        )
        return lambda: fa3.flash_attn_varlen_func(
            *arrays,
            q_v=q[..., :LATENT],
            seqused_k=pages.kv_lengths,
            block_table=pages.table,
            softmax_scale=SCALE,
            scheduler_metadata=schedule,
            fa_version=3,
            **both,
        )[:, :, None]

    return fastest(map(with_splits, (0, 1, 32)), cold=True)


def _flashinfer(flashinfer: ModuleType, q: Tensor, pool: Tensor, pages: Pages) -> Call:
    batch, heads, _ = q.shape
    rows, starts = integers(range(batch + 1)), integers([0, *itertools.accumulate(pages.counts)])
    parts = [part for x in (q, pool[:, :, 0]) for part in x.split([LATENT, ROPE], -1)]

    def with_backend(backend: str) -> Call:
        space = torch.zeros(384 << 20, dtype=torch.uint8, device="cuda")
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(space, backend=backend)
        sizes = heads, LATENT, ROPE, PAGE
        wrapper.plan(
            rows, starts, pages.order, pages.kv_lengths, *sizes, False, SCALE, q.dtype, pool.dtype
        )
        return lambda: wrapper.run(*parts)[:, :, None]

    return fastest(map(with_backend, ("fa2", "fa3")), cold=True)


def cell(heads: int, batch: int, most: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    pages = Pages(lengths_up_to(batch, most), PAGE)
    rows, pool = normal(batch, heads, DIM), normal(pages.total, PAGE, 1, DIM)
    q, k = rows[:, :, None], pool.transpose(1, 2)
    v, table, lengths = k[..., :LATENT], pages.table, pages.kv_lengths
    exact = pages.exact_decode(q, k, v, SCALE)
    return compare(
        {"heads": heads, "batch": batch, "keys": most if batch == 1 else f"up to {most}"},
        OPERATIONS * heads * sum(pages.lengths),
        {
            "raddle": lambda: raddle.attention(
                q, k, v, scale=SCALE, kv_lengths=lengths, page_table=table
            ),
            **if_installed(
                "FlashMLA", lambda peer: flashmla_decode(peer, rows[:, None], pool, table, lengths)
            ),
            **if_installed(
                "FlashAttention-3", lambda peer: _flash_attention(peer, rows, pool, pages)
            ),
            **if_installed("FlashInfer", lambda peer: _flashinfer(peer, rows, pool, pages)),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
        only=only,
        bytes_read=DIM * pool.element_size() * sum(pages.lengths),
    )


def cells(rounds: int) -> Iterator[Cell]:
    # A GPU has an eighth of the heads under eight-way tensor parallelism.
    for heads in (HEADS // 8, HEADS):
        for shape in SHAPES:
            yield cell(heads, *shape, rounds)

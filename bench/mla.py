"""Latent decode from pages of bf16, with a cold L2.

Each peer plans ahead, and has its fastest setting. Raddle's time includes its planning.
"""

from collections.abc import Container, Iterator
from types import ModuleType

from torch import Tensor

import raddle
from bench import flash_attention, flash_infer
from bench.caches import Pages, lengths_up_to
from bench.deepseek import DIM, HEADS, LATENT, OPERATIONS, PAGE, SCALE, flashmla_decode
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import Call, if_installed

# Sequences, and the most keys of one.
SHAPES = [(1, 8192), (32, 8192), (128, 4096), (128, 16384)]


def _flash_attention(fa3: ModuleType, q: Tensor, pool: Tensor, pages: Pages) -> Call:
    """It takes the rope channels as q and k, and multiplies the latent ones by v."""
    arrays = q[..., LATENT:], pool[..., LATENT:], pool[..., :LATENT]
    return flash_attention.decode(
        fa3, *arrays, pages, (0, 1, 32), q_v=q[..., :LATENT], softmax_scale=SCALE
    )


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
                "FlashMLA",
                lambda peer: flashmla_decode(peer, rows[:, None], pool, table, lengths),
                only,
            ),
            **if_installed(
                "FlashAttention-3", lambda peer: _flash_attention(peer, rows, pool, pages), only
            ),
            **if_installed(
                "FlashInfer", lambda peer: flash_infer.latent_decode(peer, rows, pool, pages), only
            ),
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

"""Causal prefill of ragged and paged batches, against the dense kernel on the same sequences."""

from collections.abc import Iterator

import torch

import raddle
from bench.caches import integers, paged
from bench.measure import Cell, compare, normal, relative_error

TOKENS, WIDTH = 16384, 2048


def _cell(dim: int, n: int, rounds: int) -> Cell:
    batch, heads, causal = TOKENS // n, WIDTH // dim, raddle.mask.causal()
    q, k, v = normal(3, batch, heads, n, dim)
    ragged = [x.transpose(1, 2).flatten(0, 1).contiguous() for x in (q, k, v)]
    offsets, pages = integers(range(0, TOKENS + 1, n)), paged(k, v, 16)
    last_q, last_k, last_v = (x[-1:, -1:].double() for x in (q, k, v))
    exact = torch.nn.functional.scaled_dot_product_attention(last_q, last_k, last_v, is_causal=True)
    return compare(
        {"D": dim, "n": n},
        4 * dim * batch * heads * n * (n + 1) / 2,
        {
            "raddle": lambda: raddle.attention(q, k, v, mask=causal),
            "raddle, ragged": lambda: (
                raddle.attention(*ragged, mask=causal, q_offsets=offsets, kv_offsets=offsets)
                .view(batch, n, heads, dim)
                .transpose(1, 2)
            ),
            "raddle, pages of 16": lambda: raddle.attention(q, mask=causal, **pages),
        },
        lambda result: relative_error(result[-1:, -1:], exact),
        rounds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for dim in (64, 128, 256):
        for n in (1024, 4096, 16384):
            yield _cell(dim, n, rounds)

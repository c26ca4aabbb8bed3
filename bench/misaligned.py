"""Calls on arrays that TMA cannot copy, against the same calls on aligned arrays."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

import raddle
from bench.measure import Cell, compare, normal, relative_error

# Batch, query heads, KV heads, queries, keys and head dim.
SHAPES = [
    (4, 16, 16, 4096, 4096, 64),
    (4, 16, 16, 4096, 4096, 128),
    (2, 8, 8, 4096, 4096, 256),
    (64, 12, 12, 197, 197, 64),
    (32, 32, 8, 1, 8192, 128),
]


def _moved(array: Tensor, offset: int, gap: int) -> Tensor:
    """A copy that starts `offset` elements into its memory, with `gap` more between its rows."""
    *outer, dim = array.shape
    memory = array.new_empty(offset + math.prod(outer) * (dim + gap))
    return memory[offset:].view(*outer, dim + gap)[..., :dim].copy_(array)


def cell(batch: int, heads: int, kv_heads: int, lq: int, lk: int, dim: int, rounds: int) -> Cell:
    q, (k, v) = normal(batch, heads, lq, dim), normal(2, batch, kv_heads, lk, dim)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True).double()
    shifted = _moved(q, 1, 0), _moved(k, 1, 0), _moved(v, 1, 0)
    spaced = _moved(q, 0, 1), _moved(k, 0, 1), _moved(v, 0, 1)
    return compare(
        {"batch": batch, "heads": f"{heads}/{kv_heads}", "queries": lq, "keys": lk, "D": dim},
        4 * dim * batch * heads * lq * lk,
        {
            "raddle": lambda: raddle.attention(q, k, v),
            "raddle, odd address": lambda: raddle.attention(*shifted),
            "raddle, odd stride": lambda: raddle.attention(*spaced),
        },
        lambda result: relative_error(result, expected),
        rounds,
        cold=lq == 1,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

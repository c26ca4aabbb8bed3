"""Decode: one query a sequence, with a cold L2."""

from collections.abc import Container, Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import raddle
from bench.caches import exact_decode, paged
from bench.measure import Cell, compare, normal, relative_error

# Batch, query heads, KV heads, keys and head dim.
SHAPES = [
    (1, 32, 8, 1024, 128),
    (1, 32, 8, 8192, 128),
    (1, 32, 8, 131072, 128),
    (16, 32, 8, 4096, 128),
    (64, 32, 8, 4096, 128),
    (256, 64, 8, 1024, 128),
    (64, 64, 8, 4096, 64),
    (32, 16, 8, 4096, 256),
]


def cell(
    batch: int,
    heads: int,
    kv_heads: int,
    n: int,
    dim: int,
    rounds: int,
    *,
    only: Container[str] = (),
) -> Cell:
    q, (k, v) = normal(batch, heads, 1, dim), normal(2, batch, kv_heads, n, dim)
    k_by_token, v_by_token = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (k, v))
    exact, sixteens, ones = exact_decode(q, k, v), paged(k, v, 16), paged(k, v, 1)

    def peer(backend: SDPBackend) -> torch.Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, enable_gqa=True)

    return compare(
        {"batch": batch, "heads": f"{heads}/{kv_heads}", "keys": n, "D": dim},
        4 * dim * n * batch * heads,
        {
            "raddle": lambda: raddle.attention(q, k, v),
            "cuDNN": lambda: peer(SDPBackend.CUDNN_ATTENTION),
            "FlashAttention-2": lambda: peer(SDPBackend.FLASH_ATTENTION),
            "raddle, BSNH": lambda: raddle.attention(q, k_by_token, v_by_token),
            "raddle, pages of 16": lambda: raddle.attention(q, **sixteens),
            "raddle, pages of 1": lambda: raddle.attention(q, **ones),
            "raddle, invariant": lambda: raddle.attention(q, k, v, invariant=True),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
        only=only,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

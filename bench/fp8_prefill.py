"""Prefill from E4M3 keys and values, stored as `[B,L,H,D]`.

Every contender reads the same values. The peers take q in FP8 too, and may plan ahead.
"""

import itertools
from collections.abc import Container, Iterator

import torch

import raddle
from bench.codes import E4M3, with_one_scale
from bench.dense import Dense
from bench.measure import FP8_ATTENTION_LIMIT, FP8_PEER_LIMIT, Cell, Check, compare, normal
from bench.prefill import TOKENS, WIDTH, error_against, fast_peers

SHAPES = list(itertools.product((128, 256), (False, True), (4096, 16384)))


def cell(dim: int, causal: bool, n: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    batch, heads = TOKENS // n, WIDTH // dim
    q, k, v = (normal(batch, n, heads, dim).transpose(1, 2) for _ in range(3))
    q8, k8, v8 = map(with_one_scale, (q, k, v))
    mask = raddle.mask.causal() if causal else None
    whole = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)
    error_of = error_against(whole, q, k, v, causal)
    pairs = n * (n + 1) // 2 if causal else n * n
    q1, k1, v1 = (x.transpose(1, 2).to(E4M3) for x in (q, k, v))
    peers = fast_peers(Dense(q1, k1, v1, causal), only)
    return compare(
        {"D": dim, "mask": "causal" if causal else "full", "n": n},
        4 * dim * pairs * batch * heads,
        {
            "raddle": lambda: raddle.attention(q8, k8, v8, mask=mask),
            "raddle, 16-bit q": lambda: raddle.attention(q, k8, v8, mask=mask),
            "raddle, bf16": lambda: raddle.attention(q, k, v, mask=mask),
            **peers,
        },
        error_of,
        rounds,
        only=only,
        checks={
            "raddle": Check(error_of, FP8_ATTENTION_LIMIT),
            **dict.fromkeys(peers, Check(error_of, FP8_PEER_LIMIT)),
        },
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

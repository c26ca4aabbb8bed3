"""Prefill: 16,384 tokens in sequences of n, with 2048 / D heads."""

import itertools
import math
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import raddle
from bench.measure import Cell, compare, normal, relative_error

TOKENS, WIDTH = 16384, 2048
SHAPES = list(itertools.product((64, 128, 256), (False, True), (1024, 4096, 16384)))


def _exact(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """One head, in f64."""
    scores = q.double() @ k.double().T / math.sqrt(q.shape[-1])
    if causal:
        scores.masked_fill_(torch.ones_like(scores, dtype=torch.bool).triu_(1), -math.inf)
    return scores.softmax(-1) @ v.double()


def error_against(
    whole: Tensor, q: Tensor, k: Tensor, v: Tensor, causal: bool
) -> Callable[[Tensor], float]:
    """Checks the first and last heads against f64, and all of them against a peer's result."""
    exact = {at: _exact(q[at], k[at], v[at], causal) for at in [(0, 0), (-1, -1)]}
    whole = whole.double()

    def error_of(result: Tensor) -> float:
        parts = [relative_error(result[at], expected) for at, expected in exact.items()]
        return max(relative_error(result, whole), *parts)

    return error_of


def cell(dim: int, causal: bool, n: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    batch, heads = TOKENS // n, WIDTH // dim
    q, k, v = (normal(batch, heads, n, dim) for _ in range(3))
    out = torch.full_like(q, math.nan)
    mask = raddle.mask.causal() if causal else None

    def peer(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)

    error_of = error_against(peer(SDPBackend.EFFICIENT_ATTENTION), q, k, v, causal)
    pairs = n * (n + 1) // 2 if causal else n * n
    return compare(
        {"D": dim, "mask": "causal" if causal else "full", "n": n},
        4 * dim * pairs * batch * heads,
        {
            "raddle": lambda: raddle.attention(q, k, v, mask=mask, out=out),
            "cuDNN": lambda: peer(SDPBackend.CUDNN_ATTENTION),
            "FlashAttention-2": lambda: peer(SDPBackend.FLASH_ATTENTION),
        },
        error_of,
        rounds,
        only=only,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

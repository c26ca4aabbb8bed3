"""Prefill: 16,384 tokens in sequences of n, with 2048 / D heads, stored as `[B,L,H,D]`."""

import itertools
import math
from collections.abc import Callable, Container, Iterator

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import raddle
from bench import flash_attention, flash_attention4, flash_infer
from bench.dense import Dense
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import Call, if_installed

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


def fast_peers(call: Dense, only: Container[str]) -> dict[str, Call]:
    """Those that are installed, and take the call."""
    peers: dict[str, Call] = {}
    if not call.needs_functions:
        peers |= if_installed("FlashAttention-3", lambda x: flash_attention.prefill(x, call), only)
    if call.q.dtype == torch.bfloat16:
        peers |= if_installed("FlashAttention-4", lambda x: flash_attention4.prefill(x, call), only)
    if not call.needs_functions and call.sinks is None:
        peers |= if_installed("FlashInfer", lambda x: flash_infer.prefill(x, call), only)
    return peers


def cell(
    dim: int,
    causal: bool,
    n: int,
    rounds: int,
    *,
    batch: int | None = None,
    heads: tuple[int, int] | None = None,
    only: Container[str] = (),
) -> Cell:
    """`heads` are those of the queries and of the keys."""
    batch, heads = batch or TOKENS // n, heads or (WIDTH // dim, WIDTH // dim)
    q, (k, v) = normal(batch, n, heads[0], dim), normal(2, batch, n, heads[1], dim)
    peers = fast_peers(Dense(q, k, v, causal), only)
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = torch.full_like(q, math.nan)
    mask = raddle.mask.causal() if causal else None

    def peer(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=causal, enable_gqa=q.shape != k.shape
            )

    error_of = error_against(peer(SDPBackend.FLASH_ATTENTION), q, k, v, causal)
    pairs = n * (n + 1) // 2 if causal else n * n
    return compare(
        {"D": dim, "mask": "causal" if causal else "full", "n": n},
        4 * dim * pairs * batch * heads[0],
        {
            "raddle": lambda: raddle.attention(q, k, v, mask=mask, out=out),
            "cuDNN": lambda: peer(SDPBackend.CUDNN_ATTENTION),
            "FlashAttention-2": lambda: peer(SDPBackend.FLASH_ATTENTION),
            **peers,
        },
        error_of,
        rounds,
        only=only,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

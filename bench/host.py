"""The time that the host spends in a warm call from Python, while the GPU keeps up."""

import functools
import statistics
import time
from collections.abc import Iterator

import torch

import raddle
from bench.measure import Cell, Contender, compare, normal, relative_error

# Batch, query heads, KV heads, queries and keys. Causal where there are as many of both.
SHAPES = [(1, 8, 8, 128, 128), (1, 32, 8, 512, 512), (1, 32, 8, 1, 128), (1, 32, 8, 1, 4096)]
CALLS = 100


def host_seconds(call: Contender, cold: bool) -> float:
    laps = []
    for _ in range(21):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(CALLS):
            call()
        laps.append((time.perf_counter() - start) / CALLS)
    return statistics.median(laps)


def cells(rounds: int) -> Iterator[Cell]:
    for batch, heads, kv_heads, lq, lk in SHAPES:
        q, (k, v) = normal(batch, heads, lq, 128), normal(2, batch, kv_heads, lk, 128)
        peer = functools.partial(
            torch.nn.functional.scaled_dot_product_attention,
            is_causal=lq == lk,
            enable_gqa=heads != kv_heads,
        )
        mask = raddle.mask.causal() if lq == lk else None
        yield compare(
            {"batch": batch, "heads": f"{heads}/{kv_heads}", "queries": lq, "keys": lk},
            0,
            {
                "raddle": functools.partial(raddle.attention, q, k, v, mask=mask),
                "PyTorch": functools.partial(peer, q, k, v),
            },
            functools.partial(relative_error, expected=peer(q.double(), k.double(), v.double())),
            rounds,
            timer=host_seconds,
        )

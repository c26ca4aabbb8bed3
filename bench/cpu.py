"""f32 prefill and decode on the CPU, against `scaled_dot_product_attention` on as many threads."""

import functools
import os
import statistics
import time
from collections.abc import Iterator

import torch

import raddle
from bench.measure import Cell, Contender, compare, relative_error

# Batch, query heads, KV heads, queries, keys, head dim, and whether the mask is causal.
SHAPES = [
    (1, 8, 8, 1024, 1024, 64, False),
    (1, 8, 8, 1024, 1024, 128, False),
    (1, 8, 2, 2048, 2048, 64, True),
    (1, 8, 2, 2048, 2048, 128, True),
    (1, 8, 8, 1024, 1024, 32, False),
    (1, 8, 8, 1024, 1024, 72, False),
    (1, 8, 8, 1024, 1024, 80, False),
    (8, 12, 12, 128, 128, 64, True),
    (1, 32, 8, 1, 4096, 128, False),
    (1, 32, 32, 1, 4096, 128, False),
    (16, 12, 12, 1, 1024, 64, False),
    (8, 16, 8, 1, 2048, 128, False),
    (1, 9, 3, 1, 512, 64, False),
]


def _seconds(call: Contender, cold: bool) -> float:
    # Each library's threads spin for a while after its last call.
    time.sleep(0.1)
    laps = []
    for _ in range(11):
        start = time.perf_counter()
        call()
        laps.append(time.perf_counter() - start)
    return statistics.median(laps)


def _cell(
    batch: int, heads: int, kv_heads: int, lq: int, lk: int, dim: int, causal: bool, rounds: int
) -> Cell:
    q, (k, v) = torch.randn(batch, heads, lq, dim), torch.randn(2, batch, kv_heads, lk, dim)
    peer = functools.partial(
        torch.nn.functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True
    )
    exact, mask = peer(q.double(), k.double(), v.double()), raddle.mask.causal() if causal else None
    return compare(
        {
            "batch": batch,
            "heads": f"{heads}/{kv_heads}",
            "queries": lq,
            "keys": lk,
            "D": dim,
            "mask": "causal" if causal else "full",
        },
        4 * dim * batch * heads * (lq * (lq + 1) // 2 if causal else lq * lk),
        {"raddle": lambda: raddle.attention(q, k, v, mask=mask), "PyTorch": lambda: peer(q, k, v)},
        lambda result: relative_error(result, exact),
        rounds,
        timer=_seconds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    torch.set_num_threads(
        int(os.environ.setdefault("RADDLE_NUM_THREADS", str(len(os.sched_getaffinity(0)))))
    )
    for shape in SHAPES:
        yield _cell(*shape, rounds)

"""Decode under a window, in caches of several lengths, against the window's keys alone."""

from collections.abc import Iterator

import raddle
from bench.caches import exact_decode, integers
from bench.measure import Cell, compare, normal, relative_error

BATCH, HEADS, KV_HEADS, DIM, WINDOW = 16, 32, 8, 128, 4096


def _cell(n: int, rounds: int) -> Cell:
    q, (k, v) = normal(BATCH, HEADS, 1, DIM), normal(2, BATCH, KV_HEADS, n, DIM)
    last = [x[:, :, -WINDOW:].contiguous() for x in (k, v)]
    exact, lengths = exact_decode(q, *last), integers([n] * BATCH)
    return compare(
        {"keys": n},
        4 * DIM * BATCH * HEADS * WINDOW,
        {
            "raddle": lambda: raddle.attention(
                q, k, v, mask=raddle.mask.window(WINDOW), kv_lengths=lengths
            ),
            "raddle, the window's keys alone": lambda: raddle.attention(q, *last),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
    )


def cells(rounds: int) -> Iterator[Cell]:
    for n in (4096, 30000, 131072):
        yield _cell(n, rounds)

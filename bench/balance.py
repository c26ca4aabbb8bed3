"""Decode of one long sequence among short ones, against an even batch of the same bytes."""

from collections.abc import Iterator

import torch

import raddle
from bench.caches import exact_decode, integers
from bench.measure import Cell, compare, normal, relative_error

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
LONG, SHORT, BATCH = 100_000, 500, 64


def _cell(lengths: list[int], name: str, rounds: int) -> Cell:
    q, longest = normal(BATCH, HEADS, 1, DIM), max(lengths)
    counts = [-(-n // PAGE) for n in lengths]
    pool = normal(2, sum(counts), KV_HEADS, PAGE, DIM)
    whole = pool.new_empty(2, BATCH, KV_HEADS, longest, DIM)
    table = integers([[-1] * max(counts)] * BATCH)
    exact = torch.empty_like(q, dtype=torch.float64)
    for b, pages in enumerate(torch.randperm(sum(counts), device="cuda").split(counts)):
        table[b, : counts[b]] = pages
        own = pool[:, pages].transpose(1, 2).flatten(2, 3)[:, None, :, : lengths[b]]
        whole[:, b : b + 1, :, : lengths[b]] = own
        exact[b] = exact_decode(q[b : b + 1], *own)[0]
    given = integers(lengths)
    return compare(
        {"lengths": name},
        4 * DIM * HEADS * sum(lengths),
        {
            "raddle": lambda: raddle.attention(q, *whole, kv_lengths=given),
            "raddle, pages of 16": lambda: raddle.attention(
                q, *pool, kv_lengths=given, page_table=table
            ),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
    )


def cells(rounds: int) -> Iterator[Cell]:
    shorts = [SHORT] * (BATCH - 1)
    mean = (LONG + sum(shorts)) // BATCH
    yield _cell([mean] * BATCH, f"{BATCH} of {mean}", rounds)
    yield _cell([LONG, *shorts], f"{LONG}, then {len(shorts)} of {SHORT}", rounds)
    yield _cell([*shorts, LONG], f"{len(shorts)} of {SHORT}, then {LONG}", rounds)

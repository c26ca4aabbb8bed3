"""`build_mask`, against filling the same bytes with one value."""

from collections.abc import Iterator

import torch

import raddle
from bench.measure import Cell, compare, normal

SIZE = 8192


def _cell(mask: raddle.mask.Mask, window: int, rounds: int) -> Cell:
    built, filled = normal(2, SIZE, SIZE)
    hidden = torch.full_like(built, -torch.inf)
    exact = hidden.triu(1) + hidden.tril(-window)
    return compare(
        {"mask": repr(mask)},
        0,
        {
            "raddle": lambda: raddle.build_mask(mask, SIZE, SIZE, like=built, out=built),
            "fill_": lambda: filled.fill_(1),
        },
        lambda result: float((result != (exact if result is built else 1)).any()),
        rounds,
    )


def cells(rounds: int) -> Iterator[Cell]:
    yield _cell(raddle.mask.causal(), SIZE, rounds)
    yield _cell(raddle.mask.window(1024), 1024, rounds)

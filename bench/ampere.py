"""The code for sm_80 against FlashAttention-2, which uses the same instructions."""

import dataclasses
from collections.abc import Iterator

from bench import decode, prefill
from bench.measure import Cell, targeting

CONTENDERS = ("raddle", "FlashAttention-2")


def cells(rounds: int) -> Iterator[Cell]:
    with targeting("sm_80"):
        found = [prefill.cell(*shape, rounds, only=CONTENDERS) for shape in prefill.SHAPES]
        found += [decode.cell(*shape, rounds, only=CONTENDERS) for shape in decode.SHAPES]
    for cell in found:
        name = ", ".join(f"{key} {value}" for key, value in cell.problem.items())
        yield dataclasses.replace(cell, problem={"problem": name})

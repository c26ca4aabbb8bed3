"""The hand-written tile matmul of examples/, which shows that the lowering is general."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch

import raddle
from bench.measure import Cell, compare, normal, relative_error

SIZE = 8192


def cells(rounds: int) -> Iterator[Cell]:
    module = raddle.compile((Path(__file__).parents[1] / "examples/matmul.mlir").read_bytes())
    a, b = normal(SIZE, SIZE), normal(SIZE, SIZE)
    out = torch.full_like(a, math.nan)
    exact = a.double() @ b.double()
    yield compare(
        {"M = N = K": SIZE},
        2 * SIZE**3,
        {"raddle": lambda: module.matmul(a, b, out=out), "torch.matmul": lambda: a @ b},
        lambda result: relative_error(result, exact),
        rounds,
    )

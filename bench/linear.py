"""`linalg.matmul` in a graph against `torch.matmul`, on a model's projections, with a cold L2."""

import functools
from collections.abc import Iterator

import torch

import raddle
from bench.measure import Cell, brief_seconds, compare, normal, relative_error

ROWS = (1, 16, 17, 64, 65, 128, 256, 257, 512, 513, 2048, 8192)
WEIGHTS = [(4096, 1024), (4096, 4096), (4096, 14336), (14336, 4096)]


def _function(depth: int, columns: int) -> raddle.Function:
    x, w, y = (
        f"tensor<{shape}xbf16>" for shape in (f"?x{depth}", f"{depth}x{columns}", f"?x{columns}")
    )
    text = f"""func.func @f(%x: {x}, %w: {w}) -> {y} {{
      %first = arith.constant 0 : index
      %zero = arith.constant 0.0 : bf16
      %rows = tensor.dim %x, %first : {x}
      %room = tensor.empty(%rows) : {y}
      %zeros = linalg.fill ins(%zero : bf16) outs(%room : {y}) -> {y}
      %y = linalg.matmul ins(%x, %w : {x}, {w}) outs(%zeros : {y}) -> {y}
      return %y : {y}
    }}"""
    return raddle.compile(text)["f"]


def cells(rounds: int) -> Iterator[Cell]:
    for depth, columns in WEIGHTS:
        function, w = _function(depth, columns), normal(depth, columns)
        for rows in ROWS:
            x = normal(rows, depth)
            yield compare(
                {"K": depth, "N": columns, "M": rows},
                2 * rows * depth * columns,
                {
                    "raddle": functools.partial(function, x, w),
                    "torch.matmul": functools.partial(torch.matmul, x, w),
                },
                functools.partial(relative_error, expected=x.double() @ w.double()),
                rounds,
                cold=True,
                timer=brief_seconds,
            )

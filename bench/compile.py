"""The processor's time to compile graphs of many layers, and formulas of many ops."""

import os
import statistics
import tempfile
from collections.abc import Callable, Iterator
from unittest import mock

import torch

import raddle
from bench.measure import Cell

TARGETS = ("sm_90a", "sm_80", "cpu")


def _zeros(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return torch.zeros(shape, dtype=dtype)


def _attention_layers(count: int) -> str:
    cos, lengths = _zeros(16, 64, dtype=torch.float32), _zeros(2, dtype=torch.int32)

    def step(
        q: torch.Tensor, layers: list[list[torch.Tensor]], lengths: torch.Tensor
    ) -> torch.Tensor:
        for k, v, k_cache, v_cache in layers:
            q, k = (raddle.rope(x, cos, cos, lengths[:, None]) for x in (q, k))
            raddle.append_kv(k_cache, v_cache, k, v, lengths)
            q = raddle.attention(q, k_cache, v_cache, kv_lengths=lengths + 1)
        return q

    layers = [[_zeros(2, 8, rows, 128) for rows in (1, 1, 16, 16)] for _ in range(count)]
    return raddle.jit(step).mlir(_zeros(2, 32, 1, 128), layers, lengths)


def _expert_layers(count: int) -> str:
    def step(x: torch.Tensor, layers: list[list[torch.Tensor]]) -> torch.Tensor:
        for logits, w_in, w_out in layers:
            x = raddle.moe(x, w_in, w_out, *raddle.moe_route(logits, 2))
        return x

    layers = [[_zeros(3, 8), _zeros(8, 128, 128), _zeros(8, 64, 128)] for _ in range(count)]
    return raddle.jit(step).mlir(_zeros(3, 128), layers)


def _chained_tanh(count: int) -> str:
    def score(s: object, *_: object) -> object:
        for _step in range(count):
            s = raddle.math.tanh(s)
        return s

    x = _zeros(1, 2, 2, 64, dtype=torch.float32)
    return raddle.jit(raddle.attention).mlir(x, x, x, score=score)


PROGRAMS: dict[str, tuple[Callable[[int], str], tuple[int, ...]]] = {
    "layers of attention": (_attention_layers, (1, 8, 32, 80, 320)),
    "layers of experts": (_expert_layers, (1, 80)),
    "chained tanh": (_chained_tanh, (1, 30, 1000)),
}


def _seconds(text: str, target: str) -> float:
    """With that of `ptxas`. The disk cache is new, so it cannot answer."""
    with tempfile.TemporaryDirectory() as new, mock.patch.dict(os.environ, RADDLE_CACHE_DIR=new):
        before = sum(os.times()[:4])
        raddle.compile(text, target)
        return sum(os.times()[:4]) - before


def cells(rounds: int) -> Iterator[Cell]:
    for name, (write, counts) in PROGRAMS.items():
        for count in counts:
            text = write(count)
            seconds = {
                f"raddle, {target}": statistics.median(
                    _seconds(text, target) for _ in range(rounds)
                )
                for target in TARGETS
            }
            yield Cell({"program": name, "count": count}, seconds, dict.fromkeys(seconds, 0), {})

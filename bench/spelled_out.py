"""Spelled-out attention under `torch.compile`, with Raddle's backend and without."""

import functools
import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

import raddle.torch
from bench.measure import ERROR_LIMIT, Cell, Check, compare, normal, relative_error

BATCH, HEADS, TOKENS, DIM = 2, 32, 4096, 128
WINDOW, CAP = 1024, 50.0
VARIANTS = ("softcap", "ALiBi", "window")


def attend(variant: str, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """All variants are causal."""
    places = torch.arange(q.shape[2], device=q.device)
    behind = places[:, None] - places
    scores, hidden = q @ k.mT / math.sqrt(DIM), behind < 0
    if variant == "softcap":
        scores = CAP * torch.tanh(scores / CAP)
    elif variant == "ALiBi":
        slopes = 2 ** (-8 / HEADS * torch.arange(1, HEADS + 1, device=q.device))
        scores = scores - slopes[: q.shape[1], None, None] * behind
    else:
        hidden = hidden | (behind >= WINDOW)
    return scores.masked_fill(hidden, -math.inf).softmax(-1).to(v.dtype) @ v


def compiled(function: Callable[..., Tensor], *arrays: Tensor) -> dict[str, Callable[[], Tensor]]:
    backends: dict[str, raddle.torch.Backend | str] = {
        "raddle": raddle.torch.Backend(),
        "Inductor": "inductor",
    }
    return {
        name: functools.partial(torch.compile(function, backend=backend, dynamic=False), *arrays)
        for name, backend in backends.items()
    }


def cell(variant: str, rounds: int) -> Cell:
    arrays = [normal(BATCH, HEADS, TOKENS, DIM) for _ in range(3)]
    exact = attend(variant, *(x[:1, :1].double() for x in arrays))

    def error_of(out: Tensor) -> float:
        return relative_error(out[:1, :1], exact)

    return compare(
        {"variant": variant},
        4 * BATCH * HEADS * DIM * TOKENS**2,
        compiled(functools.partial(attend, variant), *arrays),
        error_of,
        rounds,
        # It rounds the scores to bf16.
        checks={"Inductor": Check(error_of, 2 * ERROR_LIMIT)},
    )


def cells(rounds: int) -> Iterator[Cell]:
    for variant in VARIANTS:
        yield cell(variant, rounds)

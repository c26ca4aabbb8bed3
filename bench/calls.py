"""The host's time in other forms of a warm call, each against the plainest form that does as much.

Arrays are tiny, so that the time is the host's even on the CPU.
"""

import functools
from collections.abc import Callable, Iterator

import cupy
import torch
from torch import Tensor

import raddle
from bench.host import host_seconds
from bench.measure import Cell, Contender, compare, relative_error


def _step(
    q: Tensor, k: Tensor, v: Tensor, caches: list[Tensor], angles: list[Tensor], lengths: Tensor
) -> Tensor:
    q = raddle.rope(q, angles[0], angles[1], lengths[:, None])
    k = raddle.rope(k, angles[0], angles[1], lengths[:, None])
    raddle.append_kv(caches[0], caches[1], k, v, lengths)
    return raddle.attention(q, caches[0], caches[1], kv_lengths=lengths + 1)


def forms(device: str) -> Iterator[tuple[str, Contender, Callable[[], Tensor]]]:
    """Each form's name, its call, and the plain call with the same result."""
    with torch.device(device):
        q, k, v, *caches = (torch.randn(1, 2, n, 64).half() for n in (1, 1, 1, 8, 8))
        angles = [torch.rand(8, 32), torch.rand(8, 32)]
        lengths, everything, zeros = torch.tensor([3]), torch.tensor([8]), torch.zeros(2)
    plain = functools.partial(raddle.attention, q, *caches)

    def score(s: Tensor, b: Tensor, h: Tensor, p: Tensor, j: Tensor) -> Tensor:
        return s - zeros[h] * (p - j)

    other: Callable[[Tensor], object] = cupy.from_dlpack if device == "cuda" else Tensor.numpy
    yield (
        "CuPy's arrays" if device == "cuda" else "NumPy's arrays",
        functools.partial(raddle.attention, *map(other, (q, *caches))),
        plain,
    )
    yield (
        "a mask that reads an array",
        functools.partial(plain, mask=raddle.mask.prefix(everything)),
        plain,
    )
    yield (
        "a traced score that reads one",
        functools.partial(plain, score=raddle.torch.trace_score(score)),
        plain,
    )
    yield "that score as a function", functools.partial(plain, score=score), plain
    given = q, k, v, caches, angles, lengths
    yield (
        "a step under jit",
        functools.partial(raddle.jit(_step), *given),
        functools.partial(_step, *given),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for device in ("cuda", "cpu"):
        for name, form, plain in forms(device):
            yield compare(
                {"device": device, "form": name},
                0,
                {"raddle": form, "the plain call": plain},
                functools.partial(_error, plain().double()),
                rounds,
                timer=host_seconds,
            )


def _error(expected: Tensor, result: object) -> float:
    return relative_error(torch.utils.dlpack.from_dlpack(result), expected)

"""How every contender is checked and timed."""

import functools
import os
import statistics
import time
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Generic, TypeVar
from unittest import mock

import torch
from torch import Tensor

Contender = Callable[[], object]
_Result = TypeVar("_Result")

ERROR_LIMIT = 6e-3
# What Raddle promises where a call asks for FP8 arithmetic.
FP8_ATTENTION_LIMIT, FP8_MATMUL_LIMIT, FP8_LAYER_LIMIT = 0.04, 0.005, 0.025
# For a peer that rounds its softmax weights or its rows to FP8, against a result that does not.
FP8_PEER_LIMIT = 0.08
SHORT_CALL = 50e-6
# It lets the card's clock recover, so that no contender inherits another's heat.
PAUSE = 0.1
# The cycles that the GPU idles while the host queues replays. A launch can outlast a short call.
HEAD_START = 6_000_000


@dataclass(frozen=True)
class Cell:
    """One problem. Each mapping has "raddle", its peers, and any other forms of Raddle's call."""

    problem: Mapping[str, object]
    seconds: dict[str, float]
    tflops: dict[str, float]
    errors: dict[str, float]
    bandwidth: float | None = None
    """The GB/s at which "raddle" reads its cache or its weights, in the tables that count them."""

    @property
    def speedup(self) -> float | None:
        peers = [t for name, t in self.seconds.items() if not name.startswith("raddle")]
        return min(peers) / self.seconds["raddle"] if peers else None


@dataclass(frozen=True)
class Check(Generic[_Result]):
    error_of: Callable[[_Result], float]
    limit: float


def normal(*shape: int) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float((actual.double() - expected).norm() / expected.norm())


@contextmanager
def targeting(target: str) -> Iterator[None]:
    """Makes Raddle's calls compile for `target`."""
    with mock.patch.dict(os.environ, RADDLE_TARGET=target):
        yield


@functools.cache
def _evictor() -> Tensor:
    """Reading it evicts the L2 without leaving lines that must be written back.

    All contenders share one, since a new allocation can move a kernel's time by 13%.
    """
    return torch.zeros(64 << 20, dtype=torch.int32, device="cuda")


def _median_replay(call: Contender, replays: int, cold: bool, pause: float = PAUSE) -> float:
    evictor = _evictor()
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
    # Kernels stay in the green context of the stream that captured them. The default stream cannot
    # capture, and with None PyTorch picks another.
    with torch.cuda.graph(graph, stream=None if stream == torch.cuda.default_stream() else stream):
        call()
    time.sleep(pause)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(replays)]
    torch.cuda._sleep(HEAD_START)
    for start, end in events:
        if cold:
            evictor.max()
        start.record()
        graph.replay()
        end.record()
    torch.cuda.synchronize()
    return float(statistics.median(start.elapsed_time(end) for start, end in events)) / 1e3


def seconds(call: Contender, cold: bool = False) -> float:
    """The time of one whole call, replayed from a CUDA graph."""
    for _ in range(2):
        call()
    torch.cuda.synchronize()
    estimate = _median_replay(call, 20, cold)
    if estimate >= SHORT_CALL:
        return estimate
    return statistics.median(_median_replay(call, 100, cold) for _ in range(5))


def brief_seconds(call: Contender, cold: bool = False) -> float:
    """A quicker `seconds` for sweeps of many calls: one capture, and a shorter pause."""
    return _median_replay(call, 15, cold, pause=0.02)


def wall_seconds(call: Contender) -> float:
    """The time until the GPU has finished a call that Python makes, without a graph."""
    torch.cuda.synchronize()
    time.sleep(PAUSE)
    start = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def compare(
    problem: Mapping[str, object],
    operations: float,
    contenders: Mapping[str, Callable[[], _Result]],
    error_of: Callable[[_Result], float],
    rounds: int,
    cold: bool = False,
    timer: Callable[[Contender, bool], float] = seconds,
    only: Container[str] = (),
    checks: Mapping[str, Check[_Result]] | None = None,
    bytes_read: int | None = None,
) -> Cell:
    """Checks every contender, then times them in turn, `rounds` times, and takes medians.

    A contender that has no entry in `checks` must keep `error_of` under `ERROR_LIMIT`.
    """
    contenders = {name: call for name, call in contenders.items() if not only or name in only}
    checks = dict.fromkeys(contenders, Check(error_of, ERROR_LIMIT)) | dict(checks or {})
    errors = {name: checks[name].error_of(call()) for name, call in contenders.items()}
    for name, error in errors.items():
        if not error < checks[name].limit:
            raise SystemExit(f"{name} is wrong for {problem}: its relative error is {error:.2g}")
    laps = [{name: timer(call, cold) for name, call in contenders.items()} for _ in range(rounds)]
    times = {name: statistics.median(lap[name] for lap in laps) for name in contenders}
    tflops = {name: operations / t / 1e12 for name, t in times.items()}
    bandwidth = bytes_read / times["raddle"] / 1e9 if bytes_read and "raddle" in times else None
    return Cell(problem, times, tflops, errors, bandwidth)

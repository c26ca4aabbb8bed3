"""`benchmark`: the time of a user's call, beside the least that its GPU would allow."""

import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from raddle import _native
from raddle._explaining.plans import OpPlan, Plan, Planned, watch
from raddle._native import Error
from raddle._run.status import check

_BATCHES, _BATCH_SECONDS = 9, 0.02
# A longer batch would fill the GPU's queue, and the host would then wait for it.
_MOST_CALLS = 100
# What a multiprocessor's tensor cores do on 16-bit floats in a cycle, by compute capability.
_OPERATIONS_A_CYCLE = {80: 2048, 86: 1024, 89: 1024, 90: 4096}


class _Work(NamedTuple):
    operations: float
    bytes: float
    fp8: bool


def _work_of(op: Planned) -> _Work | None:
    entry, call = op.entry, op.call
    if entry["op"] == "grouped_matmul":
        return _Work(entry["operations"], entry["bytes"], entry["fp8"])
    if not call or not op.sight:
        return None
    try:
        pairs, keys = op.sight.totals()
    except Error:
        # A mask under `jit` may read a result that no longer exists, for one.
        return None
    depth, rows = call.q[-1], math.prod(call.q[:-1])
    own = (depth + call.value_dim) * call.element_bytes
    if entry["op"] == "attention_grad":
        # Five products; each array and its gradient.
        operations = pairs * (6 * depth + 4 * call.value_dim)
        return _Work(operations, 2 * own * (rows + keys * call.k[1]), False)
    read = keys * call.k[1] * entry["key_bytes"]
    return _Work(2 * pairs * (depth + call.value_dim), own * rows + read, entry["fp8"])


def _least_seconds(works: list[_Work], gpu: int) -> tuple[float, str]:
    """With what bounds most of them."""
    _, capability, hertz, bandwidth = _native.gpu_info(gpu)
    rate = _OPERATIONS_A_CYCLE.get(capability, math.inf) * hertz * _native.gpu_multiprocessors(gpu)
    bounds = {"the tensor cores": 0.0, "memory": 0.0}
    for work in works:
        times = work.operations / (2 * rate if work.fp8 else rate), work.bytes / bandwidth
        seconds, name = max(zip(times, bounds, strict=True))
        bounds[name] += seconds
    return sum(bounds.values()), max(bounds, key=lambda name: bounds[name])


@dataclass(frozen=True)
class Timing:
    """What `benchmark` found for one call; `str()` says it in words."""

    seconds: float
    host_seconds: float
    """Until the call returned. On a GPU, its kernels go on after that."""
    operations: float
    """The multiplications and additions that Raddle's ops need. Hidden keys count for nothing."""
    bytes: float
    """The least that those ops move to and from memory."""
    least_seconds: float | None
    """What they would take at the GPU's peak rates. It is None on the CPU."""
    bound: str | None
    """Which of those rates sets it: that of "memory", or of "the tensor cores"."""
    uncounted: tuple[str, ...]
    """The ops that those four leave out."""
    plans: tuple[Plan | OpPlan, ...] = field(repr=False)

    def __str__(self) -> str:
        lines = [f"{self.seconds * 1e6:,.1f} us a call"]
        if self.bytes:
            lines[0] += f": {self.operations / self.seconds / 1e12:,.3g} TFLOP/s"
            lines[0] += f" and {self.bytes / self.seconds / 1e9:,.1f} GB/s"
        if least := self.least_seconds:
            lines.append(
                f"{least / self.seconds:.0%} of the GPU's limit: {self.bound} would allow "
                f"{least * 1e6:,.1f} us"
            )
            if self.host_seconds > 0.9 * self.seconds:
                lines.append("the GPU waits for the host; capture the call in a CUDA graph")
        if self.uncounted:
            lines.append(f"timed, but not counted in those rates: {', '.join(self.uncounted)}")
        if not self.plans:
            lines.append("it made no call of Raddle that has a plan")
        slow = dict.fromkeys(path for plan in self.plans for path in plan.slow_paths)
        lines += (f"slow, {name}: {cause}\n  remedy: {remedy}" for name, cause, remedy in slow)
        return "\n".join(lines)


def _time(call: Callable[[], object], count: int) -> tuple[float, float]:
    check()
    start = time.perf_counter()
    for _ in range(count):
        call()
    returned = time.perf_counter()
    check()
    return (time.perf_counter() - start) / count, (returned - start) / count


def benchmark(call: Callable[[], object]) -> Timing:
    """Times `call()`, which it repeats, and sets Raddle's work in it against the GPU's limits."""
    ops: list[tuple[str, int | None, _Work | None]] = []
    plans = watch(call, lambda op: ops.append((op.entry["op"], op.gpu, _work_of(op))))
    counted = [work for *_, work in ops if work]
    # A call's first two runs make its shortcut.
    estimate = min(_time(call, 1)[0] for _ in range(3))
    count = max(1, min(int(_BATCH_SECONDS / estimate), _MOST_CALLS))
    times = zip(*(_time(call, count) for _ in range(_BATCHES)), strict=True)
    seconds, host_seconds = map(statistics.median, times)
    gpu = next((gpu for _, gpu, _ in ops if gpu is not None), None)
    least, bound = (None, None) if gpu is None else _least_seconds(counted, gpu)
    uncounted = (name for name, _, work in ops if not work)
    return Timing(
        seconds,
        host_seconds,
        sum(work.operations for work in counted),
        sum(work.bytes for work in counted),
        least,
        bound,
        tuple(dict.fromkeys(uncounted)),
        tuple(plans),
    )

"""Calls of a compiled function."""

import itertools
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from raddle import _native
from raddle._arguments.arrays import CODES, CPU, FLOAT, NOWHERE, Array, describe, warn_if_immutable
from raddle._arguments.numbers import integer, real
from raddle._arguments.protocols import ArrayLike, Out, Stream
from raddle._native import Error
from raddle._run import dynamo, streams
from raddle._run.memory import memory_like
from raddle._run.status import check_stream, checks_every_call, word_for

_CODES = frozenset(CODES.values())


class Run(NamedTuple):
    """What one call passed to the runtime."""

    function: int
    inputs: tuple[Array | int | float, ...]
    outputs: tuple[Array, ...]
    written: tuple[Array, ...]
    scratch_bytes: int
    status: int
    stream: int
    ordered: bool
    """Whether the call had to wait for no other library's stream."""


runs: ContextVar[list[Run] | None] = ContextVar("runs", default=None)
"""If it holds a list, each call adds its Run, from which a shortcut can be made."""


class Function:
    """A function of a module. Call it with its inputs; it returns its result, or a tuple of them.

    `out` is an array for the first result to be written to, or a tuple with an array or None for
    each. `stream` is the CUDA stream to run on, by default torch's current one.
    """

    def __init__(self, owner: object, info: "_native.FunctionInfo") -> None:
        self._owner = owner
        self._address, self.name, count, parameters = info
        self._inputs, self._outputs = parameters[:count], parameters[count:]

    def __repr__(self) -> str:
        return f"<raddle function {self.name}({', '.join(p[0] for p in self._inputs)})>"

    # Only the program says whether this returns one array or a tuple, so a checker cannot know.
    def __call__(
        self, *values: ArrayLike | float, out: Out[ArrayLike] = None, stream: Stream | None = None
    ) -> Any:
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__)(*values, out=out, stream=stream)
        if len(values) != len(self._inputs):
            names = ", ".join(parameter[0] for parameter in self._inputs)
            counts = f"takes {len(self._inputs)} inputs, got {len(values)}"
            raise Error(f"{self.name} {counts}; they are {names}")
        handle = streams.handle_of(stream)
        inputs = tuple(_input(p, x, handle) for p, x in zip(self._inputs, values, strict=True))
        arrays = ((x, a) for x, a in zip(values, inputs, strict=True) if isinstance(a, Array))
        given = self._destinations(out)
        # Without an array among the inputs, the first `out` says where results go.
        places = ((x, describe("out", x, handle, codes=True)) for x in given if x is not None)
        like, first = next(itertools.chain(arrays, places), (None, None))
        results = self._run(like, first, inputs, given, handle)
        return results[0] if len(results) == 1 else tuple(results)

    def _run(
        self,
        like: object,
        first: Array | None,
        inputs: tuple[Array | int | float, ...],
        given: Sequence[object],
        stream: int | None,
    ) -> Sequence[object]:
        """Results come from the library of `like`, which `first` describes."""
        without_data = first is not None and first.device[0] == NOWHERE
        scratch_bytes, shapes = _native.prepare(
            self._address, tuple(map(_as_if_on_cpu, inputs)) if without_data else inputs
        )
        status = word_for(first.device[1]) if first and first.on_gpu else 0
        checks = checks_every_call()
        with memory_like(like, first, stream) as memory:
            results, outputs = [], []
            for (name, dtype, *_), shape, array in zip(self._outputs, shapes, given, strict=True):
                warn_if_immutable(name, array)
                results.append(memory.empty(name, shape, dtype) if array is None else array)
                codes = dtype in _CODES
                outputs.append(describe(name, results[-1], stream, written=True, codes=codes))
            if without_data:
                _check_without_data(self._outputs, shapes, outputs)
                return results
            arrays = [x for x in (*inputs, *outputs) if isinstance(x, Array)]
            borrowed = streams.order(arrays, like, memory.stream) if status else []
            scratch = memory.scratch(scratch_bytes) if scratch_bytes else 0
            _native.call(
                self._address, inputs, tuple(outputs), scratch, scratch_bytes, memory.stream, status
            )
            if first and status:
                memory.note_use(arrays)
                streams.hold(borrowed, first.device[1], memory.stream)
        if (seen := runs.get()) is not None:
            written = (
                x
                for p, x in zip(self._inputs, inputs, strict=True)
                if p[3] and isinstance(x, Array)
            )
            seen.append(
                Run(
                    self._address,
                    inputs,
                    tuple(outputs),
                    (*written, *outputs),
                    scratch_bytes,
                    status,
                    memory.stream,
                    not borrowed,
                )
            )
        if checks and first and first.on_gpu:
            check_stream(first.device[1], memory.stream)
        return [memory.adopt(r) if g is None else r for r, g in zip(results, given, strict=True)]

    def _destinations(self, out: object) -> Sequence[object]:
        count = len(self._outputs)
        if not isinstance(out, tuple):
            return [out, *[None] * count][:count]
        if len(out) != count:
            raise Error(f"out has {len(out)} arrays, but {self.name} has {count} results")
        return out


def _as_if_on_cpu(x: Array | int | float) -> Array | int | float:
    """Gives a meta tensor a made-up address, so that the runtime checks its sizes.

    The check reads nothing at that address.
    """
    if not isinstance(x, Array):
        return x
    if x.device[0] != NOWHERE:
        raise Error("meta tensors hold no data, so a call cannot mix them with other arrays")
    return x._replace(address=1 << 12, device=(CPU, 0))


def _check_without_data(
    parameters: Sequence["_native.Parameter"],
    shapes: Sequence[tuple[int, ...]],
    outputs: Sequence[Array],
) -> None:
    for (name, dtype, *_), shape, array in zip(parameters, shapes, outputs, strict=True):
        if (array.device[0], array.dtype, array.shape) != (NOWHERE, dtype, shape):
            raise Error(
                f"{name} must be a meta tensor of shape {list(shape)} and the result's type"
            )


def _input(
    parameter: "_native.Parameter", value: object, stream: int | None
) -> Array | int | float:
    name, dtype, rank, written = parameter
    if rank:
        if written:
            warn_if_immutable(name, value)
        return describe(name, value, stream, written=bool(written), codes=dtype in _CODES)
    if dtype[0] == FLOAT:
        return real(name, value)
    number = integer(name, value)
    if not -(1 << 63) <= number < 1 << 63:
        raise Error(f"{name} is {number}, which does not fit 64 bits")
    return number

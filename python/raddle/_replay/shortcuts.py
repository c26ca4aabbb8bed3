"""A call on arrays that are laid out like an earlier call's goes straight to its function.

All that a call compiles, checks and allocates follows from its arguments' types, shapes and
strides and from its other values. With those as the key, only addresses are left to pass.
"""

import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np

from raddle import _native
from raddle._arguments.arrays import Array, is_torch, library_of
from raddle._arguments.traced import Argument, Owner, Result, bare
from raddle._run.function import Run
from raddle._run.status import checks_every_call
from raddle._run.streams import handle_of, own_stream
from raddle._tracing import Region
from raddle.mask import Mask

MOST_SHORTCUTS = 4096

# An array of PyTorch's, NumPy's or CuPy's. They share no interface that a checker could hold to.
LibraryArray: TypeAlias = Any


def _numpy_facts(x: LibraryArray) -> Hashable:
    return x.dtype, x.shape, x.strides, x.flags.num


def _cupy_facts(x: LibraryArray) -> Hashable:
    return x.dtype, x.shape, x.strides, x.data.device_id


def _never() -> bool:
    return False


# For each type of array that has shortcuts, what gives its part of a key. It grows with the
# libraries that calls bring, since Raddle imports none but NumPy.
facts_of: dict[type, Callable[[LibraryArray], Hashable] | None] = {
    np.ndarray: _numpy_facts,
    **dict.fromkeys((Argument, Owner, Result, Mask, Region)),
}
is_intercepted: Callable[[], bool] = _never


class NoKeyError(Exception):
    """An argument has no part in a key, so the call has no shortcut."""


def summarize_other(x: object) -> tuple[Hashable, tuple[object, ...]]:
    """For `_native.summarize`."""
    global is_intercepted
    if type(x) is list:
        return list, (tuple(x),)
    if hasattr(type(x), "__cuda_stream__") or (library_of(x) == "cupy" and hasattr(x, "ptr")):
        return handle_of(x), ()
    # This call goes without a key, and the next of its kind has one.
    if is_torch(x):
        from raddle._arguments import tensors

        is_intercepted = tensors.is_intercepted
        facts_of.update(dict.fromkeys(tensors.ORDINARY_TYPES, tensors.facts))
    elif library_of(x) == "cupy":
        facts_of[sys.modules["cupy"].ndarray] = _cupy_facts
    raise NoKeyError


def _facts(x: LibraryArray) -> Hashable:
    facts = facts_of.get(type(x))
    return facts(x) if facts else None


def reads_numbers(values: Iterable[object]) -> bool:
    """Whether an array among a call's own arguments stands for a number, which is read at once."""
    return any(facts_of.get(type(x)) and getattr(x, "ndim", 1) == 0 for x in map(bare, values))


def _maker(shape: Sequence[int], like: LibraryArray, dtype: object) -> Callable[[], LibraryArray]:
    if is_torch(like):
        return functools.partial(
            sys.modules["torch"].empty, *shape, dtype=dtype, device=like.device
        )
    return functools.partial(sys.modules[library_of(like)].empty, shape, dtype)


def _layout(tensor: LibraryArray) -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _result_maker(
    result: LibraryArray, first: LibraryArray
) -> Callable[[LibraryArray], LibraryArray]:
    """The quickest way to a new array like `result`, from one like `first`."""
    if is_torch(result) and is_torch(first) and _layout(result) == _layout(first):
        return sys.modules["torch"].empty_like  # type: ignore[no-any-return]
    make = _maker(result.shape, result, result.dtype)
    return lambda _: make()


def _stream_getter(like: LibraryArray) -> Callable[[], int | None]:
    if is_torch(like):
        return functools.partial(
            sys.modules["torch"]._C._cuda_getCurrentRawStream, like.device.index
        )
    cuda, device = sys.modules["cupy"].cuda, like.device.id
    # CuPy allocates on its current device, which may have changed.
    return lambda: cuda.get_current_stream(device).ptr if cuda.get_device_id() == device else None


class Shortcut:
    """Repeats a run on other arrays."""

    def __init__(
        self,
        run: Run,
        arrays: Sequence[LibraryArray],
        made: Sequence[LibraryArray],
        places: dict[int, int],
        names_stream: bool,
    ) -> None:
        passed = [x for x in (*run.inputs, *run.outputs) if isinstance(x, Array)]
        order = tuple(places[id(x.owner)] for x in passed)
        self._recipe = _native.remember(run.function, run.inputs, run.outputs, order)
        written = (places[id(x.owner)] for x in run.written if is_torch(x.owner))
        self._written = [i for i in written if i < len(arrays)]
        self._makers = [_result_maker(x, arrays[0]) for x in made]
        self._size, self._status = run.scratch_bytes, run.status
        like = passed[0].owner
        byte = sys.modules["torch"].uint8 if is_torch(like) else np.uint8
        self._scratch = _maker((self._size,), like, byte) if self._size else None
        self._stream_now = _stream_getter(like) if run.status else None
        self._named_stream = run.stream if names_stream else None

    def run(self, arrays: list[LibraryArray]) -> bool:
        """Appends the results to `arrays`. It does nothing, and is false, on another stream."""
        stream = self._stream_now() if self._stream_now else 0
        if stream is None or (self._named_stream is not None and stream != self._named_stream):
            return False
        for i in self._written:
            if not arrays[i].is_inference():
                sys.modules["torch"].autograd.graph.increment_version(arrays[i])
        for make in self._makers:
            arrays.append(make(arrays[0]))
        scratch = self._scratch and self._scratch()
        _native.repeat(self._recipe, arrays, stream, scratch, self._size, self._status)
        return True


def make_shortcut(
    seen: Sequence[Run],
    arrays: Sequence[LibraryArray],
    results: Sequence[object],
    names_stream: bool,
) -> tuple[Shortcut, list[int]] | None:
    """For the runs of a call, if they can be repeated. The list has the place of each result."""
    if len(seen) != 1 or not seen[0].ordered or checks_every_call():
        return None
    run = seen[0]
    made = [x for x in results if all(x is not given for given in arrays)]
    everything = [*arrays, *made]
    places = {id(x): i for i, x in enumerate(everything)}
    owners = [x.owner for x in (*run.inputs, *run.outputs) if isinstance(x, Array)]
    # A copy has no place.
    if not all(id(x) in places for x in owners) or not all(map(_facts, everything)):
        return None
    # An array that the function did not get was read as a number, or copied. But a graph takes two
    # equal views as one.
    firsts = memoryview(_native.first_equal_addresses(everything)).cast("i")
    identities = [(first, _facts(x)) for first, x in zip(firsts, everything, strict=True)]
    if {identities[places[id(x)]] for x in owners} != {*identities}:
        return None
    if run.status and (
        len({is_torch(x) for x in everything}) > 1 or own_stream(owners[0]) != run.stream
    ):
        return None
    shortcut = Shortcut(run, arrays, made, places, names_stream and bool(run.status))
    return shortcut, [places[id(x)] for x in results]

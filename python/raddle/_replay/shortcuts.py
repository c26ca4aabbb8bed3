"""A call on arrays that are laid out like an earlier call's goes straight to its function.

All that a call compiles, checks and allocates follows from its arguments' types, shapes,
strides and alignment, and from its other values. With those as the key, only addresses are left to
pass.
"""

import functools
import itertools
import sys
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import TYPE_CHECKING, TypeAlias, cast

import numpy as np
import numpy.typing as npt

from raddle import _native
from raddle._arguments.alignment import ROW_ALIGNMENT
from raddle._arguments.arrays import Array, describe, is_torch, library_of
from raddle._arguments.protocols import CuPyArray
from raddle._arguments.traced import Argument, Owner, Result, bare
from raddle._arguments.views import Concat, Quantized
from raddle._run.function import Run
from raddle._run.status import checks_every_call
from raddle._run.streams import handle_of, own_stream
from raddle._tracing import Region
from raddle.mask import Mask

if TYPE_CHECKING:
    from torch import Tensor

MOST_SHORTCUTS = 4096

_KnownArray: TypeAlias = "Tensor | npt.NDArray[np.generic] | CuPyArray"
"""An array of a library that has shortcuts."""


def _numpy_facts(x: npt.NDArray[np.generic]) -> Hashable:
    return x.dtype, x.shape, x.strides, x.flags.num


def _cupy_facts(x: CuPyArray) -> Hashable:
    return x.dtype, x.shape, x.strides, x.data.device_id, not x.data.ptr % ROW_ALIGNMENT


def _never() -> bool:
    return False


# For each type of array that has shortcuts, what gives its part of a key. It grows with the
# libraries that calls bring, since Raddle imports none but NumPy.
facts_of: dict[type, Callable[..., Hashable] | None] = {
    np.ndarray: _numpy_facts,
    **dict.fromkeys((Argument, Owner, Result, Mask, Region, Quantized, Concat)),
}
is_intercepted: Callable[[], bool] = _never


class NoKeyError(Exception):
    """An argument has no part in a key, so the call has no shortcut."""


# PyTorch raises a RuntimeError for a tensor without strides or storage. The full call
# then refuses that tensor with a clearer message.
WITHOUT_A_KEY = NoKeyError, RuntimeError, _native.Error


def summarize_other(x: object) -> tuple[Hashable, tuple[object, ...]]:
    """The part of a key for a value that `_native.summarize` does not know: a list or a stream."""
    global is_intercepted
    if type(x) is list:
        return list, (tuple(x),)
    if hasattr(type(x), "__cuda_stream__") or (library_of(x) == "cupy" and hasattr(x, "ptr")):
        return handle_of(x), ()
    # This is the first array of its library. The call gets no key, but later calls will.
    if is_torch(x):
        from raddle._arguments import tensors

        is_intercepted = tensors.is_intercepted
        facts_of.update(dict.fromkeys(tensors.ORDINARY_TYPES, tensors.facts))
    elif library_of(x) == "cupy":
        facts_of[sys.modules["cupy"].ndarray] = _cupy_facts
    raise NoKeyError


def _facts(x: object) -> Hashable:
    facts = facts_of.get(type(x))
    return facts(x) if facts else None


def reads_numbers(values: Iterable[object]) -> bool:
    """Whether an array among a call's own arguments stands for a number, which is read at once."""
    return any(facts_of.get(type(x)) and getattr(x, "ndim", 1) == 0 for x in map(bare, values))


def _maker(shape: Sequence[int], like: object, dtype: object) -> Callable[[], object]:
    if is_torch(like):
        return functools.partial(
            sys.modules["torch"].empty, *shape, dtype=dtype, device=like.device
        )
    return functools.partial(sys.modules[library_of(like)].empty, shape, dtype)


def _layout(tensor: "Tensor") -> Hashable:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.device


def _result_maker(result: _KnownArray, first: object) -> Callable[[object], object]:
    """The quickest way to a new array like `result`, from one like `first`."""
    if is_torch(result) and is_torch(first) and _layout(result) == _layout(first):
        return sys.modules["torch"].empty_like  # type: ignore[no-any-return]
    make = _maker(result.shape, result, result.dtype)
    return lambda _: make()


def _stream_getter(like: object, device: int) -> Callable[[], int | None]:
    if is_torch(like):
        return functools.partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, device)
    cuda = sys.modules["cupy"].cuda
    # CuPy allocates on its current device, which may have changed.
    return lambda: cuda.get_current_stream(device).ptr if cuda.get_device_id() == device else None


class Shortcut:
    """Repeats a run on other arrays."""

    def __init__(
        self,
        run: Run,
        arrays: Sequence[object],
        made: Sequence[_KnownArray],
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
        self._stream_now = _stream_getter(like, passed[0].device[1]) if run.status else None
        self._named_stream = run.stream if names_stream else None

    def run(self, arrays: list[object]) -> bool:
        """Appends the results to `arrays`. It does nothing, and is false, on another stream."""
        stream = self._stream_now() if self._stream_now else 0
        if stream is None or (self._named_stream is not None and stream != self._named_stream):
            return False
        for i in self._written:
            # `_written` lists only tensors, and testing that again would cost time at each call.
            if not arrays[i].is_inference():  # type: ignore[attr-defined]
                sys.modules["torch"].autograd.graph.increment_version(arrays[i])
        for make in self._makers:
            arrays.append(make(arrays[0]))
        scratch = self._scratch and self._scratch()
        _native.repeat(self._recipe, arrays, stream, scratch, self._size, self._status)
        return True


def _may_lead(part: Array, whole: Array) -> bool:
    """Whether the first would be the second's first channels, if they had one address."""
    return (
        len(part.shape) == len(whole.shape) >= 3
        and (part.dtype, part.shape[:-1]) == (whole.dtype, whole.shape[:-1])
        and part.shape[-1] < whole.shape[-1]
    )


def _leads_one_of(array: object, inputs: Iterable[object]) -> bool:
    part = describe("v", array, codes=True) if getattr(array, "ndim", 0) >= 3 else None
    return part is not None and any(
        isinstance(x, Array) and x.address == part.address and _may_lead(part, x) for x in inputs
    )


def follows_addresses(run: Run, arrays: Sequence[object]) -> bool:
    """Whether the call's function may depend on which of `arrays` start at one address.

    That is so where v is the first channels of k, and so was not passed, and where it could be.
    """
    passed = [x for x in (*run.inputs, *run.outputs) if isinstance(x, Array)]
    inputs = [x for x in run.inputs if isinstance(x, Array)]
    return not {id(x.owner) for x in passed}.issuperset(map(id, arrays)) or any(
        _may_lead(part, whole) and part.strides == whole.strides
        for part, whole in itertools.permutations(inputs, 2)
    )


def make_shortcut(
    seen: Sequence[Run],
    arrays: Sequence[object],
    results: Sequence[object],
    names_stream: bool,
) -> tuple[Shortcut, list[int]] | None:
    """A shortcut for a call that made the runs in `seen`, or None if it cannot be repeated.

    The list says where each of `results` is in `arrays` after `Shortcut.run`.
    """
    if len(seen) != 1 or not seen[0].ordered or checks_every_call():
        return None
    run = seen[0]
    made = [x for x in results if all(x is not given for given in arrays)]
    everything = [*arrays, *made]
    places = {id(x): i for i, x in enumerate(everything)}
    owners = [x.owner for x in (*run.inputs, *run.outputs) if isinstance(x, Array)]
    # If the call copied an array, the function got the copy, which a later call will not have.
    if not all(id(x) in places for x in owners) or not all(map(_facts, everything)):
        return None
    # The function must have got every array: any other was read as a number or copied, which a
    # shortcut would skip. A graph takes two equal views as one array, and an array's first
    # channels as part of that array, so those count as one here.
    firsts = memoryview(_native.first_equal_addresses(everything)).cast("i")
    identities = [(first, _facts(x)) for first, x in zip(firsts, everything, strict=True)]
    got = {identities[places[id(x)]] for x in owners}
    for identity, x in zip(identities, everything, strict=True):
        if identity not in got and not _leads_one_of(x, run.inputs):
            return None
    if run.status and (
        len({is_torch(x) for x in everything}) > 1 or own_stream(owners[0]) != run.stream
    ):
        return None
    # Each has `_facts`, so its library has shortcuts.
    known = cast(list[_KnownArray], made)
    shortcut = Shortcut(run, arrays, known, places, names_stream and bool(run.status))
    return shortcut, [places[id(x)] for x in results]

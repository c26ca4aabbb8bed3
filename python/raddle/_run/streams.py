"""Orders a kernel after other libraries' work on its arrays, and keeps those until it has run."""

import sys
import threading
from collections.abc import Sequence

from raddle import _native
from raddle._arguments.arrays import Array, Shared, export, is_torch
from raddle._arguments.numbers import integer
from raddle._arguments.protocols import Exporter
from raddle._native import Error

# CUDA has two handles for the default stream: 0, and this one.
_LEGACY = 1


def handle_of(stream: object) -> int | None:
    """The CUstream of a number, or of a stream object of torch, CuPy or cuda.core."""
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = integer("stream", getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    if not 0 <= handle < 1 << 63:
        raise Error(f"stream must be a CUDA stream or its handle, got {handle}")
    return 0 if handle == _LEGACY else handle


def own_stream(array: object) -> int | None:
    """The stream on which PyTorch or CuPy would now run its own work on this array."""
    device = getattr(array, "device", None)
    if is_torch(array):
        return handle_of(sys.modules["torch"].cuda.current_stream(device))
    return handle_of(sys.modules["cupy"].cuda.get_current_stream(getattr(device, "id", -1)))


def order(arrays: Sequence[Array], like: object, stream: int) -> list[object]:
    """Makes `stream` wait for the arrays, and returns those that their libraries could free early.

    PyTorch and CuPy reuse memory in the order of their current stream, so on that stream their
    arrays need nothing. If PyTorch leads the call, the order of its own streams is the caller's.
    """
    borrowed: list[object] = []
    for array in arrays:
        owner = array.owner
        if not array.on_gpu or (is_torch(owner) and is_torch(like)):
            continue
        if isinstance(owner, Shared):
            borrowed += owner, owner.stream == stream or export("an array", owner.array, stream)
        elif own_stream(owner) != stream:
            borrowed.append(export("an array", owner, stream))
    return borrowed


_held: list[tuple[object, list[object]]] = []
_holding = threading.Lock()


def hold(borrowed: list[object], device: int, stream: int) -> None:
    """Keeps `borrowed` alive until the work now on `stream` has run."""
    release()
    # A captured graph runs nothing yet. Its arrays are the caller's to keep.
    if borrowed and (mark := _native.gpu_mark(device, stream)) is not None:
        with _holding:
            _held.append((mark, borrowed))


def release() -> None:
    """Lets go of the arrays of the oldest calls, up to the first that is still to run."""
    with _holding:
        while _held and _native.gpu_has_passed(_held[0][0]):
            del _held[0]


class Pending:
    """A result that a kernel is yet to write. A library that imports it waits for that kernel."""

    def __init__(self, array: Exporter, device: int, stream: int) -> None:
        self._array, self._mark = array, _native.gpu_mark(device, stream)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__()

    def __dlpack__(self, *, stream: int | None = None, **options: object) -> object:
        if self._mark is not None and stream != -1:
            _native.gpu_wait(self._mark, stream or 0)
        return self._array.__dlpack__(stream=stream, **options)

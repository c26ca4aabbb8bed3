"""Results and scratch, from the library of a call's first array."""

import sys
from collections.abc import Sequence
from contextlib import ExitStack
from types import ModuleType
from typing import TYPE_CHECKING, Protocol, TypeGuard, cast

import numpy as np
import numpy.typing as npt

from raddle import _native
from raddle._arguments.arrays import DTYPE_NAMES, Array, is_cupy, is_torch
from raddle._arguments.protocols import CuPyArray, Exporter
from raddle._native import Error
from raddle._run import streams

if TYPE_CHECKING:
    from torch import Tensor


class _ArrayApiArray(Protocol):
    """An array of a library that follows the Python array API standard, such as JAX."""

    device: object

    def __array_namespace__(self) -> ModuleType: ...


def _has_array_api(value: object) -> TypeGuard[_ArrayApiArray]:
    return hasattr(value, "__array_namespace__")


def _numpy_type(name: str, dtype: tuple[int, int]) -> npt.DTypeLike:
    kind = DTYPE_NAMES[dtype]
    if not kind.startswith(("bfloat", "float8")):
        return kind
    try:
        import ml_dtypes
    except ImportError as error:
        raise Error(f"{name} holds {kind}, for which NumPy needs ml_dtypes") from error
    scalar: type[np.generic] = getattr(ml_dtypes, kind)
    return scalar


class Memory(ExitStack):
    """NumPy's memory, which also serves other libraries on the CPU. Scratch lasts until exit."""

    stream = 0
    _scratch: object

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> object:
        return np.empty(shape, _numpy_type(name, dtype))

    def scratch(self, size: int) -> int:
        # malloc's alignment is the 16 bytes that a workspace needs.
        self._scratch = array = np.empty(size, np.uint8)
        return array.ctypes.data

    def number(self, name: str, value: float, dtype: tuple[int, int]) -> object:
        """An array of one element."""
        return np.full(1, value, _numpy_type(name, dtype))

    def note_use(self, arrays: Sequence[Array]) -> None:
        """Tells the library's allocator that `stream` uses the arrays, if it would not know."""

    def adopt(self, result: object) -> object:
        """Turns an array from `empty` into one that the caller expects."""
        return result


class _TorchMemory(Memory):
    def __init__(self, like: "Tensor", stream: int | None) -> None:
        super().__init__()
        self._torch = sys.modules["torch"]
        self._device = like.device
        self._other_stream = None
        if not like.is_cuda:
            return
        cuda = self._torch.cuda
        self.stream = cuda.current_stream(like.device).cuda_stream
        if stream is not None and stream != self.stream:
            # The allocator must know on which stream its memory is used.
            self.stream = stream
            chosen = cuda.ExternalStream(stream, like.device) if stream else None
            self._other_stream = chosen or cuda.default_stream(like.device)
            self.enter_context(cuda.stream(self._other_stream))

    def note_use(self, arrays: Sequence[Array]) -> None:
        if self._other_stream is not None:
            for array in arrays:
                if array.on_gpu and is_torch(array.owner):
                    array.owner.record_stream(self._other_stream)

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> "Tensor":
        kind = getattr(self._torch, DTYPE_NAMES[dtype])
        tensor: Tensor = self._torch.empty(shape, dtype=kind, device=self._device)
        return tensor

    def number(self, name: str, value: float, dtype: tuple[int, int]) -> object:
        return self.empty(name, (1,), dtype).fill_(value)

    def scratch(self, size: int) -> int:
        self._scratch = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        return int(self._scratch.data_ptr())


class _ArrayApiMemory(Memory):
    def __init__(self, like: _ArrayApiArray) -> None:
        super().__init__()
        self._like = like

    def adopt(self, result: object) -> object:
        return self._like.__array_namespace__().asarray(result, device=self._like.device)


class _DriverMemory(Memory):
    """For GPU arrays of libraries that Raddle does not know."""

    def __init__(self, device: int, stream: int | None) -> None:
        super().__init__()
        if stream is None:
            raise Error("stream must be given for GPU arrays of this library")
        self._device = device
        self.stream = stream

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> object:
        raise Error(f"{name} must be given in out= for GPU arrays of this library")

    def number(self, name: str, value: float, dtype: tuple[int, int]) -> object:
        raise Error(f"{name} is on the CPU, but the call's other arrays are on a GPU")

    def scratch(self, size: int) -> int:
        address = _native.gpu_allocate(self._device, size, self.stream)
        self.callback(_native.gpu_free, self._device, address, self.stream)
        return address


class _CuPyMemory(_DriverMemory):
    def __init__(self, like: CuPyArray, stream: int | None) -> None:
        self._cupy = sys.modules["cupy"]
        super().__init__(like.device.id, streams.own_stream(like) if stream is None else stream)
        self.enter_context(like.device)

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> object:
        return self._cupy.empty(shape, _numpy_type(name, dtype))

    def number(self, name: str, value: float, dtype: tuple[int, int]) -> object:
        return self._cupy.full(1, value, _numpy_type(name, dtype))


class _ArrayApiGpuMemory(_DriverMemory):
    """For a library such as JAX, whose own streams are hidden. DLPack orders them with ours."""

    def __init__(self, like: _ArrayApiArray, device: int, stream: int | None) -> None:
        super().__init__(device, stream or 0)
        self._like, self._library = like, like.__array_namespace__()

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> object:
        kind = getattr(self._library, DTYPE_NAMES[dtype])
        return self._library.empty(shape, dtype=kind, device=self._like.device)

    def number(self, name: str, value: float, dtype: tuple[int, int]) -> object:
        return self._library.full((1,), value, device=self._like.device)

    def adopt(self, result: object) -> object:
        pending = streams.Pending(cast(Exporter, result), self._device, self.stream)
        return self._library.from_dlpack(pending)


def memory_like(value: object, array: Array | None, stream: int | None) -> Memory:
    if is_torch(value):
        return _TorchMemory(value, stream)
    if is_cupy(value):
        return _CuPyMemory(value, stream)
    if array is not None and array.on_gpu and _has_array_api(value):
        return _ArrayApiGpuMemory(value, array.device[1], stream)
    if array is not None and array.on_gpu:
        return _DriverMemory(array.device[1], stream)
    if not isinstance(value, np.ndarray) and _has_array_api(value):
        return _ArrayApiMemory(value)
    return Memory()

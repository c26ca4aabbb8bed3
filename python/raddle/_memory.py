"""Results, scratch and streams, from the library of a call's first array."""

import sys
from contextlib import ExitStack
from typing import Any

import numpy as np

from raddle import _native
from raddle._arrays import DTYPE_NAMES, Array, is_torch
from raddle._native import Error
from raddle._numbers import integer


def stream_handle(stream: Any) -> int | None:
    """The CUstream of a number, or of a stream object of torch, CuPy or cuda.core."""
    if stream is None:
        return None
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = integer("stream", getattr(stream, "cuda_stream", getattr(stream, "ptr", stream)))
    if not 0 <= handle < 1 << 63:
        raise Error(f"stream must be a CUDA stream or its handle, got {handle}")
    return handle


class Memory(ExitStack):
    """NumPy's memory, which also serves other libraries on the CPU. Scratch lasts until exit."""

    stream = 0

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> Any:
        if DTYPE_NAMES[dtype] != "bfloat16":
            return np.empty(shape, DTYPE_NAMES[dtype])
        try:
            import ml_dtypes
        except ImportError as error:
            raise Error(f"{name} holds bfloat16, for which NumPy needs ml_dtypes") from error
        return np.empty(shape, ml_dtypes.bfloat16)

    def scratch(self, size: int) -> int:
        # malloc's alignment is the 16 bytes that a workspace needs.
        self._scratch: Any = np.empty(size, np.uint8)
        return int(self._scratch.ctypes.data)

    def adopt(self, result: Any) -> Any:
        """Turns an array from `empty` into one that the caller expects."""
        return result


class _TorchMemory(Memory):
    def __init__(self, like: Any, stream: int | None) -> None:
        super().__init__()
        self._torch = sys.modules["torch"]
        self._device = like.device
        if not like.is_cuda:
            return
        cuda = self._torch.cuda
        self.stream = cuda.current_stream(like.device).cuda_stream
        if stream is not None and stream != self.stream:
            # The allocator must know on which stream its memory is used.
            self.stream = stream
            chosen = cuda.ExternalStream(stream, like.device) if stream else None
            self.enter_context(cuda.stream(chosen or cuda.default_stream(like.device)))

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> Any:
        kind = getattr(self._torch, DTYPE_NAMES[dtype])
        return self._torch.empty(shape, dtype=kind, device=self._device)

    def scratch(self, size: int) -> int:
        self._scratch = self._torch.empty(size, dtype=self._torch.uint8, device=self._device)
        return int(self._scratch.data_ptr())


class _ArrayApiMemory(Memory):
    def __init__(self, like: Any) -> None:
        super().__init__()
        self._like = like

    def adopt(self, result: Any) -> Any:
        return self._like.__array_namespace__().asarray(result, device=self._like.device)


class _DriverMemory(Memory):
    """For GPU arrays of libraries that Raddle does not know."""

    def __init__(self, device: int, stream: int | None) -> None:
        super().__init__()
        if stream is None:
            raise Error("stream must be given for GPU arrays that are not torch tensors")
        self._device = device
        self.stream = stream

    def empty(self, name: str, shape: tuple[int, ...], dtype: tuple[int, int]) -> Any:
        raise Error(f"{name} must be given in out= for GPU arrays that are not torch tensors")

    def scratch(self, size: int) -> int:
        address = _native.gpu_allocate(self._device, size, self.stream)
        self.callback(_native.gpu_free, self._device, address, self.stream)
        return address


def memory_like(value: Any, array: Array | None, stream: int | None) -> Memory:
    if is_torch(value):
        return _TorchMemory(value, stream)
    if array is not None and array.on_gpu:
        return _DriverMemory(array.device[1], stream)
    if hasattr(value, "__array_namespace__") and not isinstance(value, np.ndarray):
        return _ArrayApiMemory(value)
    return Memory()

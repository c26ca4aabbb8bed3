"""The types of the arrays and streams that calls take, for type checkers.

Raddle imports no array library but NumPy, so each type lists the attributes that Raddle uses.
"""

from typing import Protocol, SupportsIndex, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt


class _SupportsDLPack(Protocol):
    def __dlpack__(self) -> object: ...


# NumPy's stubs give `__dlpack__` only to arrays of numbers, which would leave out boolean masks.
ArrayLike: TypeAlias = npt.NDArray[np.generic] | _SupportsDLPack
"""An array of NumPy, PyTorch, CuPy, JAX or any other library that has DLPack."""

ArrayT = TypeVar("ArrayT", bound=ArrayLike)
"""The type of a call's first array. New results come from that array's library."""

Out: TypeAlias = ArrayT | tuple[ArrayT | None, ...] | None
"""An array for a call's first result, or a tuple with an array or None for each result."""


class _CudaCoreStream(Protocol):
    def __cuda_stream__(self) -> tuple[int, int]: ...


class _TorchStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


class _Pointer(Protocol):
    """CuPy's streams and its memory both have this form."""

    @property
    def ptr(self) -> int: ...


Stream: TypeAlias = SupportsIndex | _CudaCoreStream | _TorchStream | _Pointer
"""A CUDA stream of cuda.core, PyTorch or CuPy, or its handle."""


class Exporter(Protocol):
    """Both methods of DLPack. Libraries differ in the keywords that `__dlpack__` takes."""

    def __dlpack__(self, **options: object) -> object: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...


class _CuPyDevice(Protocol):
    id: int

    def __enter__(self) -> object: ...
    def __exit__(self, *error: object) -> None: ...


class _CuPyMemory(_Pointer, Protocol):
    device_id: int


class CuPyArray(Protocol):
    dtype: np.dtype[np.generic]
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data: _CuPyMemory
    device: _CuPyDevice

    def get(self) -> object:
        """A copy on the host."""

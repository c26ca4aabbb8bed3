"""Describes other libraries' arrays in place, in DLPack's terms."""

import math
import sys
from typing import Any, NamedTuple

import numpy as np

from raddle import _native
from raddle._native import Error

# DLPack's device types. No data stands behind NOWHERE: it is torch's "meta".
NOWHERE, CPU, CUDA, CUDA_MANAGED = 0, 1, 2, 13

INT, FLOAT, BFLOAT, BOOL = 0, 2, 4, 6
DTYPES = {
    "float16": (FLOAT, 16),
    "bfloat16": (BFLOAT, 16),
    "float32": (FLOAT, 32),
    "float64": (FLOAT, 64),
    "int32": (INT, 32),
    "int64": (INT, 64),
    "bool": (BOOL, 8),
}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


class Array(NamedTuple):
    address: int
    device: tuple[int, int]
    dtype: tuple[int, int]
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    owner: object

    @property
    def on_gpu(self) -> bool:
        return self.device[0] in (CUDA, CUDA_MANAGED)

    @property
    def element(self) -> str:
        """The element type, as MLIR spells it."""
        code, bits = self.dtype
        if code == BOOL:
            return "i1"
        return {INT: "i", FLOAT: "f", BFLOAT: "bf"}[code] + str(bits)


def is_torch(value: object) -> bool:
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(value, torch.Tensor)


def describe(name: str, value: Any, stream: int | None = None, *, written: bool = False) -> Array:
    """`stream` is the CUDA stream on which the array will be used, if the caller chose one."""
    if isinstance(value, np.ndarray):
        return _from_numpy(name, value, written)
    if is_torch(value):
        return _from_torch(name, value, written)
    if hasattr(value, "__dlpack__"):
        return _from_dlpack(name, value, stream, written)
    raise Error(
        f"{name} must be a NumPy array, a torch tensor or an array with DLPack, "
        f"got {type(value).__name__}"
    )


def describe_indices(name: str, value: Any, stream: int | None) -> Array:
    """Like `describe`, but copies a small array of integers if its last axis is not contiguous."""
    if isinstance(value, np.ndarray) and value.strides[-1:] != (value.itemsize,):
        value = np.ascontiguousarray(value)
    elif is_torch(value) and value.ndim and value.stride(-1) != 1 and stream is None:
        value = value.contiguous()
    return describe(name, value, stream)


def describe_table(name: str, value: Any, stream: int | None) -> Array:
    """Like `describe_indices`, but it copies no last axis that only repeats."""
    array = describe(name, value, stream)
    if len(array.shape) < 2 or array.strides[-1] != 0:
        return describe_indices(name, value, stream)
    # Indices are clamped, so a last axis that only repeats can be its one element.
    return array._replace(shape=(*array.shape[:-1], min(array.shape[-1], 1)))


def _dtype(name: str, dtype: str) -> tuple[int, int]:
    if dtype not in DTYPES:
        raise Error(
            f"{name} holds {dtype}, expected float16, bfloat16, float32, float64, int32, int64 "
            "or bool"
        )
    return DTYPES[dtype]


def _from_numpy(name: str, array: Any, written: bool) -> Array:
    dtype = _dtype(name, array.dtype.name)
    if not array.dtype.isnative:
        raise Error(f"{name} is big-endian, expected this machine's byte order")
    if not array.flags.aligned:
        raise Error(f"{name} is not aligned to the size of its elements")
    if written and not array.flags.writeable:
        raise Error(f"{name} is read-only, expected an array that can be written")
    strides = tuple(stride // array.itemsize for stride in array.strides)
    return Array(array.__array_interface__["data"][0], (CPU, 0), dtype, array.shape, strides, array)


def _from_torch(name: str, tensor: Any, written: bool) -> Array:
    torch = sys.modules["torch"]
    if tensor.requires_grad and torch.is_grad_enabled():
        raise Error(f"{name} needs a gradient, and Raddle computes none; use torch.no_grad()")
    if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_neg():
        raise Error(f"{name} must be a plain strided tensor")
    device = tensor.device
    kind = {"cpu": CPU, "cuda": CUDA, "meta": NOWHERE}.get(device.type)
    if kind is None:
        raise Error(f"{name} is on {device}, expected the CPU or a CUDA device")
    dtype = _dtype(name, str(tensor.dtype).removeprefix("torch."))
    if written and not tensor.is_inference():
        # Autograd must learn that what it may have saved has changed.
        torch.autograd.graph.increment_version(tensor)
    shape = tuple(tensor.shape)
    return Array(
        tensor.data_ptr(), (kind, device.index or 0), dtype, shape, tensor.stride(), tensor
    )


def _from_dlpack(name: str, value: Any, stream: int | None, written: bool) -> Array:
    try:
        on_gpu = value.__dlpack_device__()[0] in (CUDA, CUDA_MANAGED)
        # DLPack calls the default stream 1.
        options = {"stream": stream or 1} if on_gpu and stream is not None else {}
        try:
            capsule = value.__dlpack__(max_version=(1, 0), **options)
        except TypeError:
            capsule = value.__dlpack__(**options)
    except (BufferError, RuntimeError, TypeError) as error:
        raise Error(f"{name} cannot be shared through DLPack: {error}") from error
    address, device, dtype, shape, strides, writable = _native.read_dlpack(capsule)
    if written and not writable:
        raise Error(f"{name} is read-only, expected an array that can be written")
    _dtype(name, DTYPE_NAMES.get(dtype, f"DLPack's type {dtype[0]} of {dtype[1]} bits"))
    if strides is None:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
    return Array(address, device, dtype, shape, strides, capsule)

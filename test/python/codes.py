"""An oracle for quantised arrays, in NumPy and ml_dtypes, and random ones on each backend."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
import pytest

import raddle
from batches import Batch, rows_of
from support import Backend, dtype_name, wide

E4M3, E5M2, E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float8_e8m0fnu
TYPES = {"e4m3": E4M3, "e5m2": E5M2, "int8": np.int8}
LARGEST = {"e4m3": 448, "e5m2": 57344, "int8": 127}
E2M1 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
SCALE_TYPES = [np.float32, np.float16, ml_dtypes.bfloat16, E4M3, E8M0, np.uint8]
HOST = Backend(on_gpu=False)
# The size of a typical code, for values of size 1.
_LEVELS = {"e4m3": 16, "e5m2": 16, "int8": 24, "e2m1": 2, "uint4": 2.5}


ON_GPU_PLANS = pytest.mark.parametrize(
    "backend",
    ["cpu-as-sm_90a", *(pytest.param(gpu, marks=pytest.mark.gpu) for gpu in ("sm_90a", "sm_80"))],
    indirect=True,
)
"""For tests of a GPU's fast forms. The random tests cover the CPU's own plans."""


def pick(rng, choices):
    return choices[rng.integers(len(choices))]


def rng_for(backend, seed):
    """Each backend gets other draws."""
    return np.random.default_rng([seed, backend.on_gpu, backend.as_gpu, len(backend.plans)])


def as_tensor(array, device):
    """A copy with the same strides and alignment."""
    import torch

    whole = array
    while isinstance(whole.base, np.ndarray):
        whole = whole.base
    memory = torch.from_numpy(whole.ravel("K").view(np.uint8).copy()).to(device)
    first = (array.ctypes.data - whole.ctypes.data) // array.itemsize
    strides = [stride // array.itemsize for stride in array.strides]
    return memory.view(getattr(torch, array.dtype.name)).as_strided(array.shape, strides, first)


def put(backend, array):
    return as_tensor(array, "cuda") if backend.on_gpu and isinstance(array, np.ndarray) else array


def get(array):
    """Any backend's array, as NumPy's of the same type."""
    if isinstance(array, np.ndarray | float):
        return array
    import torch

    name = dtype_name(array)
    data = array.cpu().contiguous().view(-1).view(torch.uint8).numpy()
    return data.view(getattr(ml_dtypes, name, name)).reshape(array.shape)


def viewed(array, dtype):
    """The same bytes, as another of NumPy's types."""
    if isinstance(array, np.ndarray):
        return array.view(dtype)
    import torch

    return array.view(getattr(torch, np.dtype(dtype).name))


def pack(nibbles):
    return (nibbles[..., 0::2] | nibbles[..., 1::2] << 4).astype(np.uint8)


def decode(codes, format):
    if format in TYPES:
        return codes.view(TYPES[format]).astype(np.float32)
    nibbles = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*codes.shape[:-1], -1)
    return E2M1[nibbles] if format == "e2m1" else nibbles.astype(np.float32)


def encode(numbers, format):
    """The nearest codes, as bytes."""
    if format == "e2m1":
        return pack(np.abs(numbers[..., None] - E2M1).argmin(axis=-1))
    if format == "uint4":
        return pack(np.rint(numbers).clip(0, 15).astype(np.uint8))
    # ml_dtypes does not saturate.
    numbers = numbers.clip(-LARGEST[format], LARGEST[format])
    if format == "int8":
        numbers = np.rint(np.nan_to_num(numbers))
    return numbers.astype(TYPES[format]).view(np.uint8)


def extents_of(block, rank):
    return (1,) * (rank - len(block)) + tuple(block)


def blocks_in(shape, block):
    return tuple(-(-n // b) for n, b in zip(shape, extents_of(block, len(shape)), strict=True))


def spread(numbers, shape, block=()):
    """For each value, the number of its block."""
    numbers = np.broadcast_to(np.asarray(numbers).astype(np.float32), blocks_in(shape, block))
    extents = extents_of(block, len(shape))
    return numbers[np.ix_(*(np.arange(n) // b for n, b in zip(shape, extents, strict=True)))]


def meaning(scales):
    return scales.view(E8M0) if getattr(scales, "dtype", None) == np.uint8 else scales


@dataclass
class Coded:
    """The arguments of a Quantized, in NumPy."""

    codes: np.ndarray
    scales: Any
    format: str
    block: tuple = ()
    zeros: Any = None
    factor: Any = None
    scaling: str = "fixed"
    transposed: bool = False

    @property
    def mT(self):
        return dataclasses.replace(self, transposed=not self.transposed)

    def values(self):
        values = decode(self.codes, self.format)
        with np.errstate(all="ignore"):
            if self.zeros is not None:
                values = values - spread(self.zeros, values.shape, self.block)
            values = values * spread(meaning(self.scales), values.shape, self.block)
            if self.factor is not None:
                values = values * spread(self.factor, values.shape)
        return values.swapaxes(-1, -2) if self.transposed else values

    def on(self, backend, dtype="bfloat16", move=put):
        view = raddle.Quantized(
            move(backend, self.codes),
            move(backend, self.scales),
            format=self.format,
            block=self.block,
            zeros=move(backend, self.zeros),
            factor=move(backend, self.factor),
            scaling=self.scaling,
            dtype=dtype,
        )
        return view.mT if self.transposed else view


def coded_from(view):
    """What a Quantized now holds."""
    arrays = (None if x is None else get(x) for x in (view.zeros, view.factor))
    stored = get(view.codes), get(view.scales), view.format, view.block
    return Coded(*stored, *arrays, view.scaling, view.transposed)


def joined(backend, parts):
    """Each part is a Coded or an array. One part is no concat."""
    given = [x.on(backend) if isinstance(x, Coded) else put(backend, x) for x in parts]
    return raddle.concat(given) if len(given) > 1 else given[0]


def values_of(parts):
    return np.concatenate([wide(x.values() if isinstance(x, Coded) else x) for x in parts], -1)


def chosen_scales(x, format, block, scaling):
    largest = np.abs(x)
    for axis, extent in enumerate(extents_of(block, x.ndim)):
        largest = np.maximum.reduceat(largest, np.arange(0, x.shape[axis], extent), axis)
    scales = np.maximum(largest, np.float32(1e-4)) / np.float32(LARGEST[format])
    if scaling == "pow2":
        fraction, exponent = np.frexp(scales)
        scales = np.ldexp(np.float32(1), exponent - (fraction == 0.5))
    return scales


def exact_quantize(x, format, block, scaling="absmax", scales=None):
    x = x.astype(np.float32)
    scales = chosen_scales(x, format, block, scaling) if scales is None else scales
    with np.errstate(over="ignore"):
        codes = encode(x / spread(meaning(scales), x.shape, block), format)
    return Coded(codes, scales, format, block, scaling=scaling)


def assert_same(actual, expected):
    """The same type and the same bits, but that any NaN will do for another."""
    actual = get(actual)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    actual, expected = wide(actual), wide(expected)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(*(np.signbit(x) & ~np.isnan(x) for x in (actual, expected)))


def assert_holds(view, expected):
    """A Quantized has the codes and the scales of a Coded."""
    kind = TYPES[expected.format]
    assert_same(get(view.codes).view(kind), expected.codes.view(kind))
    assert_same(np.asarray(get(view.scales)), np.asarray(expected.scales))


def scattered(rng, array, last=True):
    """The same elements, with other strides. Without `last`, the last axis stays contiguous."""
    if array.ndim == 0 or rng.random() < 0.5:
        return array
    moved = array.ndim - (not last)
    order = [*rng.permutation(moved), *range(moved, array.ndim)]
    step, first = pick(rng, [1, 2] if last else [1]), pick(rng, [0, 1, 16])
    inside = array.transpose(order)
    room = np.zeros((*inside.shape[:-1], first + step * inside.shape[-1]), array.dtype)
    room[..., first::step] = inside
    return room[..., first::step].transpose(np.argsort(order))


def as_scales(numbers, dtype):
    if dtype in (E8M0, np.uint8):
        return np.asarray(np.rint(np.log2(numbers)) + 127, np.uint8).view(dtype)
    return np.asarray(np.maximum(numbers, 2.0**-9 if dtype == E4M3 else 0)).astype(dtype)


def coded_like(rng, x, format, block=(), sizes=(), dtype=np.float32, zeros=8.0, factor=None):
    """Values near x, under random scales of the shape `sizes`, or for None under a number.

    Where x is NaN, the codes are garbage, and so are scales that no other value has.
    """
    x = x.astype(np.float32)
    dead = np.isnan(x)
    typical = float(np.sqrt(np.mean(x[~dead] ** 2))) / _LEVELS[format] if (~dead).any() else 1.0
    scales = typical if sizes is None else as_scales(typical * rng.uniform(0.5, 2, sizes), dtype)
    zeros = zeros if format == "uint4" else None
    numbers = x / spread(meaning(scales), x.shape, block)
    numbers /= 1 if factor is None else spread(factor, x.shape)
    codes = encode(numbers + (0 if zeros is None else spread(zeros, x.shape, block)), format)
    if dead.any():
        codes[dead] = 0x7F
        if sizes is not None and tuple(sizes[:-1]) == x.shape[:-1]:
            meaning(scales)[dead.all(axis=-1)] = np.nan
    return Coded(codes, scales, format, block, zeros, factor)


def broadcast_sizes(rng, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[rng.integers(len(shape) + 1) :] if rng.random() < 0.3 else shape
    return tuple(n if rng.random() < 0.75 else 1 for n in kept)


def random_coded(rng, x, formats=tuple(TYPES), block=None, factor=True):
    """Values near x, with a random format, block, and shape, type and strides of each array."""
    format = pick(rng, formats)
    if block is None:
        block = tuple(pick(rng, [1, 1, 3, 16, 32, 128]) for _ in range(rng.integers(3)))[-x.ndim :]
    blocks = blocks_in(x.shape, block)
    sizes = None if rng.random() < 0.15 else broadcast_sizes(rng, blocks)
    zeros = pick(rng, [8.0, 7.0, rng.integers(0, 17, broadcast_sizes(rng, blocks), np.uint8)])
    by_row = np.asarray(rng.uniform(0.5, 2, broadcast_sizes(rng, (*x.shape[:-1], 1))), np.float32)
    factor = pick(rng, [None, None, 1.5, by_row]) if factor else None
    coded = coded_like(rng, x, format, block, sizes, pick(rng, SCALE_TYPES), zeros, factor)
    coded.codes = coded.codes.view(pick(rng, [np.uint8, TYPES.get(format, np.uint8)]))
    for name in ("codes", "scales", "zeros", "factor"):
        if isinstance(array := getattr(coded, name), np.ndarray):
            setattr(coded, name, scattered(rng, array, name != "codes" or rng.random() < 0.2))
    return coded


def cuts(rng, size, count, step=1):
    """Slices that cut `size` into `count` parts or fewer."""
    edges = sorted({0, size, *(rng.integers(0, size // step + 1, count - 1) * step).tolist()})
    return list(map(slice, edges, edges[1:]))


class CodedBatch(Batch):
    """A Batch whose k and v are views. `code` gives the parts for an array that is one of them."""

    def __init__(self, backend, rng, lengths, starts=None, *, code, q_cut=0, **options):
        """With `q_cut`, q is a concat of the channels before that and the rest."""
        super().__init__(HOST, rng, lengths, starts, **options)
        self.q_cut = q_cut
        parts = code(self.k), code(self.v)
        self.clean = np.zeros(self.clean.shape)
        for clean, each in zip(self.clean, parts, strict=True):
            self._gather(np.nan_to_num(values_of(each)), clean)
        self.backend, self.q = backend, backend.put(self.q)
        self.k, self.v = (joined(backend, each) for each in parts)
        self.options = {name: backend.put(array) for name, array in self.options.items()}

    def attend(self, mask=None, **options):
        q = self.q
        if self.q_cut:
            self.q = raddle.concat([q[..., : self.q_cut], q[..., self.q_cut :]])
        super().attend(mask, **options)
        self.q = q

    def _gather(self, stored, clean):
        for b, (first, end) in enumerate(self.spans):
            if "kv_offsets" in self.options:
                clean[b, :, first:end] = rows_of(stored, *self.options["kv_offsets"][b : b + 2])[0]
            elif "page_table" in self.options:
                pages = stored[self.options["page_table"][b]]
                clean[b] = pages.swapaxes(0, 1).reshape(clean.shape[1:])
            else:
                clean[b] = stored[b]

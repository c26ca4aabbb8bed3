"""Lazy arrays: a shape, and a function from indices to an element. No element is ever stored."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from raddle._native import Error
from raddle._tracing.nodes import BOOL, INT, REAL, Node, Number, as_kind, node, select, widest

# Each element of a reduction becomes ops of its own.
MOST_REDUCED = 256

_DTYPES = {BOOL: "bool", INT: "int64", REAL: "float32"}

Shape: TypeAlias = tuple[int, ...]
Axes: TypeAlias = int | Sequence[int] | None
Operand: TypeAlias = "Lazy | Number"

_index = functools.lru_cache(maxsize=1024)(node)


class Lazy:
    """An index that is negative counts from the end of its axis.

    Ops hand such an index on as it is where they can. The table at the bottom then wraps it by its
    size at the call, and no size is compiled in.
    """

    __slots__ = ("at", "dtype", "kind", "shape")

    def __init__(self, shape: Iterable[int], element: Callable[..., Node]) -> None:
        self.shape: Shape = tuple(shape)
        self.at: Callable[..., Node] = functools.cache(element)
        first = self.at(*[_index(0)] * len(self.shape))
        self.kind: str = first.kind
        self.dtype: str = first.narrow or _DTYPES[first.kind]


def lazy(value: "Operand | Node") -> Lazy:
    if isinstance(value, Lazy):
        return value
    element = node(value)
    return Lazy((), lambda: element)


def table(slot: int, shape: Shape, kind: str, clamps: bool) -> Lazy:
    """The array in a trace's slot. One without axes is read as if it had one.

    `kind` may also name a type of 8 or 16 bits.
    """
    kind, narrow = (kind, "") if kind in _DTYPES else (INT, kind)

    def element(*indices: Node) -> Node:
        wrap = " wrap" if not clamps and any(i.signed for i in indices) else ""
        tail = f"]{wrap} : {{.type}} -> {kind}"
        at = indices or (_index(0),)
        return Node(
            kind, "raddle.lookup {.name}[", at, tail, slot=slot, clamps=clamps, narrow=narrow
        )

    return Lazy(shape, element)


def _from_start(i: Node, size: int) -> Node:
    if i.number is not None:
        return _index(int(i.number) + size) if i.signed else i
    return select(i < 0, i + size, i) if i.signed else i


def _scaled(i: Node, step: int, start: int = 0) -> Node:
    if i.number is not None:
        return _index(int(i.number) * step + start)
    i = i if step == 1 else i * step
    return i + start if start else i


def _broadcast_at(x: Lazy, indices: Sequence[Node], shape: Shape) -> Node:
    own = zip(
        x.shape,
        indices[len(shape) - len(x.shape) :],
        shape[len(shape) - len(x.shape) :],
        strict=True,
    )
    return x.at(*(i if size == whole else _index(0) for size, i, whole in own))


def _common_shape(arrays: Iterable[Lazy]) -> Shape:
    shapes = [x.shape for x in arrays]
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        raise Error(f"the shapes {[*map(list, shapes)]} do not broadcast") from None


def elementwise(function: Callable[..., Node]) -> Callable[..., Lazy]:
    def rule(*operands: Operand) -> Lazy:
        arrays = [lazy(x) for x in operands]
        shape = _common_shape(arrays)
        return Lazy(shape, lambda *at: function(*(_broadcast_at(x, at, shape) for x in arrays)))

    return rule


def expand(x: Operand, sizes: Sequence[int]) -> Lazy:
    array = lazy(x)
    shape = tuple(array.shape[i - len(sizes)] if n == -1 else n for i, n in enumerate(sizes))
    if _common_shape([array, Lazy(shape, lambda *_: _index(0))]) != shape:
        raise Error(f"the shape {list(array.shape)} does not broadcast to {list(shape)}")
    return Lazy(shape, lambda *at: _broadcast_at(array, at, shape))


def permute(x: Lazy, order: Sequence[int]) -> Lazy:
    axes = normalize_axis_tuple(tuple(order), len(x.shape))
    return Lazy(
        (x.shape[axis] for axis in axes),
        lambda *at: x.at(*(at[axes.index(axis)] for axis in range(len(axes)))),
    )


def reshape(x: Lazy, sizes: Sequence[int]) -> Lazy:
    shape = np.broadcast_to(0, x.shape).reshape(sizes).shape
    if [n for n in shape if n != 1] == [n for n in x.shape if n != 1]:

        def same_element(*at: Node) -> Node:
            kept = (i for i, n in zip(at, shape, strict=True) if n != 1)
            return x.at(*(_index(0) if n == 1 else next(kept) for n in x.shape))

        return Lazy(shape, same_element)

    def element(*at: Node) -> Node:
        flat = _index(0)
        for i, n in zip(at, shape, strict=True):
            flat = flat * n + _from_start(i, n)
        return x.at(*(flat // math.prod(x.shape[a + 1 :]) % n for a, n in enumerate(x.shape)))

    return Lazy(shape, element)


def concatenate(parts: Sequence[Operand], axis: int = 0) -> Lazy:
    arrays = [lazy(x) for x in parts]
    axis, kind = normalize_axis_index(axis, len(arrays[0].shape)), widest(*(x.kind for x in arrays))
    if len({(x.shape[:axis], x.shape[axis + 1 :]) for x in arrays}) > 1:
        raise Error(f"arrays of shapes {[list(x.shape) for x in arrays]} cannot be joined")
    starts = [0, *itertools.accumulate(x.shape[axis] for x in arrays)]

    def element(*at: Node) -> Node:
        i = _from_start(at[axis], starts[-1])

        def part(n: int) -> Node:
            own = _index(0) if arrays[n].shape[axis] == 1 else _scaled(i, 1, -starts[n])
            return as_kind(arrays[n].at(*at[:axis], own, *at[axis + 1 :]), kind)

        if i.number is not None:
            return part(max(n for n in range(len(arrays)) if starts[n] <= i.number))
        chosen = part(0)
        for n in range(1, len(arrays)):
            chosen = select(i < starts[n], chosen, part(n))
        return chosen

    return Lazy((*arrays[0].shape[:axis], starts[-1], *arrays[0].shape[axis + 1 :]), element)


def unsqueeze(x: Operand, axis: int) -> Lazy:
    array = lazy(x)
    axis = normalize_axis_index(axis, len(array.shape) + 1)
    return index(array, (*[slice(None)] * axis, None))


def stack(parts: Sequence[Operand], axis: int = 0) -> Lazy:
    return concatenate([unsqueeze(x, axis) for x in parts], axis)


def literal(value: "Operand | Sequence[Operand]") -> Lazy:
    """A number, or nested lists of numbers and traced values."""
    return stack([literal(x) for x in value]) if isinstance(value, Sequence) else lazy(value)


Index: TypeAlias = "Lazy | int | slice | Sequence[Operand] | None"


def _one_for_each_axis(shape: Shape, given: Sequence[Index]) -> list[Index]:
    used = sum(i is not None and i is not Ellipsis for i in given)  # type: ignore[comparison-overlap]
    if used > len(shape):
        raise Error(f"a table of {len(shape)} axes needs one index for each, got {used}")
    gap = next((n for n, i in enumerate(given) if i is Ellipsis), len(given))  # type: ignore[comparison-overlap]
    return [*given[:gap], *[slice(None)] * (len(shape) - used), *given[gap + 1 :]]


def index(x: Lazy, given: "Index | tuple[Index, ...]") -> Lazy:
    """`x[given]`, as in PyTorch. It refuses booleans: the shape would depend on their values."""
    items = _one_for_each_axis(x.shape, given if isinstance(given, tuple) else (given,))
    sizes = iter(x.shape)
    # For each axis of x: a constant, an array of indices, or an axis of the result and its slice.
    sources: list[Node | Lazy | tuple[int, range, int]] = []
    shape: list[int] = []
    picked: list[tuple[int, Lazy]] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = next(sizes)
        if isinstance(item, slice):
            if any(isinstance(end, Lazy) for end in (item.start, item.stop, item.step)):
                raise Error("a slice's bounds must be numbers; index with start + arange(n)")
            sources.append((len(shape), range(size)[item], size))
            shape.append(len(range(size)[item]))
        elif isinstance(item, int) and not isinstance(item, bool):
            if not -size <= item < size:
                raise Error(f"index {item} is out of range for an axis of {size}")
            sources.append(_index(item))
        else:
            sources.append(array := literal(item))
            picked.append((len(shape), array))
            if array.kind != INT:
                what = "booleans; use .long() or where" if array.kind == BOOL else "floats"
                raise Error(f"an index must hold integers, got {what}")
    # The axes of the index arrays stand in their place if they are adjacent, and else first.
    common = _common_shape(array for _, array in picked)
    place = picked[0][0] if len({at for at, _ in picked}) == 1 else 0

    def element(*at: Node) -> Node:
        shared, sliced = at[place : place + len(common)], at[:place] + at[place + len(common) :]

        def along(source: Node | Lazy | tuple[int, range, int]) -> Node:
            if isinstance(source, Lazy):
                return _broadcast_at(source, shared, common)
            if isinstance(source, Node):
                return source
            axis, kept, size = source
            if kept == range(size):
                return sliced[axis]
            return _scaled(_from_start(sliced[axis], len(kept)), kept.step, kept.start)

        return x.at(*map(along, sources))

    return Lazy((*shape[:place], *common, *shape[place:]), element)


def gather(x: Lazy, axis: int, indices: Lazy) -> Lazy:
    axis = normalize_axis_index(axis, len(x.shape))
    return Lazy(indices.shape, lambda *at: x.at(*at[:axis], indices.at(*at), *at[axis + 1 :]))


def reduce(x: Lazy, axes: Axes, keep: bool, join: Callable[[list[Node]], Node]) -> Lazy:
    """`join` gets all the elements along `axes`. None is every axis."""
    rank = len(x.shape)
    chosen = range(rank) if axes is None or not rank else normalize_axis_tuple(axes, rank)
    if not 0 < (count := math.prod(x.shape[axis] for axis in chosen)) <= MOST_REDUCED:
        raise Error(f"a reduction must cover 1 to {MOST_REDUCED} elements, got {count}")
    kept = [axis for axis in range(rank) if keep or axis not in chosen]

    def element(*at: Node) -> Node:
        places = [
            map(_index, range(n)) if axis in chosen else [at[kept.index(axis)]]
            for axis, n in enumerate(x.shape)
        ]
        return join([x.at(*each) for each in itertools.product(*places)])

    return Lazy((1 if axis in chosen else x.shape[axis] for axis in kept), element)

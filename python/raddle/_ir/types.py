"""The MLIR type of an array: which of its sizes and strides are compiled in."""

from collections.abc import Container
from typing import NamedTuple

from raddle._arguments.arrays import Array

FLOATS = ("f16", "bf16", "f32", "f64")
_INDICES = ("i1", "i32", "i64")


class Type(NamedTuple):
    """A scalar if it has no sizes, and a cache if it has strides. None is a run-time value."""

    element: str
    sizes: tuple[int | None, ...] | None = None
    strides: tuple[int | None, ...] = ()
    strided: bool = False
    """Whether the last axis may have any stride."""

    def __str__(self) -> str:
        if self.sizes is None:
            return self.element
        shape = "x".join([*map(_text, self.sizes), self.element])
        if not self.strides:
            return f"tensor<{shape}>"
        strides = ", ".join(map(_text, (*self.strides, None if self.strided else 1)))
        return f"!raddle.cache<{shape}, strides = [{strides}]>"


def _text(number: int | None) -> str:
    return "?" if number is None else str(number)


def sum_type(element: str) -> str:
    return "f64" if element == "f64" else "f32"


def is_strided(array: Array) -> bool:
    """Whether the array holds floats or codes that are not adjacent along its last axis."""
    has_steps = len(array.shape) > 0 and array.shape[-1] > 1 and 0 not in array.shape
    return array.element not in _INDICES and has_steps and array.strides[-1] != 1


def tensor_type(array: Array, free: Container[int]) -> Type:
    sizes = tuple(None if i in free else n for i, n in enumerate(array.shape))
    return Type(array.element, sizes, (), is_strided(array))


def cache_type(array: Array, free: Container[int], paged: bool) -> Type:
    return tensor_type(array, free)._replace(strides=layout_of(array, paged))


def layout_of(array: Array, paged: bool) -> tuple[int | None, ...]:
    """The strides of a cache that no batch size, length or capacity can change."""
    batch, heads, slots, dim = array.shape
    outer, head, slot, _ = array.strides
    if is_strided(array):
        return None, None, None

    def whole(stride: int) -> int | None:
        """A stride that is no multiple of the head dim comes from padding.

        It stays a run-time value, so that each amount of padding does not compile again.
        """
        return stride if 0 < stride < 1 << 40 and stride % max(dim, 1) == 0 else None

    def inside(stride: int, size: int, bound: int) -> int | None:
        # The stride of an axis of one element may be anything.
        return dim if size == 1 else whole(stride) if stride < bound else None

    if paged:
        return whole(outer), inside(head, heads, outer), inside(slot, slots, outer)
    if slot == dim or ((slots == 1 or 0 in array.shape) and not whole(slot)):
        return None, None, dim
    # A slot's stride depends on the batch size if it has the sequences within it.
    if whole(slot) and (slot <= outer or (batch <= 1 and slot == heads * dim)):
        return None, inside(head, heads, slot), slot
    return None, None, None

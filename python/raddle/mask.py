"""Masks: which keys `j` a query at position `p` sees. They combine with `&`, `|` and `~`."""

import functools
import warnings
from collections.abc import Callable, Hashable
from dataclasses import dataclass

from raddle._arguments.numbers import integer
from raddle._arguments.protocols import ArrayLike
from raddle._native import Error
from raddle._run import dynamo
from raddle._tracing import BOOL, Traced, trace

__all__ = [
    "Mask",
    "array",
    "band",
    "causal",
    "chunked",
    "document",
    "prefix",
    "select",
    "tree",
    "where",
    "window",
]

_UNLIMITED = 1 << 62
_MOST_PARTS = 256
_MOST_LISTED = 1 << 20


@dataclass(frozen=True, eq=False)
class Mask:
    """A predicate that is compiled into the kernel. Make one with this module's functions."""

    _shown: str
    _op: str
    """Its syntax, with `{0.name}` and `{0.type}` for the first of its masks or arrays."""
    _masks: tuple["Mask", ...] = ()
    _arrays: tuple[object, ...] = ()
    _parts: int = 1

    def _identity(self) -> tuple[object, ...]:
        return self._shown, self._op, self._masks, tuple(map(id, self._arrays))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mask) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    @functools.cached_property
    def _summary(self) -> tuple[Hashable, tuple[object, ...]]:
        """What is compiled in, and the arrays that are read at each call."""
        parts = [part._summary for part in self._masks]
        return (self._op, *[key for key, _ in parts]), sum((x for _, x in parts), self._arrays)

    @property
    def _follows_distances(self) -> bool:
        """Whether it depends on `p - j` alone."""
        known = self._op.split()[0] in ("causal", "window", "band", "and", "or", "not")
        return known and all(part._follows_distances for part in self._masks)

    def __repr__(self) -> str:
        return self._shown

    def __bool__(self) -> bool:
        warnings.warn(
            "a mask is always true, so `a and b` is b alone, and `not a` is False. Combine masks "
            "with &, | and ~, and test for a missing one with `is None`",
            stacklevel=2,
        )
        return True

    def __and__(self, other: "Mask") -> "Mask":
        return _join("({} & {})", "and {0.name}, {1.name}", self, other)

    def __or__(self, other: "Mask") -> "Mask":
        return _join("({} | {})", "or {0.name}, {1.name}", self, other)

    __rand__, __ror__ = __and__, __or__

    def __invert__(self) -> "Mask":
        return _join("~{}", "not {0.name}", self)


def _join(shown: str, op: str, *masks: Mask) -> Mask:
    for other in masks:
        if not isinstance(other, Mask):
            raise Error(
                f"a mask combines only with masks, got {type(other).__name__}; see mask.array"
            )
    parts = 1 + sum(mask._parts for mask in masks)
    if parts > _MOST_PARTS:
        raise Error(f"a mask may have at most {_MOST_PARTS} parts")
    return Mask(shown.format(*masks), op, masks, _parts=parts)


def _reading(shown: str, op: str, *arrays: object) -> Mask:
    return Mask(shown, op, (), arrays)


def _size(name: str, n: object) -> int:
    size = integer(f"the {name}'s size", n)
    if size < 1:
        raise Error(f"the {name}'s size must be at least 1, got {size}")
    return size


def causal() -> Mask:
    """Sees the keys with `j <= p`."""
    return Mask("causal()", "causal")


def window(n: int) -> Mask:
    """Sees the last `n` keys, those with `0 <= p - j < n`."""
    size = _size("window", n)
    return Mask(f"window({size})", f"window {size}") if size < _UNLIMITED else causal()


def band(left: int | None, right: int | None) -> Mask:
    """Sees the keys with `-right <= p - j <= left`. None is no limit, and -1 is a distance."""
    sides = {
        name: integer(name, n) for name, n in (("left", left), ("right", right)) if n is not None
    }
    words = [f"{name}({max(n, 1 - _UNLIMITED)})" for name, n in sides.items() if n < _UNLIMITED]
    return Mask(f"band({sides.get('left')}, {sides.get('right')})", " ".join(["band", *words]))


def chunked(n: int) -> Mask:
    """Sees the keys with `j <= p` and `j // n == p // n`."""
    size = _size("chunk", n)
    return Mask(f"chunked({size})", f"chunked {size}") if size < _UNLIMITED else causal()


def prefix(lengths: ArrayLike) -> Mask:
    """Sees the keys with `j < lengths[b]`."""
    return _reading("prefix(...)", "prefix {0.name} : {0.type}", lengths)


def document(ids: ArrayLike) -> Mask:
    """Sees the keys with `ids[b, p] == ids[b, j]`."""
    return _reading("document(...)", "document {0.name} : {0.type}", ids)


def tree(a: ArrayLike, depths: ArrayLike | None = None) -> Mask:
    """Row `i` sees the keys before the queries' own, and draft `d` where `a[b, i, d]`.

    With `depths`, draft `i` has the position of draft 0 plus `depths[b, i]`, as it would in serial
    decoding. That holds for the rest of the mask, and for the call's `score`.
    """
    if depths is None:
        return _reading("tree(...)", "tree {0.name} : {0.type}", a)
    return _reading("tree(...)", "tree {0.name} depths({1.name} : {1.type}) : {0.type}", a, depths)


def array(a: ArrayLike) -> Mask:
    """Row `i` sees slot `j` where `a[b, h, i, j]`. `a` holds booleans, and broadcasts."""
    return _reading("array(...)", "array {0.name} : {0.type}", a)


def select(indices: ArrayLike, *, block: int = 1) -> Mask:
    """Row `i` of head `h` sees key `j` where `j // block` is in `indices[b, h // (Hq // Hs), i]`.

    `indices` is `[B,Hs,Lq,n]`, or `[total,Hs,n]` with `q_offsets`, and Hs is 1, Hkv or Hq. Order
    and repeats change nothing, and an entry that is negative or past the last key names nothing.
    Alone or under `&`, only the listed keys are read.
    """
    size = _size("block", block)
    if size > _MOST_LISTED:
        raise Error(f"the block's size may be at most 2^20, got {size}")
    shown = "select(...)" if size == 1 else f"select(..., block={size})"
    return _reading(shown, f"select {{0.name}} block({size}) : {{0.type}}", indices)


def where(fn: Callable[[Traced, Traced, Traced, Traced], object]) -> Mask:
    """Sees the keys for which `fn(b, h, p, j)`.

    It is traced now, so its numbers are fixed. The arrays that it captures are read at each call.
    """
    region = dynamo.untraced(trace)("mask.where's function", fn, tuple("bhpj"), BOOL)
    return _reading("where(...)", f"where {region.text}", *region.tables)

"""Masks: which keys `j` a query at position `p` sees."""

from dataclasses import dataclass

from raddle._native import Error
from raddle._numbers import integer

__all__ = ["Mask", "causal", "window"]

_UNLIMITED = 1 << 62


@dataclass(frozen=True)
class Mask:
    """A predicate that is compiled into the kernel. Make one with this module's functions."""

    _window: int | None = None

    def __repr__(self) -> str:
        return "causal()" if self._window is None else f"window({self._window})"

    def _op(self) -> str:
        if self._window is None:
            return "mask.causal"
        return f"mask.window {self._window:d}"


def causal() -> Mask:
    """Sees the keys with `j <= p`."""
    return Mask()


def window(n: int) -> Mask:
    """Sees the last `n` keys, those with `0 <= p - j < n`."""
    size = integer("the window's size", n)
    if size < 1:
        raise Error(f"the window's size must be at least 1, got {size}")
    return Mask(size if size < _UNLIMITED else None)

"""Repeats the calls of a function under `jit` without running it, where nobody could tell.

That is so for a function that has a fingerprint, reaches arrays only through its arguments and
through masks, and uses no library but Raddle. Besides its calls, all that it can do is to slice its
arguments and to compute on their integers, and a rerun repeats those steps.
"""

from collections.abc import Hashable, Sequence
from types import ModuleType

from raddle import _native
from raddle._arguments.traced import Argument, Operation, Step
from raddle._arguments.views import Quantized
from raddle._replay import shortcuts
from raddle._replay.shortcuts import NoKeyError, Shortcut, facts_of
from raddle._tracing import Region, Table
from raddle._tracing.fingerprints import NO_FINGERPRINT, summarize_code
from raddle.mask import Mask

_LIBRARIES = frozenset(("math", "raddle", "raddle.mask", "raddle.math"))
_WITHOUT_A_KEY = (NoKeyError, RuntimeError, *NO_FINGERPRINT)


def _summarize_code(x: object) -> tuple[Hashable, tuple[object, ...]]:
    return (Quantized, ()) if x is Quantized else summarize_code(x, _LIBRARIES)


def _summarize_other(x: object) -> tuple[Hashable, tuple[object, ...]]:
    if type(x) is Table:
        return Table, (x._array,)
    if callable(x) or type(x) is ModuleType:
        return _summarize_code(x)
    return shortcuts.summarize_other(x)


def key_of(
    function: object,
    arguments: tuple[object, ...],
    keywords: dict[str, object],
    reachable: list[object],
) -> Hashable | None:
    """The key of a rerun, or None. `reachable` gets the arrays that the function can reach."""
    values, settings = (function, arguments), _native.settings()
    try:
        key = _native.summarize(
            settings, values, keywords, reachable, {}, facts_of, _summarize_other
        )
    except _WITHOUT_A_KEY:
        return None
    return None if shortcuts.is_intercepted() else key


def _summarize_opaque(x: object) -> tuple[Hashable, tuple[object, ...]]:
    if type(x) in (Argument, Mask, Region, Table) or hasattr(type(x), "__cuda_stream__"):
        return None, ()
    return _summarize_code(x)


def reads_no_contents(function: object, given: tuple[object, ...]) -> bool:
    """Whether it reaches no bare array and no list. `given` has the leaves of its arguments."""
    try:
        _native.summarize(None, (function, given), {}, [], None, {}, _summarize_opaque)
    except NO_FINGERPRINT:
        return False
    return True


class Place:
    """An array's number in a rerun. The reachable arrays come first, then those that steps made."""

    def __init__(self, number: int) -> None:
        self.number = number


class Rerun:
    def __init__(
        self,
        reachable: Sequence[object],
        steps: Sequence[Step],
        shortcut: Shortcut,
        passed: Sequence[object],
    ) -> None:
        """Raises a KeyError if one of the arrays came from neither `reachable` nor a step."""
        self._places = {id(x): place for place, x in enumerate(reachable)}
        self._steps: list[tuple[Operation, int, object]] = []
        self._count = len(reachable)
        for operation, first, second, made in steps:
            other = self.place_of(second) if hasattr(second, "__dlpack__") else second
            self._steps.append((operation, self._places[id(first)], other))
            for array in made if isinstance(made, tuple) else (made,):
                self._places.setdefault(id(array), self._count)
                self._count += 1
        self._shortcut, self._passed = shortcut, [self._places[id(x)] for x in passed]
        self._equal_addresses = _native.first_equal_addresses(list(passed))

    def place_of(self, array: object) -> Place:
        return Place(self._places[id(array)])

    def place_of_result(self, in_shortcut: int) -> Place:
        made = in_shortcut - len(self._passed)
        return Place(self._count + made if made >= 0 else self._passed[in_shortcut])

    def run(self, arrays: list[object]) -> bool:
        """Appends what the steps and the graph make to `arrays`, which holds the reachable ones.

        Returns False, with nothing written, if the shortcut does not fit these arrays.
        """
        for operation, first, second in self._steps:
            other = arrays[second.number] if type(second) is Place else second
            made = operation(arrays[first], other)
            arrays += made if isinstance(made, tuple) else (made,)
        passed = [arrays[place] for place in self._passed]
        if _native.first_equal_addresses(passed) != self._equal_addresses:
            return False
        if not self._shortcut.run(passed):
            return False
        arrays += passed[len(self._passed) :]
        return True

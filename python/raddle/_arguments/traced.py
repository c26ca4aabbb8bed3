"""What a function under `jit` holds in the place of arrays, whose contents are not there yet."""

import functools
import operator
from collections.abc import Callable, Iterator
from typing import NamedTuple, NoReturn, Protocol, TypeAlias

import numpy as np

from raddle._arguments.arrays import is_torch
from raddle._native import Error

_BASIC_INDICES = frozenset((int, slice, type(None), type(Ellipsis)))
_FACTS = frozenset(("shape", "ndim", "dtype", "device", "size", "dim"))
_VIEWS = frozenset(
    (
        "transpose",
        "swapaxes",
        "permute",
        "view",
        "reshape",
        "unsqueeze",
        "squeeze",
        "unbind",
        "split",
        "chunk",
    )
)


class Sliceable(Protocol):
    """An array with at least one axis, from any library."""

    @property
    def dtype(self) -> object: ...
    def __len__(self) -> int: ...
    def __getitem__(self, index: object, /) -> "Sliceable": ...


_Made: TypeAlias = Sliceable | tuple[Sliceable, ...]
Operation: TypeAlias = Callable[..., _Made]
"""Takes an array and one more value, such as an index, and gives an array or a tuple of them."""


class _Traced:
    """Refuses whatever would read or write the contents before the graph has run."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise Error(
            "inside raddle.jit, an array can be passed to raddle's calls; an argument can also be "
            "sliced or transposed, and one of integers added to. Compute anything else outside it"
        )

    __array__ = __array_ufunc__ = __dlpack__ = __bool__ = __int__ = __float__ = __index__ = _refuse
    __setitem__ = __iadd__ = __isub__ = __imul__ = __truediv__ = __rtruediv__ = _refuse
    __matmul__ = __rmatmul__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = __eq__ = __ne__ = (
        _refuse
    )
    __pow__ = __and__ = __or__ = __abs__ = _refuse
    __hash__ = object.__hash__

    @classmethod
    def __torch_function__(cls, *_: object, **__: object) -> NoReturn:
        cls()._refuse()

    def __getattr__(self, name: str) -> object:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def __getitem__(self, index: object) -> object:
        items = index if isinstance(index, tuple) else (index,)
        if _BASIC_INDICES.issuperset(map(type, items)):
            return self._sliced(index)
        for item in items:
            # In a mask or a score function, the index is a traced value.
            if hasattr(type(item), "_look_up"):
                return item._look_up(self, index)
        return self._picked(items)

    def _picked(self, items: tuple[object, ...]) -> object:
        self._refuse()

    def _sliced(self, index: object) -> object:
        self._refuse()

    def _compute(self, function: Operation, other: object) -> object:
        self._refuse()

    def __add__(self, other: object) -> object:
        return self._compute(operator.add, other)

    def __sub__(self, other: object) -> object:
        return self._compute(operator.sub, other)

    def __mul__(self, other: object) -> object:
        return self._compute(operator.mul, other)

    def __floordiv__(self, other: object) -> object:
        return self._compute(operator.floordiv, other)

    def __mod__(self, other: object) -> object:
        return self._compute(operator.mod, other)

    def __rsub__(self, other: object) -> object:
        return self._compute(lambda own, left: left - own, other)

    def __invert__(self) -> object:
        return self._compute(lambda own, _: ~own, None)

    __radd__, __rmul__ = __add__, __mul__


class Step(NamedTuple):
    """Records that `operation(first, second)` gave `made`: an array, or a tuple of them."""

    operation: Operation
    first: object
    second: object
    made: object


class Owner:
    """Stands for one run of a function under `jit`."""

    _summary: tuple[bool, tuple[()]] = (True, ())
    """Its part in a call's key. It changes when the run ends, so that no later call matches."""

    def end(self) -> None:
        self._summary = False, ()


class Result(_Traced):
    """What an op of the graph will give."""

    def __init__(self, owner: Owner, facts: tuple[int, tuple[int, ...], str]) -> None:
        """`facts` are its number among the results of `owner`, its shape and its type."""
        self._owner, self._summary = owner, (facts, (owner,))
        self._number, self.shape, self._element = facts

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Argument(_Traced):
    """An array that the caller passed."""

    def __init__(self, array: Sliceable, steps: list[Step], of: "Argument | None" = None) -> None:
        """`steps` gets whatever is done to it. It may be made `of` another."""
        self._array, self._steps, self._summary = array, steps, (None, (array,))
        self._written: list[bool] = [False] if of is None else of._written

    def __iter__(self) -> Iterator[object]:
        return (self[i] for i in range(len(self)))

    def __len__(self) -> int:
        return len(self._array)

    def __getattr__(self, name: str) -> object:
        if name in _FACTS:
            return getattr(self._array, name)
        if name in ("T", "mT"):
            return self._derive(getattr, name)
        if name in _VIEWS:
            return lambda *given, **named: self._derive(
                _call, operator.methodcaller(name, *given, **named)
            )
        return super().__getattr__(name)

    def _sliced(self, index: object) -> object:
        return self._derive(operator.getitem, index)

    def _picked(self, items: tuple[object, ...]) -> object:
        # Indexing by an array of booleans gives a shape that depends on its contents. So the step
        # gets no operands, which keeps a rerun from repeating it.
        picked = self._array[tuple(map(bare, items))]
        self._steps.append(Step(operator.getitem, None, None, picked))
        return self._checked(picked)

    def _is_constant(self) -> bool:
        """Ops write no integers but codes, so what is computed now from others stays true."""
        return _is_integral(self._array.dtype) and not self._written[0]

    def _may_be_written(self) -> None:
        """Notes that it holds codes or scales, and so does the argument that it came from."""
        self._written[0] = True

    def _derive(self, operation: Operation, other: object) -> object:
        made = operation(self._array, other)
        self._steps.append(Step(operation, self._array, other, made))
        return self._checked(made)

    def _checked(self, array: _Made) -> object:
        if isinstance(array, tuple):
            return tuple(map(self._checked, array))
        if not self._is_constant() and not _is_view(array, self._array):
            self._refuse()
        return Argument(array, self._steps, self)

    def _compute(self, function: Operation, other: object) -> object:
        if type(other) is not int and hasattr(type(other), "_look_up"):
            return NotImplemented
        if not self._is_constant() or (isinstance(other, Argument) and not other._is_constant()):
            self._refuse()
        return self._derive(function, bare(other))


def _call(array: Sliceable, method: Callable[[Sliceable], _Made]) -> _Made:
    return method(array)


@functools.cache
def _is_integral(dtype: object) -> bool:
    return any(kind in str(dtype) for kind in ("int", "bool"))


def _is_view(array: object, of: object) -> bool:
    if is_torch(array) and is_torch(of):
        return array.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()
    return isinstance(array, np.ndarray) and (array.size == 0 or np.may_share_memory(array, of))


def bare(value: object) -> object:
    """The array behind an Argument, and anything else as it is."""
    return value._array if isinstance(value, Argument) else value

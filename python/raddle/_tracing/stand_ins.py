"""What a traced function holds in the place of numbers and arrays."""

import functools
import sys
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any, NoReturn, Protocol, TypeAlias

import numpy as np

from raddle._arguments.arrays import DTYPE_NAMES, describe
from raddle._arguments.traced import Result, bare
from raddle._native import Error
from raddle._tracing import arrays, rules
from raddle._tracing.arrays import Lazy, Shape
from raddle._tracing.nodes import INT, REAL, Number, as_kind
from raddle._tracing.regions import MOST_OPS

_MOST_REMEMBERED = 1 << 16
# What each rule gave for its arguments. Some functions are traced at every call, and then all that
# an operator does is to look here.
_remembered: dict[Hashable, object] = {}
_kind_of = functools.cache(rules.kind_of)
_table = functools.lru_cache(maxsize=4096)(arrays.table)


class Watcher(Protocol):
    def constant(self, tensor: object) -> Number | list[Number] | None:
        """The value of a small tensor that the function made from numbers alone."""

    def detaches(self) -> bool:
        """Whether what is computed now has no gradient."""


PyTorchCall: TypeAlias = Callable[
    ["Trace", Callable[..., object], Sequence[object], Mapping[str, object]], object
]
"""Applies a function of PyTorch's to arguments and keywords, some of which are stand-ins."""


class UnindexableError(Error):
    """NumPy was asked to index one of its arrays by a traced value."""


def _layout(array: object) -> tuple[Shape, str]:
    if isinstance(array, Result):
        return array.shape, INT if array._element.startswith("i") else REAL
    array = bare(array)
    if hasattr(array, "dtype") and hasattr(array, "shape"):
        return tuple(map(int, array.shape)), _kind_of(array.dtype)
    described = describe("a table", array)
    return described.shape, _kind_of(DTYPE_NAMES[described.dtype])


class Trace:
    """One run of a function: the arrays that it has read so far."""

    def __init__(
        self, operators: Mapping[str, rules.Rule], device: object, call_pytorch: PyTorchCall
    ) -> None:
        self.operators, self.device, self.call_pytorch = operators, device, call_pytorch
        self.tables: list[object] = []
        self.watcher: Watcher | None = None
        self._slots: dict[int, int] = {}
        self._new_ops = 0

    def capture(self, array: object, shape: Shape, kind: str, clamps: bool = False) -> Lazy:
        if (slot := self._slots.setdefault(id(array), len(self.tables))) == len(self.tables):
            self.tables.append(array)
        return _table(slot, shape, kind, clamps)

    def stand_in(self, array: object) -> "Scalar":
        return Scalar(self, self.capture(array, *_layout(array)))

    def array_of(self, stand_in: "Scalar") -> object:
        for array in self.tables:
            if self.stand_in(array)._lazy is stand_in._lazy:
                return array
        raise Error("raddle.table takes an array, and not a traced value")

    def lower(self, x: object) -> object:
        """Puts a lazy array in the place of each stand-in and each array."""
        if type(x) is Scalar:
            if x._trace is not self:
                raise Error("a traced value was kept from another function's trace")
            return x._lazy
        if x is None or type(x) in (int, float, bool, str):
            return x
        if isinstance(x, list | tuple):
            return (list if isinstance(x, list) else tuple)(map(self.lower, x))
        if isinstance(x, slice):
            return slice(*map(self.lower, (x.start, x.stop, x.step)))
        if isinstance(x, np.bool_ | Real):
            return (
                bool(x)
                if isinstance(x, np.bool_)
                else int(x)
                if isinstance(x, Integral)
                else float(x)
            )
        if isinstance(x, Table):
            return self.capture(x._array, *x._layout, clamps=True)
        if self.watcher and (value := self.watcher.constant(x)) is not None:
            return self.remember(arrays.literal, (value,), {})
        if hasattr(x, "__dlpack__") and not isinstance(x, type):
            return self.capture(x, *_layout(x))
        return x

    def remember(
        self, rule: Callable[..., object], arguments: Sequence[object], named: Mapping[str, object]
    ) -> object:
        key = rule, *[x if type(x) is Lazy else _key(x) for x in arguments]
        if named:
            key += (_key(tuple(named.items())),)
        if (known := _remembered.get(key)) is None:
            # This stops a loop that never ends. The region's own limit counts distinct ops.
            self._new_ops += 1
            if self._new_ops > 8 * MOST_OPS:
                raise Error(f"a traced function may have at most {MOST_OPS} operations")
            if len(_remembered) >= _MOST_REMEMBERED:
                _remembered.clear()
            known = _remembered[key] = rule(*arguments, **named)
        return known

    def apply(self, rule: Callable[..., object], *arguments: object, **named: object) -> "Scalar":
        lowered = {name: self.lower(x) for name, x in named.items()} if named else named
        return self.lift(self.remember(rule, [*map(self.lower, arguments)], lowered))  # type: ignore[return-value]

    def result(self, x: Lazy) -> "Scalar":
        return Scalar(self, rules.detach(x) if self.watcher and self.watcher.detaches() else x)

    def lift(self, x: object) -> object:
        if type(x) is Lazy:
            return self.result(x)
        return type(x)([*map(self.lift, x)]) if isinstance(x, list | tuple) else x


def _key(x: object) -> Hashable:
    """Tells 1 from 1.0 and True, and 0.0 from -0.0."""
    if isinstance(x, list | tuple):
        return type(x), *map(_key, x)
    if isinstance(x, slice):
        return slice, x.start, x.stop, x.step
    if not isinstance(x, Hashable):
        raise Error(f"a traced function cannot compute with {type(x).__name__}")
    return x.hex() if isinstance(x, float) else (type(x), x)


current: ContextVar[Trace | None] = ContextVar("trace", default=None)


def _current() -> Trace:
    if (trace := current.get()) is None:
        raise Error(
            "raddle.math and raddle.table work only inside a mask.where or score function, "
            "or an activation"
        )
    return trace


def apply(name: str, *arguments: object) -> "Scalar":
    """Applies the elementwise function of that name, in the trace that is running."""
    return _current().apply(rules.COMMON[name], *arguments)


_Operator: TypeAlias = Callable[["Scalar", object], "Scalar"]


def _both_ways(name: str) -> tuple[_Operator, _Operator]:
    def forward(own: "Scalar", other: object) -> "Scalar":
        trace = own._trace
        if type(other) is Scalar and other._trace is trace:
            known = _remembered.get((trace.operators[name], own._lazy, other._lazy))
            if type(known) is Lazy:
                return trace.result(known)
        return trace.apply(trace.operators[name], own, other)

    return forward, lambda own, other: own._trace.apply(own._trace.operators[name], other, own)


def _in_place(name: str) -> _Operator:
    def operate(own: "Scalar", other: object) -> "Scalar":
        result = own._trace.apply(own._trace.operators[name], own, other)
        # After `b = a`, `a += 1` changes `b` too if they are tensors, and not if they are numbers.
        if own._trace.operators is not rules.TENSOR_OPERATORS:
            return result
        own._lazy = result._lazy
        return own

    return operate


def _unary(name: str) -> Callable[["Scalar"], "Scalar"]:
    return lambda own: own._trace.apply(own._trace.operators[name], own)


def _by_numpy(name: str, arguments: Sequence[object], named: Mapping[str, object]) -> "Scalar":
    if name not in rules.NUMPY:
        raise Error(f"Raddle has no rule for {name}")
    return _current().apply(rules.NUMPY[name], *arguments, **named)


class Scalar:
    """A boolean, an integer or a float that a kernel will compute, or a small array of them.

    It acts as a tensor of PyTorch's and as an array of NumPy's.
    """

    __slots__ = ("_lazy", "_trace")

    def __init__(self, trace: Trace, lazy: Lazy) -> None:
        self._trace, self._lazy = trace, lazy

    __add__, __radd__ = _both_ways("add")
    __sub__, __rsub__ = _both_ways("sub")
    __mul__, __rmul__ = _both_ways("mul")
    __truediv__, __rtruediv__ = _both_ways("truediv")
    __floordiv__, __rfloordiv__ = _both_ways("floordiv")
    __mod__, __rmod__ = _both_ways("mod")
    __pow__, __rpow__ = _both_ways("pow")
    __lshift__, __rlshift__ = _both_ways("lshift")
    __rshift__, __rrshift__ = _both_ways("rshift")
    __and__, __rand__ = _both_ways("and")
    __or__, __ror__ = _both_ways("or")
    __xor__, __rxor__ = _both_ways("xor")
    __lt__, __le__, __gt__, __ge__ = (_both_ways(name)[0] for name in ("lt", "le", "gt", "ge"))
    __eq__, __ne__ = (_both_ways(name)[0] for name in ("eq", "ne"))  # type: ignore[assignment]
    __iadd__, __isub__, __imul__, __itruediv__ = map(_in_place, ("add", "sub", "mul", "truediv"))
    __ifloordiv__, __imod__, __ipow__ = map(_in_place, ("floordiv", "mod", "pow"))
    __iand__, __ior__, __ixor__ = map(_in_place, ("and", "or", "xor"))
    __ilshift__, __irshift__ = map(_in_place, ("lshift", "rshift"))
    __neg__, __abs__, __invert__ = (_unary(name) for name in ("neg", "abs", "invert"))

    def __pos__(self) -> "Scalar":
        return self

    def __divmod__(self, other: object) -> tuple["Scalar", "Scalar"]:
        return self // other, self % other

    def __rdivmod__(self, other: object) -> tuple["Scalar", "Scalar"]:
        return self.__rfloordiv__(other), self.__rmod__(other)

    def __matmul__(self, other: object) -> "Scalar":
        return self._trace.apply(rules.matmul, self, other)

    def __getitem__(self, index: object) -> "Scalar":
        return self._trace.apply(arrays.index, self, index)

    def _look_up(self, array: object, index: object) -> "Scalar":
        """`array[index]` for a stand-in of `raddle.jit`, where this is one of the indices."""
        return self._trace.apply(arrays.index, array, index)

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a traced value without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator["Scalar"]:
        return (self[n] for n in range(len(self)))

    @property
    def shape(self) -> Shape:
        return self._lazy.shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def T(self) -> "Scalar":
        return self._trace.apply(rules.reverse_axes, self)

    @property
    def mT(self) -> "Scalar":
        return self._trace.apply(rules.NUMPY["swapaxes"], self, -1, -2)

    @property
    def dtype(self) -> object:
        """PyTorch's if that is imported. Either library's functions take either on a stand-in."""
        return getattr(sys.modules.get("torch", np), self._lazy.dtype)

    @property
    def device(self) -> object:
        torch = sys.modules.get("torch")
        return self._trace.device or (torch.device("cpu") if torch else "cpu")

    def __getattr__(self, name: str) -> Callable[..., object]:
        """A method of PyTorch's. It is NumPy's if only that has it, or if it is given an `axis`."""
        torch = sys.modules.get("torch")
        theirs = None if name.startswith("_") else getattr(torch and torch.Tensor, name, None)
        if not callable(theirs) and (name.startswith("_") or name not in rules.NUMPY):
            raise AttributeError(f"a traced value has no {name}")

        def method(*arguments: object, **named: object) -> object:
            if theirs is None or "axis" in named or "keepdims" in named:
                return _by_numpy(name, (self, *arguments), named)
            return self._trace.call_pytorch(self._trace, theirs, (self, *arguments), named)

        return method

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *arguments: object, **named: object
    ) -> "Scalar":
        name = ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}"
        # An operator with a number of NumPy's on its left comes here too.
        if name in ("add", "power") and isinstance(arguments[0], np.generic) and not named:
            return self._trace.apply(self._trace.operators[name[:3]], *arguments)
        return _by_numpy(name, arguments, named)

    def __array_function__(
        self,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object],
        named: Mapping[str, object],
    ) -> "Scalar":
        return _by_numpy(function.__name__, arguments, named)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: object,
        arguments: Sequence[object] = (),
        named: Mapping[str, object] | None = None,
    ) -> object:
        if function.__name__ == "__getitem__":
            return _current().apply(arrays.index, *arguments)
        trace = _current()
        return trace.call_pytorch(trace, function, arguments, named or {})

    def __bool__(self) -> NoReturn:
        raise Error(
            "a traced value has no truth yet, so `if`, `and`, `or`, `not`, `min`, `max` and "
            "`a < x < b` cannot take it. Write raddle.math.where(c, x, y), (a < x) & (x < b), "
            "|, ~, raddle.math.minimum or raddle.math.maximum"
        )

    def item(self) -> NoReturn:
        raise Error(
            "a traced value is no number yet. Use raddle.math, NumPy or torch in the place of "
            "math, int and float, and index a tensor or raddle.table(array) in the place of a list"
        )

    __index__ = __int__ = __float__ = __hash__ = __floor__ = __ceil__ = tolist = numpy = item

    def __array__(self, *_: object, **__: object) -> NoReturn:
        raise UnindexableError(
            "a traced value is no array yet. Index this array as raddle.table(array)[index]"
        )


Traced: TypeAlias = Any
"""A parameter of a user's traced function.

It gets a Scalar, which the function may treat as a number, an array of NumPy's or a tensor. No
narrower type would let a checker accept `torch.tanh(s)`, or a `score_mod` annotated with tensors.
"""


def _clamped_index(x: Lazy, index: object) -> Lazy:
    """Floats and booleans are indices too, and a number may be out of range."""
    given = index if isinstance(index, tuple) else (index,)
    to_integer = arrays.elementwise(lambda i: as_kind(i, INT))
    return arrays.index(
        x, tuple(to_integer(i) if isinstance(i, Lazy | int | float) else i for i in given)
    )


class Table:
    """An array that a traced function indexes. Its contents are read at each call."""

    def __init__(self, array: object) -> None:
        # The tracer may have put a stand-in in the place of a captured array of NumPy's.
        self._array = array._trace.array_of(array) if isinstance(array, Scalar) else array
        self._layout = _layout(self._array)

    def __getitem__(self, index: object) -> Scalar:
        return _current().apply(_clamped_index, self, index)

    def __iter__(self) -> NoReturn:
        raise Error("a table can only be indexed")


def table(array: object) -> Table:
    """For `raddle.table(array)[i, j]` in a traced function. An index out of range is clamped."""
    return Table(array)

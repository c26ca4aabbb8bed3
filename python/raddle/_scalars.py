"""Traces a Python function of scalars into the region of a mask, a score or an activation."""

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, NoReturn

import numpy as np

from raddle._arrays import DTYPE_NAMES, describe_table
from raddle._native import Error
from raddle._traced import bare, holds_integers, is_result

BOOL, INT, REAL = "i1", "i64", "f32"
_MOST_OPS = 4096


@dataclass(frozen=True)
class Region:
    """`text` has `{0}`, `{1}` and so on for each table's name, and `{0.type}` for its type."""

    text: str
    tables: tuple[Any, ...]

    @property
    def _key(self) -> Hashable:
        """Unhashable if it reads arrays."""
        return [] if self.tables else ("region", self.text)


class _Trace:
    def __init__(self, wide: bool) -> None:
        self.wide = wide
        self.names: dict[str, str] = {}
        self.tables: list[Any] = []

    def emit(self, text: str, kind: str) -> "Scalar":
        if text not in self.names and len(self.names) == _MOST_OPS:
            raise Error(f"a traced function may have at most {_MOST_OPS} operations")
        return Scalar(self, self.names.setdefault(text, f"%{len(self.names)}"), kind)


_current: ContextVar[_Trace | None] = ContextVar("trace", default=None)


def emit(text: str, kind: str) -> "Scalar":
    if (trace := _current.get()) is None:
        raise Error(
            "raddle.math and raddle.table work only inside a mask.where or score function, "
            "or an activation"
        )
    return trace.emit(text, kind)


def scalar(value: Any) -> "Scalar":
    """A traced value as it is, or a number as a constant."""
    if isinstance(value, Scalar):
        if value.trace is not _current.get():
            raise Error("a traced value was kept from another function's trace")
        return value
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if isinstance(value, bool):
        return emit(f"arith.constant {'true' if value else 'false'}", BOOL)
    if isinstance(value, Integral):
        if not -(1 << 63) <= int(value) < 1 << 63:
            raise Error(f"a traced function uses {value}, which does not fit 64 bits")
        return emit(f"arith.constant {int(value)} : i64", INT)
    if isinstance(value, Real) and (trace := _current.get()) and trace.wide:
        return emit(f"arith.constant 0x{struct.pack('>d', float(value)).hex()} : f32", REAL)
    if isinstance(value, Real):
        with np.errstate(over="ignore"):
            (bits,) = struct.unpack("I", np.float32(float(value)).tobytes())
        return emit(f"arith.constant 0x{bits:08X} : f32", REAL)
    raise Error(
        f"a traced function cannot compute with {type(value).__name__}; "
        "read an array as raddle.table(array)[index]"
    )


def as_kind(value: Any, kind: str) -> "Scalar":
    """Widens a boolean or an integer. A float becomes an integer by dropping its fraction."""
    x = scalar(value)
    if x.kind == kind:
        return x
    if kind == BOOL:
        return _compare("ne", "une", x, 0)
    if x.kind == BOOL:
        return as_kind(emit(f"arith.extui {x.name} : i1 to i64", INT), kind)
    return emit(
        f"arith.{'sitofp' if kind == REAL else 'fptosi'} {x.name} : {x.kind} to {kind}", kind
    )


def alike(values: Sequence[Any], least: str) -> list["Scalar"]:
    """The values, in the widest of their kinds and `least`."""
    scalars = [scalar(value) for value in values]
    kind = max(least, *(x.kind for x in scalars), key=(BOOL, INT, REAL).index)
    return [as_kind(x, kind) for x in scalars]


def binary(integers: str, reals: str, a: Any, b: Any) -> "Scalar":
    x, y = alike((a, b), INT if integers else REAL)
    return emit(
        f"arith.{reals if x.kind == REAL else integers} {x.name}, {y.name} : {x.kind}", x.kind
    )


def unary(name: str, value: Any) -> "Scalar":
    return emit(f"{name} {as_kind(value, REAL).name} : f32", REAL)


def _compare(integers: str, reals: str, a: Any, b: Any) -> "Scalar":
    x, y = alike((a, b), INT)
    test = f"cmpf {reals}" if x.kind == REAL else f"cmpi {integers}"
    return emit(f"arith.{test}, {x.name}, {y.name} : {x.kind}", BOOL)


def _bitwise(name: str, a: Any, b: Any) -> "Scalar":
    x, y = alike((a, b), BOOL)
    if x.kind == REAL:
        raise Error(
            "&, | and ^ got a float. Put each comparison in parentheses, and write 2**n as 1 << n"
        )
    return emit(f"arith.{name} {x.name}, {y.name} : {x.kind}", x.kind)


def select(condition: Any, a: Any, b: Any) -> "Scalar":
    test, (x, y) = as_kind(condition, BOOL), alike((a, b), BOOL)
    return emit(f"arith.select {test.name}, {x.name}, {y.name} : {x.kind}", x.kind)


def _divide(a: Any, b: Any) -> tuple["Scalar", "Scalar"]:
    """Python's `divmod`."""
    x, y = alike((a, b), INT)
    if x.kind == INT:
        return binary("floordivsi", "", x, y), emit(f"raddle.mod {x.name}, {y.name}", INT)
    # The rounded quotient may be one off.
    quotient = unary("math.floor", x / y)
    rest = select(quotient == 0, x, x - quotient * y)
    step = select((rest != 0) & ((rest < 0) ^ (y < 0)), -1.0, abs(rest) >= abs(y))
    return quotient + step, select(step == 0, rest, rest - step * y)


def _small_power(base: "Scalar", count: "Scalar") -> Any:
    """By squaring, for a count from 0 to 63, so that whole numbers stay exact."""
    product: Any = 1
    for bit in range(6):
        product, base = product * select(count & (1 << bit), base, 1), base * base
    return product


def _power(base: Any, exponent: Any) -> Any:
    """With a traced exponent it is a float, since that exponent may be negative."""
    if isinstance(exponent, Real) and abs(float(exponent)) <= 64 and float(exponent).is_integer():
        (x,) = alike((base,), INT if isinstance(exponent, Integral) else REAL)
        product = as_kind(math.prod([x] * abs(int(float(exponent)))), x.kind)
        return product if float(exponent) >= 0 else 1 / product
    x, (n,) = as_kind(base, REAL), alike((exponent,), INT)
    size = select(n == 0, 1.0, unary("math.exp", n * unary("math.log", abs(x))))
    odd = n % 2 == 1
    if n.kind == REAL:
        return size * select(x < 0, select(odd, -1.0, select(n % 2 == 0, 1.0, math.nan)), 1.0)
    exact = _small_power(x, abs(n))
    return select(abs(n) < 64, select(n < 0, 1 / exact, exact), select((x < 0) & odd, -size, size))


def _two_to(count: Any) -> Any:
    if isinstance(count, Scalar) and count.kind != REAL:
        return _small_power(scalar(2), binary("minsi", "", binary("maxsi", "", count, 0), 62))
    if not isinstance(count, Integral) or not 0 <= int(count) < 63:
        raise Error("a shift's count must be an integer from 0 to 62")
    return 1 << int(count)


_Operator = Callable[[Any, Any], Any]


def _both_ways(function: _Operator) -> tuple[_Operator, _Operator]:
    return lambda a, b: function(a, b), lambda a, b: function(b, a)


class Scalar:
    """A boolean, an integer or a float that a kernel will compute."""

    def __init__(self, trace: _Trace, name: str, kind: str) -> None:
        self.trace, self.name, self.kind = trace, name, kind

    __add__, __radd__ = _both_ways(lambda a, b: binary("addi", "addf", a, b))
    __sub__, __rsub__ = _both_ways(lambda a, b: binary("subi", "subf", a, b))
    __mul__, __rmul__ = _both_ways(lambda a, b: binary("muli", "mulf", a, b))
    __truediv__, __rtruediv__ = _both_ways(lambda a, b: binary("", "divf", a, b))
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: _divide(a, b)[0])
    __mod__, __rmod__ = _both_ways(lambda a, b: _divide(a, b)[1])
    __divmod__, __rdivmod__ = _both_ways(_divide)
    __lshift__, __rlshift__ = _both_ways(lambda a, b: scalar(a) * _two_to(b))
    __rshift__, __rrshift__ = _both_ways(lambda a, b: scalar(a) // _two_to(b))
    __pow__, __rpow__ = _both_ways(_power)
    __and__, __rand__ = _both_ways(lambda a, b: _bitwise("andi", a, b))
    __or__, __ror__ = _both_ways(lambda a, b: _bitwise("ori", a, b))
    __xor__, __rxor__ = _both_ways(lambda a, b: _bitwise("xori", a, b))
    __lt__, __gt__ = _both_ways(lambda a, b: _compare("slt", "olt", a, b))
    __le__, __ge__ = _both_ways(lambda a, b: _compare("sle", "ole", a, b))

    def __eq__(self, other: object) -> Any:
        return _compare("eq", "oeq", self, other)

    def __ne__(self, other: object) -> Any:
        return _compare("ne", "une", self, other)

    def __pos__(self) -> "Scalar":
        return self

    def __neg__(self) -> Any:
        return unary("arith.negf", self) if self.kind == REAL else 0 - self

    def __invert__(self) -> Any:
        return self ^ (True if self.kind == BOOL else -1)

    def __abs__(self) -> "Scalar":
        return unary("math.absf", self) if self.kind == REAL else binary("maxsi", "", self, -self)

    def __bool__(self) -> NoReturn:
        raise Error(
            "a traced value has no truth yet, so `if`, `and`, `or`, `not`, `min`, `max` and "
            "`a < x < b` cannot take it. Write raddle.math.where(c, x, y), (a < x) & (x < b), "
            "|, ~, raddle.math.minimum or raddle.math.maximum"
        )

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise Error(
            "a traced value is no number yet. Use raddle.math in the place of math, NumPy or "
            "torch, and index an array as raddle.table(array)[index]"
        )

    __index__ = __int__ = __float__ = __array__ = __hash__ = __len__ = _refuse
    # NumPy's scalars then leave their operators to this class.
    __array_priority__ = 1000

    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> NoReturn:
        cls._refuse(cls)  # type: ignore[arg-type]


class Table:
    """An array that a traced function indexes. Its contents are read at each call."""

    def __init__(self, array: Any) -> None:
        self._array = array
        if is_result(array):
            self._rank, self._kind = array.ndim, INT if holds_integers(array) else REAL
            return
        described = describe_table("a table", bare(array), None)
        name = DTYPE_NAMES[described.dtype]
        self._rank, self._kind = (
            len(described.shape),
            BOOL if name == "bool" else INT if "int" in name else REAL,
        )

    def __getitem__(self, index: Any) -> Scalar:
        given = index if isinstance(index, tuple) else (index,)
        if len(given) != self._rank or not given:
            raise Error(f"a table of {self._rank} axes needs one index for each, got {len(given)}")
        indices = [as_kind(x, INT) for x in given]
        tables = indices[0].trace.tables
        if not any(known is self._array for known in tables):
            tables.append(self._array)
        n = next(i for i, known in enumerate(tables) if known is self._array)
        names = ", ".join(x.name for x in indices)
        return emit(
            f"raddle.lookup {{{n}.name}}[{names}] : {{{n}.type}} -> {self._kind}", self._kind
        )

    def __iter__(self) -> NoReturn:
        raise Error("a table can only be indexed")


def table(array: Any) -> Table:
    """For `raddle.table(array)[i, j]` in a traced function. An index out of range is clamped."""
    return Table(array)


def trace(
    label: str, function: Any, arguments: dict[str, str], result: str, *, wide: bool = False
) -> Region:
    """`arguments` gives the name and the kind of each. If `wide`, floats are f64."""
    if not callable(function):
        raise Error(
            f"{label} must be a function of ({', '.join(arguments)}), got {type(function).__name__}"
        )
    own = _Trace(wide)
    token = _current.set(own)
    try:
        value = scalar(
            _call(
                label, function, [Scalar(own, f"%{name}", kind) for name, kind in arguments.items()]
            )
        )
        if result == BOOL and value.kind != BOOL:
            raise Error(f"{label} must return a boolean, such as a comparison, got {value.kind}")
        value = as_kind(value, result)
    finally:
        _current.reset(token)
    header = ", ".join(f"%{name}: {kind}" for name, kind in arguments.items())
    body = "".join(f"    {name} = {text}\n" for text, name in own.names.items())
    text = f"{{{{\n  ^bb0({header}):\n{body}    raddle.yield {value.name} : {result}\n  }}}}"
    return Region(text.replace(f" {REAL}", " f64") if wide else text, tuple(own.tables))


def _call(label: str, function: Any, scalars: list[Scalar]) -> Any:
    try:
        value = function(*scalars)
    except (TypeError, IndexError, AttributeError) as error:
        names = ", ".join(x.name[1:] for x in scalars)
        raise Error(
            f"{label} cannot be traced as a function of ({names}): {error}. It may use operators, "
            "raddle.math, and raddle.table(array)[index] to read an array"
        ) from error
    if value is None:
        raise Error(f"{label} returned None, expected a value")
    return value

"""Scalar expressions, and arithmetic on them with Python's meaning."""

import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

from raddle._native import Error

BOOL, INT, REAL = "i1", "i64", "f32"
_DETACH = "raddle.detach "
Number: TypeAlias = bool | int | float
Term: TypeAlias = "Node | Number"
_Operator: TypeAlias = Callable[["Node", Term], "Node"]


def _both_ways(function: Callable[[Term, Term], "Node"]) -> tuple[_Operator, _Operator]:
    return lambda a, b: function(a, b), lambda a, b: function(b, a)


class Node:
    """An op and its operands. It belongs to no one trace, and never changes.

    Its text is `head`, then its operands' names, then `tail`. An argument has its name as its head.
    """

    __slots__ = (
        "clamps",
        "head",
        "kind",
        "narrow",
        "number",
        "operands",
        "signed",
        "sloped",
        "slot",
        "tail",
    )

    def __init__(
        self,
        kind: str,
        head: str,
        operands: Sequence["Node"] = (),
        tail: str = "",
        *,
        signed: bool = True,
        number: Number | None = None,
        slot: int | None = None,
        clamps: bool = False,
        narrow: str = "",
    ) -> None:
        self.kind, self.head, self.operands, self.tail = kind, head, tuple(operands), tail
        self.signed = signed and kind != BOOL
        """Whether it may be negative. An index that cannot be needs no wrapping."""
        self.sloped: bool = (
            kind == REAL and head != _DETACH and (head == "%s" or any(x.sloped for x in operands))
        )
        """Whether a gradient passes through it to the score."""
        self.narrow = narrow
        """The type of an integer of 8 or 16 bits, such as "uint8". Kernels still use 64 bits."""
        self.number = number
        """A constant's value."""
        self.slot, self.clamps = slot, clamps
        """Which of the trace's tables a lookup reads, and whether its user asked for clamping."""

    __add__, __radd__ = _both_ways(lambda a, b: binary("addi", "addf", a, b))
    __sub__, __rsub__ = _both_ways(lambda a, b: binary("subi", "subf", a, b))
    __mul__, __rmul__ = _both_ways(lambda a, b: binary("muli", "mulf", a, b))
    __truediv__, __rtruediv__ = _both_ways(lambda a, b: binary("", "divf", a, b))
    __floordiv__, __rfloordiv__ = _both_ways(lambda a, b: divide(a, b)[0])
    __mod__, __rmod__ = _both_ways(lambda a, b: divide(a, b)[1])
    __and__, __rand__ = _both_ways(lambda a, b: _bitwise("andi", a, b))
    __or__, __ror__ = _both_ways(lambda a, b: _bitwise("ori", a, b))
    __xor__, __rxor__ = _both_ways(lambda a, b: _bitwise("xori", a, b))
    __lt__, __gt__ = _both_ways(lambda a, b: _compare("slt", "olt", a, b))
    __le__, __ge__ = _both_ways(lambda a, b: _compare("sle", "ole", a, b))

    def __neg__(self) -> "Node":
        return unary("arith.negf", self) if self.kind == REAL else 0 - self

    def __invert__(self) -> "Node":
        return self ^ (True if self.kind == BOOL else -1)

    def __abs__(self) -> "Node":
        if self.kind == REAL:
            return unary("math.absf", self)
        return Node(INT, "arith.maxsi ", alike((self, -self), INT), " : i64", signed=False)


def node(value: object) -> Node:
    """A node as it is, or a number as a constant."""
    if isinstance(value, Node):
        return value
    if not isinstance(value, int | float):
        raise Error(f"a traced function cannot compute with {type(value).__name__}")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise Error(f"{value} does not fit 64 bits")
    kind = BOOL if isinstance(value, bool) else INT if isinstance(value, int) else REAL
    return Node(kind, "arith.constant ", signed=not value >= 0, number=value)


def as_kind(value: Term, kind: str) -> Node:
    """Widens a boolean or an integer. A float becomes an integer by dropping its fraction."""
    x = node(value)
    if x.kind == kind:
        return x
    if x.number is not None and (x.kind, kind) != (REAL, INT):
        return node({BOOL: bool, INT: int, REAL: float}[kind](x.number))
    if kind == BOOL:
        return unequal(x, 0)
    if x.kind == BOOL:
        return as_kind(Node(INT, "arith.extui ", (x,), " : i1 to i64", signed=False), kind)
    cast = "sitofp" if kind == REAL else "fptosi"
    return Node(kind, f"arith.{cast} ", (x,), f" : {x.kind} to {kind}")


def labelled(x: Node, narrow: str) -> Node:
    """An integer with its value unchanged, marked as having another type."""
    return Node(
        x.kind,
        x.head,
        x.operands,
        x.tail,
        signed=x.signed,
        number=x.number,
        slot=x.slot,
        clamps=x.clamps,
        narrow=narrow,
    )


def wrapped(x: Node, narrow: str) -> Node:
    """An integer, brought into the range of a type of 8 or 16 bits."""
    size = 1 << int(narrow.partition("int")[2])
    least = 0 if narrow.startswith("u") else -size // 2
    return labelled((x - least) % size + least, narrow)


def widest(*kinds: str) -> str:
    return max(kinds, key=(BOOL, INT, REAL).index)


def alike(values: Sequence[Term], least: str) -> list[Node]:
    """The values, in the widest of their kinds and `least`."""
    nodes = [node(value) for value in values]
    kind = widest(least, *(x.kind for x in nodes))
    return [as_kind(x, kind) for x in nodes]


def binary(integers: str, reals: str, a: Term, b: Term) -> Node:
    x, y = alike((a, b), INT if integers else REAL)
    name = reals if x.kind == REAL else integers
    signed = (x.signed and y.signed) if name == "maxsi" else (x.signed or y.signed or "sub" in name)
    return Node(x.kind, f"arith.{name} ", (x, y), f" : {x.kind}", signed=signed)


def unary(name: str, value: Term) -> Node:
    return Node(REAL, f"{name} ", (as_kind(value, REAL),), " : f32")


def detached(x: Node) -> Node:
    return Node(REAL, _DETACH, (x,), f" : {REAL}") if x.sloped else x


def with_slope_of(x: Node, near: Node) -> Node:
    """An exact `x`, whose gradient is that of a finite `near`."""
    return detached(x) + (near - detached(near)) if near.sloped else x


def _compare(integers: str, reals: str, a: Term, b: Term) -> Node:
    x, y = alike((a, b), INT)
    test = f"cmpf {reals}" if x.kind == REAL else f"cmpi {integers}"
    return Node(BOOL, f"arith.{test}, ", (x, y), f" : {x.kind}")


def equal(a: Term, b: Term) -> Node:
    return _compare("eq", "oeq", a, b)


def unequal(a: Term, b: Term) -> Node:
    return _compare("ne", "une", a, b)


def _bitwise(name: str, a: Term, b: Term) -> Node:
    x, y = alike((a, b), BOOL)
    if x.kind == REAL:
        raise Error(
            "&, | and ^ got a float. Put each comparison in parentheses, and write 2**n as 1 << n"
        )
    # `and_masks` starts from True, and `or_masks` from False.
    if x.kind == BOOL and x.number is (name == "andi"):
        return y
    signed = (x.signed and y.signed) if name == "andi" else (x.signed or y.signed)
    return Node(x.kind, f"arith.{name} ", (x, y), f" : {x.kind}", signed=signed)


def select(condition: Term, a: Term, b: Term) -> Node:
    test, (x, y) = as_kind(condition, BOOL), alike((a, b), BOOL)
    return Node(x.kind, "arith.select ", (test, x, y), f" : {x.kind}", signed=x.signed or y.signed)


def floor(x: Node) -> Node:
    return unary("math.floor", x) if x.kind == REAL else x


def divide(a: Term, b: Term) -> tuple[Node, Node]:
    """Python's `divmod`."""
    x, y = alike((a, b), INT)
    if x.kind == INT:
        return binary("floordivsi", "", x, y), Node(INT, "raddle.mod ", (x, y), signed=y.signed)
    # The rounded quotient may be one off.
    quotient = floor(x / y)
    rest = select(equal(quotient, 0), x, x - quotient * y)
    step = select(unequal(rest, 0) & ((rest < 0) ^ (y < 0)), -1.0, abs(rest) >= abs(y))
    return quotient + step, select(equal(step, 0), rest, rest - step * y)


def small_power(base: Node, count: Node) -> Node:
    """By squaring, for a count from 0 to 63, so that whole numbers stay exact."""
    product = node(1)
    for bit in range(6):
        product, base = product * select(count & (1 << bit), base, 1), base * base
    return product


def power(base: Node, exponent: Node) -> Node:
    """A power with a traced exponent is a float, since the exponent may be negative."""
    if (n := exponent.number) is not None and abs(n) <= 64 and float(n).is_integer():
        (x,) = alike((base,), widest(INT, exponent.kind))
        product = x if n else as_kind(1, x.kind)
        for _ in range(abs(int(n)) - 1):
            product *= x
        return product if n >= 0 else 1 / product
    x, (count,) = as_kind(base, REAL), alike((exponent,), INT)
    rough = unary("math.exp", count * unary("math.log", abs(x)))
    size = select(equal(count, 0), 1.0, rough)
    if size.sloped:
        # With a base of 0 the logarithm has no slope, and with any other `rough` has the right one.
        size = select((abs(x) > 0) & (abs(x) < math.inf), rough, detached(size))
    odd, even = equal(count % 2, 1), equal(count % 2, 0)
    if count.kind == REAL:
        return size * select(x < 0, select(odd, -1.0, select(even, 1.0, math.nan)), 1.0)
    exact = small_power(x, abs(count))
    return select(
        abs(count) < 64, select(count < 0, 1 / exact, exact), select((x < 0) & odd, -size, size)
    )


def two_to(count: Node) -> Node:
    """The factor of a shift."""
    if count.kind == REAL or (count.number is not None and not 0 <= count.number < 63):
        raise Error("a shift's count must be an integer from 0 to 62")
    if count.number is not None:
        return node(1 << int(count.number))
    return small_power(node(2), binary("minsi", "", binary("maxsi", "", count, 0), 62))

"""Functions for the traced values in `mask.where`, `score` and `activation` functions."""

from typing import Any

from raddle._scalars import REAL, Scalar, as_kind, binary, scalar, select, unary

__all__ = [
    "abs",
    "clamp",
    "erf",
    "exp",
    "exp2",
    "floor",
    "log",
    "maximum",
    "minimum",
    "sigmoid",
    "sqrt",
    "tanh",
    "where",
]


def tanh(x: Any) -> Scalar:
    return unary("math.tanh", x)


def exp(x: Any) -> Scalar:
    return unary("math.exp", x)


def exp2(x: Any) -> Scalar:
    return unary("math.exp2", x)


def log(x: Any) -> Scalar:
    return unary("math.log", x)


def sqrt(x: Any) -> Scalar:
    return unary("math.sqrt", x)


def erf(x: Any) -> Scalar:
    return unary("math.erf", x)


def sigmoid(x: Any) -> Any:
    return 1 / (1 + exp(minimum(-as_kind(x, REAL), 87.0)))


def floor(x: Any) -> Scalar:
    """A float stays a float, which a table also takes as an index."""
    return unary("math.floor", x) if scalar(x).kind == REAL else scalar(x)


def abs(x: Any) -> Scalar:
    return scalar(x).__abs__()


def minimum(a: Any, b: Any) -> Scalar:
    return binary("minsi", "minnumf", a, b)


def maximum(a: Any, b: Any) -> Scalar:
    return binary("maxsi", "maxnumf", a, b)


def clamp(x: Any, low: Any = None, high: Any = None) -> Scalar:
    """None is no limit."""
    raised = scalar(x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def where(condition: Any, a: Any, b: Any) -> Scalar:
    """`a` where the condition holds, else `b`. Both are computed."""
    return select(condition, a, b)

"""Functions for the traced values in `mask.where`, `score` and `activation` functions."""

from raddle._tracing import Scalar, apply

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


def tanh(x: object) -> Scalar:
    return apply("tanh", x)


def exp(x: object) -> Scalar:
    return apply("exp", x)


def exp2(x: object) -> Scalar:
    return apply("exp2", x)


def log(x: object) -> Scalar:
    return apply("log", x)


def sqrt(x: object) -> Scalar:
    return apply("sqrt", x)


def erf(x: object) -> Scalar:
    return apply("erf", x)


def sigmoid(x: object) -> Scalar:
    return apply("sigmoid", x)


def floor(x: object) -> Scalar:
    """A float stays a float, which a table also takes as an index."""
    return apply("floor", x)


def abs(x: object) -> Scalar:
    return apply("abs", x)


def minimum(a: object, b: object) -> Scalar:
    return apply("fmin", a, b)


def maximum(a: object, b: object) -> Scalar:
    return apply("fmax", a, b)


def clamp(x: object, low: object = None, high: object = None) -> Scalar:
    """None is no limit."""
    raised = apply("positive", x) if low is None else maximum(x, low)
    return raised if high is None else minimum(raised, high)


def where(condition: object, a: object, b: object) -> Scalar:
    """`a` where the condition holds, else `b`. Both are computed."""
    return apply("where", condition, a, b)

"""What Python's operators and the functions of NumPy and of PyTorch's ATen mean on lazy arrays."""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

from raddle._native import Error
from raddle._tracing import arrays, nodes
from raddle._tracing.arrays import Axes, Lazy, Operand, elementwise, lazy
from raddle._tracing.nodes import BOOL, INT, REAL, Node, as_kind, equal, select, unary, unequal

Rule: TypeAlias = Callable[..., "Lazy | tuple[Lazy, ...]"]


def kind_of(dtype: object) -> str:
    """The kind of any library's dtype. A narrow integer keeps its name, such as "uint8"."""
    name = getattr(dtype, "__name__", str(dtype)).rpartition(".")[2]
    if name in ("int8", "uint8", "int16", "uint16"):
        return name
    for word, kind in (("bool", BOOL), ("int", INT), ("float", REAL)):
        if word in name and not name.startswith("q"):
            return kind
    raise Error(f"{name} is not a type of booleans, integers or floats")


def cast(x: Operand, dtype: object) -> Lazy:
    """Integers of 32 bits stay 64 bits wide, and floats keep their precision."""
    if dtype is None:
        return lazy(x)
    kind = kind_of(dtype)

    def element(given: Node) -> Node:
        if kind not in (BOOL, INT, REAL):
            return nodes.wrapped(as_kind(given, INT), kind)
        return as_kind(nodes.labelled(given, "") if given.narrow else given, kind)

    return elementwise(element)(x)


def _in_their_type(function: Callable[..., Node]) -> Callable[..., Lazy]:
    """Integers of one narrow type, with any numbers, give that type. So `a - b` on uint8 wraps."""

    def element(*operands: Node) -> Node:
        result = function(*operands)
        types = {x.narrow for x in operands if x.kind != BOOL and x.number is None}
        narrow = types.pop() if len(types) == 1 else ""
        return nodes.wrapped(result, narrow) if narrow and result.kind == INT else result

    return elementwise(element)


def _multiply(a: Node, b: Node) -> Node:
    return a & b if a.kind == b.kind == BOOL else a * b


def _add_as_arrays_do(a: Node, b: Node) -> Node:
    return a | b if a.kind == b.kind == BOOL else a + b


def _power_as_arrays_do(a: Node, b: Node) -> Node:
    if REAL in (a.kind, b.kind) or b.number is not None:
        return nodes.power(a, b)
    base, count = nodes.alike((a, b), INT)
    return select((count < 0) & unequal(abs(base), 1), 0, nodes.small_power(base, abs(count)))


def _least(a: Node, b: Node) -> Node:
    """Unlike `fmin`, it keeps a NaN."""
    if REAL not in (a.kind, b.kind):
        return a & b if a.kind == b.kind == BOOL else nodes.binary("minsi", "", a, b)
    return select((b < a) | unequal(b, b), b, a)


def _greatest(a: Node, b: Node) -> Node:
    if REAL not in (a.kind, b.kind):
        return a | b if a.kind == b.kind == BOOL else nodes.binary("maxsi", "", a, b)
    return select((b > a) | unequal(b, b), b, a)


def _trunc(x: Node) -> Node:
    return select(x < 0, -nodes.floor(-x), nodes.floor(x)) if x.kind == REAL else x


def _round(x: Node) -> Node:
    """Rounds a tie to the even integer: 0.5 to 0, and 1.5 to 2."""
    if x.kind != REAL:
        return x
    below = nodes.floor(x)
    odd = unequal(nodes.floor(below / 2) * 2, below)
    return below + ((x - below > 0.5) | (equal(x - below, 0.5) & odd))


def _fmod(a: Node, b: Node) -> Node:
    rest = abs(a) % abs(b)
    return select(a < 0, -rest, rest)


def _divide_toward_zero(a: Node, b: Node) -> Node:
    return _trunc(a / b) if REAL in (a.kind, b.kind) else (a - _fmod(a, b)) // b


def _exp(x: Node) -> Node:
    return unary("math.exp", x)


def _log(x: Node) -> Node:
    return unary("math.log", x)


def _log2(x: Node) -> Node:
    """Exact at the powers of two, where a bucket's number depends on it."""
    rough = _log(x) / math.log(2)
    whole = nodes.floor(rough + 0.5)
    count = as_kind(whole, INT)
    exact = (abs(whole) < 63) & equal(nodes.power(nodes.node(2.0), count), x)
    return select(exact, nodes.with_slope_of(whole, rough), rough)


def _log1p(x: Node) -> Node:
    return select(abs(x) < 2**-18, x - x * x / 2, _log(1 + x))


def _expm1(x: Node) -> Node:
    return select(abs(x) < 2**-18, x + x * x / 2, _exp(x) - 1)


def _logical(join: Callable[[Node, Node], Node]) -> Callable[[Node, Node], Node]:
    return lambda a, b: join(as_kind(a, BOOL), as_kind(b, BOOL))


def _math(name: str) -> Callable[[Node], Node]:
    return functools.partial(unary, f"math.{name}")


# Each function's names in ATen and in NumPy.
_ELEMENTWISE: dict[str, Callable[..., Node]] = {
    "add": _add_as_arrays_do,
    "sub subtract": operator.sub,
    "mul multiply": _multiply,
    "divide true_divide": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder mod": operator.mod,
    "fmod": _fmod,
    "pow power": _power_as_arrays_do,
    "square": lambda x: x * x,
    "neg negative": operator.neg,
    "positive": lambda x: x,
    "abs absolute fabs": abs,
    "sign sgn": lambda x: select(x > 0, 1, select(x < 0, -1, x)),
    "reciprocal": lambda x: 1 / x,
    "minimum": _least,
    "maximum": _greatest,
    "fmin": lambda a, b: nodes.binary("minsi", "minnumf", a, b),
    "fmax": lambda a, b: nodes.binary("maxsi", "maxnumf", a, b),
    "where": select,
    "eq equal": equal,
    "ne not_equal": unequal,
    "lt less": operator.lt,
    "le less_equal": operator.le,
    "gt greater": operator.gt,
    "ge greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "bitwise_not invert": operator.invert,
    "bitwise_left_shift left_shift __lshift__": lambda a, b: a * nodes.two_to(b),
    "bitwise_right_shift right_shift __rshift__": lambda a, b: a // nodes.two_to(b),
    "logical_and": _logical(operator.and_),
    "logical_or": _logical(operator.or_),
    "logical_xor": _logical(operator.xor),
    "logical_not": lambda x: ~as_kind(x, BOOL),
    "isnan": lambda x: unequal(x, x),
    "isinf": lambda x: equal(abs(x), math.inf),
    "isfinite": lambda x: abs(x) < math.inf,
    "floor": nodes.floor,
    "ceil": lambda x: -nodes.floor(-x) if x.kind == REAL else x,
    "trunc": _trunc,
    "round rint around": _round,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log2": _log2,
    "log10": lambda x: _log(x) / math.log(10),
    "log1p": _log1p,
    "rsqrt": lambda x: 1 / unary("math.sqrt", x),
    # The limit keeps the divisor finite.
    "sigmoid": lambda x: 1 / (1 + _exp(nodes.binary("", "minnumf", -as_kind(x, REAL), 87.0))),
    **{name: _math(name) for name in ("exp2", "sqrt", "tanh", "erf")},
}
COMMON: dict[str, Callable[..., Lazy]] = {
    name: rule
    for names, function in _ELEMENTWISE.items()
    for rule in [_in_their_type(function)]
    for name in names.split()
}

_OPERATORS = {
    "add": "add",
    "sub": "sub",
    "mul": "mul",
    "truediv": "divide",
    "floordiv": "floor_divide",
    "mod": "mod",
    "pow": "pow",
    "lshift": "left_shift",
    "rshift": "right_shift",
    "and": "bitwise_and",
    "or": "bitwise_or",
    "xor": "bitwise_xor",
    **{name: name for name in ("eq", "ne", "lt", "le", "gt", "ge", "neg", "abs", "invert")},
}
TENSOR_OPERATORS = {name: COMMON[rule] for name, rule in _OPERATORS.items()}
# Python's numbers differ from tensors in two ways: True + True is 2, and 2 ** -1 is 0.5.
NUMBER_OPERATORS = TENSOR_OPERATORS | {
    "add": _in_their_type(operator.add),
    "pow": elementwise(nodes.power),
}


def _reduction(join: Callable[[Node, Node], Node], least: str, to: str = "") -> Callable[..., Lazy]:
    def joined(elements: list[Node]) -> Node:
        wide = [nodes.labelled(x, "") if x.narrow else x for x in elements]
        alike = [as_kind(x, to) for x in wide] if to else nodes.alike(wide, least)
        return functools.reduce(join, alike)

    def rule(x: Operand, axis: Axes = None, keepdim: bool = False, *, dtype: object = None) -> Lazy:
        # ATen takes an empty list of axes to mean every axis.
        return arrays.reduce(cast(x, dtype), None if axis == [] else axis, keepdim, joined)

    return rule


def _mean(x: Lazy, axis: Axes = None, keepdim: bool = False, *, dtype: object = None) -> Lazy:
    return arrays.reduce(
        cast(x, dtype),
        None if axis == [] else axis,
        keepdim,
        lambda elements: functools.reduce(operator.add, elements) / len(elements),
    )


def _place_of(better: Callable[[Node, Node], Node]) -> Callable[..., Lazy]:
    def first_best(elements: list[Node]) -> Node:
        best, place = elements[0], nodes.node(0)
        for n, x in enumerate(elements[1:], 1):
            best, place = select(better(x, best), x, best), select(better(x, best), n, place)
        return place

    return lambda x, axis=None, keepdim=False: arrays.reduce(x, axis, keepdim, first_best)


_REDUCTIONS = {
    "sum": _reduction(operator.add, INT),
    "prod": _reduction(operator.mul, INT),
    "amin": _reduction(_least, BOOL),
    "amax": _reduction(_greatest, BOOL),
    "any": _reduction(operator.or_, BOOL, BOOL),
    "all": _reduction(operator.and_, BOOL, BOOL),
    "mean": _mean,
    "argmin": _place_of(operator.lt),
    "argmax": _place_of(operator.gt),
}


def matmul(a: Lazy, b: Lazy) -> Lazy:
    if not (a.shape and b.shape) or a.shape[-1] != b.shape[-min(len(b.shape), 2)]:
        raise Error(f"the shapes {list(a.shape)} and {list(b.shape)} cannot be multiplied")
    if len(b.shape) == 1:
        return _REDUCTIONS["sum"](COMMON["mul"](a, b), -1)
    columns = b if len(a.shape) == 1 else arrays.unsqueeze(b, -3)
    return _REDUCTIONS["sum"](COMMON["mul"](arrays.unsqueeze(a, -1), columns), -2)


def _clamp(x: Operand, min: "Operand | None" = None, max: "Operand | None" = None) -> Lazy:
    raised = lazy(x) if min is None else COMMON["maximum"](x, min)
    return raised if max is None else COMMON["minimum"](raised, max)


def _squeeze(x: Lazy, axis: Axes = None) -> Lazy:
    rank = len(x.shape)
    chosen = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    gone = {a % rank for a in chosen if rank and x.shape[a] == 1}
    return arrays.reshape(x, [n for a, n in enumerate(x.shape) if a not in gone])


def _swap(x: Lazy, a: int, b: int) -> Lazy:
    order = list(range(len(x.shape)))
    order[a], order[b] = order[b], order[a]
    return arrays.permute(x, order)


def _along(x: Lazy, axis: int, item: arrays.Index) -> Lazy:
    return arrays.index(x, (*[slice(None)] * (axis % len(x.shape)), item))


def reverse_axes(x: Lazy) -> Lazy:
    return arrays.permute(x, range(len(x.shape))[::-1])


def _full(shape: Sequence[int], value: Operand, dtype: object) -> Lazy:
    return arrays.expand(cast(value, dtype), shape)


def _like(x: Operand, value: Operand, dtype: object = None) -> Lazy:
    filled = elementwise(lambda own, given: as_kind(given, own.kind))
    return _full(lazy(x).shape, value, dtype) if dtype else filled(x, value)


def _numpy_reduction(rule: Callable[..., Lazy]) -> Rule:
    return lambda a, axis=None, *, keepdims=False: rule(arrays.literal(a), axis, keepdims)


def _numpy_dot(a: Lazy, b: Lazy) -> Lazy:
    if max(len(a.shape), len(b.shape)) > 2:
        raise Error("dot is traced for at most two axes; use matmul")
    return matmul(a, b) if a.shape and b.shape else COMMON["mul"](a, b)


NUMPY: dict[str, Rule] = {
    **COMMON,
    **{name: _numpy_reduction(rule) for name, rule in _REDUCTIONS.items()},
    "min": _numpy_reduction(_REDUCTIONS["amin"]),
    "max": _numpy_reduction(_REDUCTIONS["amax"]),
    # Of an integer, NumPy's is an integer.
    "reciprocal": elementwise(lambda x: as_kind(1 / x, nodes.widest(x.kind, INT))),
    "divmod": lambda a, b: (COMMON["floor_divide"](a, b), COMMON["mod"](a, b)),
    "float_power": lambda a, b: COMMON["pow"](cast(a, float), b),
    "clip": lambda a, a_min=None, a_max=None, *, min=None, max=None: _clamp(
        _clamp(a, a_min, a_max), min, max
    ),
    "astype": cast,
    "copy": lazy,
    "dot": _numpy_dot,
    "matmul": matmul,
    "isin": lambda x, among: _REDUCTIONS["any"](
        COMMON["eq"](arrays.unsqueeze(x, -1), arrays.reshape(arrays.literal(among), [-1])), -1
    ),
    "take": lambda a, indices, axis=None: (
        arrays.index(arrays.reshape(a, [-1]), indices) if axis is None else _along(a, axis, indices)
    ),
    "stack": arrays.stack,
    "concatenate": arrays.concatenate,
    "expand_dims": arrays.unsqueeze,
    "squeeze": _squeeze,
    "swapaxes": _swap,
    "reshape": lambda a, *shape: arrays.reshape(a, shape[0] if len(shape) == 1 else shape),
    "broadcast_to": arrays.expand,
    "zeros_like": lambda a, dtype=None: _like(a, 0, dtype),
    "ones_like": lambda a, dtype=None: _like(a, 1, dtype),
    "full_like": lambda a, fill_value, dtype=None: _like(a, fill_value, dtype),
}


def _with_alpha(rule: Callable[..., Lazy]) -> Rule:
    return lambda a, b, alpha=1: rule(a, b if alpha == 1 else COMMON["mul"](b, alpha))


def _aten_divide(a: Operand, b: Operand, rounding_mode: str | None = None) -> Lazy:
    if rounding_mode == "trunc":
        return elementwise(_divide_toward_zero)(a, b)
    return COMMON["floor_divide" if rounding_mode else "divide"](a, b)


def _aten_extreme(name: str, pairwise: str) -> Rule:
    def rule(
        x: Lazy, other: Lazy | int | None = None, keepdim: bool = False
    ) -> Lazy | tuple[Lazy, Lazy]:
        if isinstance(other, Lazy):
            return COMMON[pairwise](x, other)
        values = _REDUCTIONS[f"a{name}"](x, other, keepdim)
        return values if other is None else (values, _REDUCTIONS[f"arg{name}"](x, other, keepdim))

    return rule


def _broadcast_in_dim(x: Lazy, shape: Sequence[int], axes: Sequence[int]) -> Lazy:
    spread = tuple(slice(None) if axis in axes else None for axis in range(len(shape)))
    return arrays.expand(arrays.index(x, spread), shape)


def _one_row(bounds: Lazy) -> Lazy:
    if len(bounds.shape) != 1:
        raise Error(f"searchsorted is traced for one axis, got the shape {list(bounds.shape)}")
    return bounds


detach = elementwise(nodes.detached)


def _aten_index(x: Lazy, indices: Sequence[Lazy | None]) -> Lazy:
    return arrays.index(x, tuple(slice(None) if i is None else i for i in indices))


# These also serve the `prims` ops of PyTorch's decompositions, which have the same names.
ATEN: dict[str, Rule] = {
    **{name: rule for name, rule in COMMON.items() if name != "equal"},
    **_REDUCTIONS,
    **dict.fromkeys(("alias", "clone", "detach", "lift_fresh", "view_of"), lazy),
    **dict.fromkeys(("view", "_unsafe_view", "reshape"), arrays.reshape),
    **dict.fromkeys(("dot", "mv", "mm", "bmm"), matmul),
    "add": _with_alpha(COMMON["add"]),
    "sub": _with_alpha(COMMON["sub"]),
    "rsub": lambda a, b, alpha=1: ATEN["sub"](b, a, alpha),
    "subtract": _with_alpha(COMMON["sub"]),
    "div": _aten_divide,
    "divide": _aten_divide,
    "round": lambda x, decimals=0: (
        COMMON["round"](x)
        if not decimals
        else COMMON["divide"](COMMON["round"](COMMON["mul"](x, 10.0**decimals)), 10.0**decimals)
    ),
    "min": _aten_extreme("min", "minimum"),
    "max": _aten_extreme("max", "maximum"),
    "clamp": _clamp,
    "clamp_min": _clamp,
    "clamp_max": lambda x, max: _clamp(x, None, max),
    "masked_fill": lambda x, mask, value: COMMON["where"](mask, _like(x, value), x),
    "_to_copy": lambda x, dtype=None: cast(x, dtype),
    "convert_element_type": cast,
    "scalar_tensor": lambda value, dtype=float: cast(value, dtype),
    "full": lambda shape, value, dtype=None: _full(shape, value, dtype),
    "full_like": _like,
    "zeros_like": lambda x, dtype=None: _like(x, 0, dtype),
    "ones_like": lambda x, dtype=None: _like(x, 1, dtype),
    "new_full": lambda x, shape, value, dtype=None: arrays.expand(
        _like(lazy(x.at(*[nodes.node(0)] * len(x.shape))), value, dtype), shape
    ),
    "new_zeros": lambda x, shape, dtype=None: ATEN["new_full"](x, shape, 0, dtype),
    "new_ones": lambda x, shape, dtype=None: ATEN["new_full"](x, shape, 1, dtype),
    "expand": lambda x, shape, implicit=False: arrays.expand(x, shape),
    "broadcast_in_dim": _broadcast_in_dim,
    "permute": arrays.permute,
    "transpose": _swap,
    "t": reverse_axes,
    "squeeze": _squeeze,
    "unsqueeze": arrays.unsqueeze,
    "select": _along,
    "slice": lambda x, axis=0, start=None, end=None, step=1: _along(
        x, axis, slice(start, end, step)
    ),
    "unbind": lambda x, axis=0: tuple(_along(x, axis, n) for n in range(x.shape[axis])),
    "split": lambda x, size, axis=0: tuple(
        _along(x, axis, slice(first, first + size)) for first in range(0, x.shape[axis], size)
    ),
    "index": _aten_index,
    "searchsorted": lambda bounds, x, out_int32=False, right=False, side="": ATEN["bucketize"](
        x, _one_row(bounds), right=right or side == "right"
    ),
    "index_select": lambda x, axis, indices: _along(x, axis, arrays.reshape(indices, [-1])),
    "take": NUMPY["take"],
    "gather": lambda x, axis, indices, sparse_grad=False: arrays.gather(x, axis, indices),
    "embedding": lambda weight, indices, *_: arrays.index(weight, indices),
    "isin": lambda x, among, assume_unique=False, invert=False: COMMON["logical_xor"](
        invert, NUMPY["isin"](x, among)
    ),
    "bucketize": lambda x, bounds, out_int32=False, right=False: _REDUCTIONS["sum"](
        COMMON["le" if right else "lt"](bounds, arrays.unsqueeze(x, -1)), -1
    ),
    "stack": arrays.stack,
    "cat": arrays.concatenate,
}

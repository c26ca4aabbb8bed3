"""`grouped_matmul`, `moe_route` and `moe`."""

import functools
from collections.abc import Callable, Sequence
from math import isfinite, sqrt

from raddle import math
from raddle._arguments.numbers import MOST_FLOAT, clamped_integer, one_of, real
from raddle._arguments.protocols import ArrayLike, ArrayT, Out, Stream
from raddle._arguments.views import Quantized, View, extents_of, facts, parts_of
from raddle._calls.masks import record_region
from raddle._calls.quantization import quantized_rows
from raddle._ir import views
from raddle._ir.graph import Graph, Operand, TracedGraph, graph_for
from raddle._ir.program import Op, Value
from raddle._ir.types import FLOATS, Type
from raddle._native import Error
from raddle._replay.recording import Traceable, replayable
from raddle._tracing import REAL, Region, Scalar, trace

_REALS, _INTEGERS = FLOATS, ("i32", "i64")


def _silu(x: Scalar) -> Scalar:
    return x * math.sigmoid(x)


def _gelu(x: Scalar) -> Scalar:
    return 0.5 * x * (1 + math.erf(x * sqrt(0.5)))


_PLAIN = {"relu": lambda x: math.where(x < 0, 0.0, x), "gelu": _gelu, "silu": _silu}
_GATED = {"swiglu": lambda gate, up: _silu(gate) * up, "geglu": lambda gate, up: _gelu(gate) * up}


def _array(graph: Graph, label: str, given: object, axes: str, types: tuple[str, ...]) -> Operand:
    """`axes` names the axes, as "T,K" does. All sizes but T, the tokens, are compiled in."""
    names = axes.split(",")
    array = graph.tensor(label, given, (0,) if names[0] == "T" else ())
    if len(array.shape) != len(names) or array.value.type.element not in types:
        raise Error(
            f"{label} has shape {list(array.shape)} and holds {array.value.type.element}, "
            f"expected [{axes}] of {' or '.join(dict.fromkeys(types))}"
        )
    return array


def _agree(holds: bool, a: Operand, b: Operand, expected: str) -> None:
    if not holds:
        raise Error(
            f"{a.value.label} has shape {list(a.shape)}, but {b.value.label} has shape "
            f"{list(b.shape)}; expected {expected}"
        )


def _rows_like(graph: Graph, label: str, like: Operand, columns: int, element: str = "") -> Operand:
    """A result with the rows of `like`, and by default its type."""
    sizes = like.value.type.sizes or (None,)
    type = Type(element or like.value.type.element, (sizes[0], columns))
    return graph.result(label, type, (like.shape[0], columns))


class _Matrices:
    """Each expert's matrix and bias."""

    def __init__(
        self, graph: Graph, x: Operand, w: tuple[str, object], bias: tuple[str, object]
    ) -> None:
        element = x.value.type.element
        self.w, self._transposed = views.matrices(graph, *w, element)
        if None in (self.w.value.type.sizes or ()):
            graph.limit = f"{w[0]} is the result of a call, and has an axis that may grow"
        if self.w.value.type.element != element:
            raise Error(
                f"{w[0]} holds {self.w.value.type.element}, expected {element}, which x holds"
            )
        self.experts, self.depth, self.columns = self.w.shape
        self._bias = None if bias[1] is None else _array(graph, *bias, "E,N", (element, "f32"))
        if self._bias:
            wanted = [self.experts, self.columns]
            _agree(list(self._bias.shape) == wanted, self._bias, self.w, f"a bias of {wanted}")

    def multiply(
        self,
        graph: Graph,
        x: Operand,
        offsets: Value,
        invariant: bool,
        gather: Operand | None = None,
    ) -> Operand:
        result = _rows_like(graph, "out", gather or x, self.columns, x.value.type.element)
        groups = (("bias", self._bias), ("gather", gather))
        graph.add(
            Op(
                "grouped_matmul",
                (result.value,),
                (x.value, self.w.value, offsets),
                tuple((name, (given.value,)) for name, given in groups if given),
                ("transposed" if self._transposed else "", "invariant" if invariant else ""),
            )
        )
        return result


@replayable()
def grouped_matmul(
    x: ArrayT | Quantized[ArrayT],
    w: ArrayLike | View,
    offsets: ArrayLike,
    *,
    bias: ArrayLike | None = None,
    invariant: bool = False,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> ArrayT:
    """Multiplies the rows of x `[T,K]` from `offsets[e]` up to `offsets[e+1]` by `w[e]`.

    w is `[E,K,N]`, with either of its last axes contiguous, and `bias` is `[E,N]`. Rows outside
    every group give 0. w may be a `Quantized` or a `concat`. An x that is a `Quantized` is "e4m3",
    asks for products in FP8, and gives the result its `dtype`. With `invariant`, a row has the same
    bits whatever the other rows and their number.
    """
    graph = graph_for("grouped_matmul", stream)
    if not isinstance(x, Quantized):
        rows = _array(graph, "x", x, "T,K", _REALS)
    elif x.ndim == 2:
        rows = views.record_view(graph, "x", x, views.multiplied_as("x", x), views.Use((0,)))
    else:
        raise Error(f"x has shape {list(x.shape)}, expected [T,K]")
    matrices = _Matrices(graph, rows, ("w", w), ("bias", bias))
    _agree(rows.shape[1] == matrices.depth, rows, matrices.w, "[T,K] and [E,K,N]")
    bounds = _array(graph, "offsets", offsets, "E+1", _INTEGERS)
    _agree(bounds.shape[0] == matrices.experts + 1, bounds, matrices.w, "[E+1] and [E,K,N]")
    product = matrices.multiply(graph, rows, bounds.value, invariant)
    return graph.finish([product], out, "grouped_matmul")[0]


def _groups_word(groups: object) -> str:
    if not isinstance(groups, tuple | list) or len(groups) != 2:
        raise Error(f"groups must be a pair (n, keep), got {groups!r}")
    return "groups({}, {})".format(*(clamped_integer("each of groups", n) for n in groups))


@replayable()
def moe_route(
    logits: ArrayT,
    top_k: int,
    *,
    score: str = "softmax",
    normalize: bool = True,
    choice_bias: ArrayLike | None = None,
    groups: Sequence[int] | None = None,
    group_rank: str = "best_two",
    scale: float = 1.0,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> tuple[ArrayT, ArrayT]:
    """Chooses `top_k` experts for each row of `logits` `[T,E]`.

    Returns `(weights, ids)`, each `[T,top_k]`, best first, in f32 and int32. With
    `groups=(n, keep)`, only the best `keep` of `n` groups count. `group_rank` ranks a group by the
    sum of its "best_two" experts, or by its "best" one.
    """
    graph = graph_for("moe_route", stream)
    rows = _array(graph, "logits", logits, "T,E", _REALS)
    count, factor = clamped_integer("top_k", top_k), real("scale", scale)
    if not 0 <= count <= rows.shape[1]:
        raise Error(f"top_k is {top_k}, expected 0 to the {rows.shape[1]} experts of logits")
    if not isfinite(factor) or abs(factor) > MOST_FLOAT:
        raise Error(f"scale is {factor}, expected a finite f32")
    one_of("score", score, ("softmax", "sigmoid"))
    one_of("group_rank", group_rank, ("best_two", "best"))
    if (
        isinstance(graph, TracedGraph)
        and not graph.static
        and isinstance(out, tuple)
        and out
        and out[-1] is not None
    ):
        raise Error("inside raddle.jit, ids cannot be written to out; return them instead")
    bias = None if choice_bias is None else _array(graph, "choice_bias", choice_bias, "E", _REALS)
    if bias:
        _agree(bias.shape == rows.shape[1:], bias, rows, "[E] and [T,E]")
    words = (
        f"scale({graph.scalar('scale', factor).name})",
        "sigmoid" if score == "sigmoid" else "",
        "normalize" if normalize else "",
        "" if groups is None else _groups_word(groups),
        "by_best" if group_rank == "best" else "",
    )
    results = [_rows_like(graph, n, rows, count, t) for n, t in (("weights", REAL), ("ids", "i32"))]
    graph.add(
        Op(
            "moe_route",
            tuple(result.value for result in results),
            (rows.value,),
            (("bias", (bias.value,)),) if bias else (),
            words,
        )
    )
    weights, ids = graph.finish(results, out, "moe_route")
    return weights, ids


def _arguments(gated: bool) -> tuple[str, ...]:
    return ("gate", "up") if gated else ("x",)


def trace_activation(function: object, gated: bool, wide: bool) -> Region:
    if isinstance(function, Region):
        return function
    return trace("activation", function, _arguments(gated), REAL, wide=wide)


@functools.cache
def _named_activation(name: str, gated: bool, wide: bool) -> Region:
    functions = _GATED if gated else _PLAIN
    if name not in functions:
        raise Error(
            f"with{'' if gated else 'out'} a gate, activation must be "
            f"{', '.join(map(repr, functions))} or a function, got {name!r}"
            + ("; that one needs gate=None" if name in _PLAIN else "")
        )
    return trace_activation(functions[name], gated, wide)


def _activate(graph: Graph, x: Operand, activation: object, gate: str | None) -> Operand:
    find = _named_activation if isinstance(activation, str) else trace_activation
    region = find(activation, gate is not None, x.value.type.element == "f64")
    function = record_region(graph, "activation", region)
    result = _rows_like(graph, "hidden", x, x.shape[1] // (2 if gate else 1))
    words = (f", {function.name}", f"gate {gate}" if gate else "")
    graph.add(Op("moe_activate", (result.value,), (x.value,), words=words))
    return result


def _sort(graph: Graph, ids: Operand, experts: int) -> list[Value]:
    """Gives `offsets`, `tokens`, `choices` and `places`."""
    tokens = ids.shape[0] if graph.static else None
    rows = tokens and tokens * ids.shape[1]
    shapes = {
        "offsets": (experts + 1,),
        "tokens": (rows,),
        "choices": (rows,),
        "places": (ids.shape[1], tokens),
    }
    results = [graph.result(name, Type("i32", shape)).value for name, shape in shapes.items()]
    graph.add(Op("moe_sort", tuple(results), (ids.value,)))
    return results


def _block_along_k(label: str, w: object) -> int:
    """How many of the rows' channels share a scale, where `quantize` makes them like `w`."""
    found = set()
    for part in parts_of(w):
        if not isinstance(part, Quantized) or part.format != "e4m3":
            has = f"has format {part.format!r}" if isinstance(part, Quantized) else "is plain"
            raise Error(f"quantize='e4m3' needs weights of format 'e4m3', but {label} {has}")
        axis = 2 if part.transposed else 1
        scales = () if isinstance(part.scales, float) else facts("scales", part.scales)[0]
        varies = extents_of(scales, 3)[axis] > 1
        found.add(extents_of(part.block, 3)[axis] if varies else max(part.shape[1], 1))
    if len(found) > 1:
        raise Error(
            f"quantize='e4m3' needs one block along K, but {label}'s parts have {sorted(found)}"
        )
    return found.pop()


@replayable(
    Traceable("activation", "x", lambda named: _arguments(named.get("gate", "first") is not None))
)
def moe(
    x: ArrayT,
    w_in: ArrayLike | View,
    w_out: ArrayLike | View,
    weights: ArrayLike,
    ids: ArrayLike,
    *,
    activation: str | Callable[..., object] | Region = "swiglu",
    gate: str | None = "first",
    b_in: ArrayLike | None = None,
    b_out: ArrayLike | None = None,
    weigh: str = "output",
    quantize: str | None = None,
    scaling: str = "absmax",
    invariant: bool = False,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> ArrayT:
    """For each row of x `[T,H]`, the sum over `c` of `weights[t,c]` times expert `ids[t,c]` of it.

    `w_in` is `[E,H,2I]`, or without a `gate` `[E,H,I]`, and `w_out` is `[E,I,H]`. An id outside
    `[0,E)` adds nothing.

    Each weight may be a `Quantized` or a `concat`. If they are "e4m3", `quantize="e4m3"` also
    quantises the rows that each matmul reads, by `scaling`, in the weight's blocks along K.

    With `invariant`, a row has the same bits whatever the other rows and their number.
    """
    one_of("gate", gate, ("first", "second", "interleaved", None))
    one_of("weigh", weigh, ("output", "input"))
    one_of("quantize", quantize, ("e4m3", None))
    one_of("scaling", scaling, ("absmax", "pow2"))
    if quantize is None and scaling != "absmax":
        raise Error(f"scaling is {scaling!r}, which needs quantize='e4m3'")
    graph = graph_for("moe", stream)
    given = _array(graph, "x", x, "T,H", _REALS)
    first = _Matrices(graph, given, ("w_in", w_in), ("b_in", b_in))
    second = _Matrices(graph, given, ("w_out", w_out), ("b_out", b_out))
    shares = _array(graph, "weights", weights, "T,k", _REALS)
    chosen = _array(graph, "ids", ids, "T,k", _INTEGERS)
    form = "[E,H,2I]" if gate else "[E,H,I]"
    _agree(given.shape[1] == first.depth, given, first.w, f"[T,H] and {form}")
    wanted = second.experts, second.columns, second.depth * (2 if gate else 1)
    _agree(first.w.shape == wanted, first.w, second.w, f"{form} and [E,I,H]")
    _agree(chosen.shape[0] == given.shape[0], chosen, given, "[T,k] and [T,H]")
    _agree(shares.shape == chosen.shape, shares, chosen, "[T,k] for both")

    offsets, tokens, choices, places = _sort(graph, chosen, first.experts)
    scaled = (("weigh", (shares.value, choices)),) if weigh == "input" else ()
    # A token is quantised once, however many experts it goes to, unless each weighs it first.
    pairs = Operand(tokens, (given.shape[0] * chosen.shape[1],))
    rows, gather = given, pairs if quantize and not scaled else None
    if not gather:
        rows = _rows_like(graph, "rows", pairs, first.depth, given.value.type.element)
        graph.add(Op("moe_dispatch", (rows.value,), (given.value, tokens), scaled))
    if quantize:
        rows = quantized_rows(graph, rows, _block_along_k("w_in", w_in), scaling)
    product = first.multiply(graph, rows, offsets, invariant, gather)
    hidden = _activate(graph, product, activation, gate)
    if quantize:
        hidden = quantized_rows(graph, hidden, _block_along_k("w_out", w_out), scaling)
    each = second.multiply(graph, hidden, offsets, invariant)
    result = _rows_like(graph, "out", given, first.depth)
    summed = () if scaled else (("weights", (shares.value,)),)
    graph.add(Op("moe_combine", (result.value,), (each.value, places), summed))
    return graph.finish([result], out, "moe")[0]

"""com.microsoft's MoE, whose layer QMoE shares."""

from collections.abc import Callable
from typing import NamedTuple

from raddle import math
from raddle._calls.experts import trace_activation
from raddle._native import Error
from raddle._tracing import Scalar
from raddle.onnx._node import Node, require_ranks
from raddle.onnx._writer import Tensor, Writer, static

_PLAIN: dict[str, Callable[[Scalar], Scalar]] = {
    "relu": lambda x: math.maximum(x, 0.0),
    "gelu": lambda x: x / 2 * (1 + math.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x * math.sigmoid(x),
    "identity": lambda x: x,
}
FIXED = {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0}
_GATES = {1: "interleaved", 2: "first"}


class Attributes(NamedTuple):
    k: int = 1
    normalize_routing_weights: bool = False
    activation_type: str = "relu"
    swiglu_fusion: int = 0
    activation_alpha: float = 1.0
    activation_beta: float = 0.0
    swiglu_limit: float | None = None


class Projection(NamedTuple):
    weights: Tensor
    """`[E,out,in]`."""
    bias: Tensor | None


def _swiglu(options: Attributes) -> Callable[[Scalar, Scalar], Scalar]:
    limit = options.swiglu_limit

    def apply(gate: Scalar, up: Scalar) -> Scalar:
        if limit is not None:
            gate, up = math.minimum(gate, limit), math.clamp(up, -limit, limit)
        return gate * math.sigmoid(gate * options.activation_alpha) * (up + options.activation_beta)

    return apply


def _sizes(matrices: Tensor) -> list[int]:
    return [static("each size of the experts' weights", n) for n in matrices.shape]


def _has_old_shapes(w_in: Tensor, w_out: Tensor, channels: int, gated: bool) -> bool:
    """Older models declare `[E,in,out]` for weights that lie in memory as `[E,out,in]`."""
    _, rows, columns = _sizes(w_out)
    if rows != columns:
        return columns == channels
    return gated and _sizes(w_in)[1] == channels


def _as_stored(w: Writer, matrices: Tensor) -> Tensor:
    _, rows, columns = _sizes(matrices)
    return w.expand(w.collapse(matrices, 1), 1, (columns, rows))


def check(options: Attributes, has_fc2: bool, has_fc3: bool) -> None:
    kind, fused = options.activation_type, options.swiglu_fusion in _GATES
    if not has_fc2 or (kind not in _PLAIN and (kind != "swiglu" or not fused or has_fc3)):
        raise Error(
            f"it needs fc2_experts_weights, and one of {', '.join(_PLAIN)} or a fused "
            f"swiglu; got {kind!r}"
        )
    if options.k < 1:
        raise Error(f"its attribute k is {options.k}, but a token needs at least one expert")
    if kind == "swiglu" and (options.swiglu_limit or 0) < 0:
        raise Error(f"its attribute swiglu_limit is {options.swiglu_limit}, which is negative")


def moe(node: Node) -> None:
    w = node.writer
    (given, logits, w_in), (b_in, w_out, b_out, w_up, b_up) = node.inputs(
        ("input", "router_probs", "fc1_experts_weights"),
        "fc1_experts_bias",
        "fc2_experts_weights",
        "fc2_experts_bias",
        "fc3_experts_weights",
        "fc3_experts_bias",
    )
    options = node.attributes(Attributes(), **FIXED)
    check(options, bool(w_out), bool(w_up))
    assert w_out
    if b_up and not w_up:
        raise Error("it has fc3_experts_bias, but no fc3_experts_weights")
    require_ranks((2, 3), input=given)
    require_ranks(
        (3,), fc1_experts_weights=w_in, fc2_experts_weights=w_out, fc3_experts_weights=w_up
    )
    channels = static("the last size of input", given.shape[-1])
    if _has_old_shapes(w_in, w_out, channels, options.activation_type == "swiglu"):
        w_in, w_out, w_up = _as_stored(w, w_in), _as_stored(w, w_out), w_up and _as_stored(w, w_up)
    up = Projection(w_up, b_up) if w_up else None
    layer(node, options, given, logits, Projection(w_in, b_in), Projection(w_out, b_out), up)


def layer(
    node: Node,
    options: Attributes,
    given: Tensor,
    logits: Tensor,
    inner: Projection,
    outer: Projection,
    up: Projection | None,
) -> None:
    """Gives the node's output, from its input and the router's logits."""
    require_ranks(
        (2,),
        router_probs=logits,
        fc1_experts_bias=inner.bias,
        fc2_experts_bias=outer.bias,
        fc3_experts_bias=up.bias if up else None,
    )
    w, kind = node.writer, options.activation_type
    gated = kind == "swiglu"
    x = w.collapse(given, 0) if len(given.shape) == 3 else given
    experts, top = static("the number of experts", logits.shape[1]), options.k
    x, logits = (w.cast(y, (None, y.shape[1])) for y in (x, logits))

    normalize = "normalize" if options.normalize_routing_weights else ""
    chosen = [((None, top), "f32"), ((None, top), "i32")]
    weights, ids = w.op("moe_route", [logits], chosen, normalize)
    shapes = (experts + 1,), (None,), (None,), (top, None)
    offsets, tokens, _choices, places = w.op(
        "moe_sort", [ids], [(shape, "i32") for shape in shapes]
    )
    (rows,) = w.op("moe_dispatch", (x, tokens), [(x.shape, x.element)])

    def multiply(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        columns = _sizes(matrices)[1]
        for n in bias.shape if bias else ():
            static("each size of the experts' biases", n)
        operands, result = (rows, matrices, offsets), ((None, columns), rows.element)
        return w.op("grouped_matmul", operands, [result], "transposed", bias=bias)[0]

    region = trace_activation(
        _swiglu(options) if gated else _PLAIN[kind], gated, x.element == "f64"
    )
    # The region's values are %0, %1 and so on, which are also names in the graph.
    function = w.add("raddle.activation " + region.text.format().replace("%", "%in"))
    both = multiply(rows, *inner)
    width = static("the experts' width", both.shape[1]) // (2 if gated else 1)
    words = f", {function}", f"gate {_GATES[options.swiglu_fusion]}" if gated else ""
    (hidden,) = w.op("moe_activate", [both], [((None, width), x.element)], *words)
    if up:
        hidden = hidden._replace(name=w.add(f"arith.mulf {hidden.name}, {multiply(rows, *up)}"))
    each = multiply(hidden, *outer)
    (out,) = w.op("moe_combine", (each, places), [(each.shape, x.element)], weights=weights)
    if len(given.shape) == 3:
        batch, length, _ = given.shape
        total = batch * length if isinstance(batch, int) and isinstance(length, int) else None
        out = w.expand(
            w.cast(out, (total, out.shape[1])),
            0,
            [(given, 0), (given, 1)],
        )
    # The copy takes its sizes from the input, as a result must.
    room = w.empty([(given, axis) for axis in range(len(given.shape))], x.element)
    node.give(0, w.tensor(f"linalg.copy ins({out}) outs({room})", room.shape, x.element))

"""com.microsoft's MoE."""

from collections.abc import Callable
from typing import Any

from raddle import math
from raddle._calls.experts import trace_activation
from raddle._native import Error
from raddle.onnx._node import Node, require_ranks
from raddle.onnx._writer import Tensor, Writer, static

_PLAIN: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: math.maximum(x, 0.0),
    "gelu": lambda x: x / 2 * (1 + math.tanh(0.7978845608028654 * (x + 0.044715 * x * x * x))),
    "silu": lambda x: x * math.sigmoid(x),
    "identity": lambda x: x,
}


def _swiglu(options: dict[str, Any]) -> Callable[[Any, Any], Any]:
    limit = options["swiglu_limit"]

    def apply(gate: Any, up: Any) -> Any:
        if limit is not None:
            gate, up = math.minimum(gate, limit), math.clamp(up, -limit, limit)
        return (
            gate
            * math.sigmoid(gate * options["activation_alpha"])
            * (up + options["activation_beta"])
        )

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


def moe(node: Node) -> None:
    w = node.writer
    given, logits, w_in, b_in, w_out, b_out, w_up, b_up = node.inputs(
        3,
        "input",
        "router_probs",
        "fc1_experts_weights",
        "fc1_experts_bias",
        "fc2_experts_weights",
        "fc2_experts_bias",
        "fc3_experts_weights",
        "fc3_experts_bias",
    )
    options = node.attributes(
        {"use_sparse_mixer": 0, "swiglu_limit_after_activation": 0},
        k=1,
        normalize_routing_weights=False,
        activation_type="relu",
        swiglu_fusion=0,
        activation_alpha=1.0,
        activation_beta=0.0,
        swiglu_limit=None,
    )
    kind, gate = (
        options["activation_type"],
        {1: "interleaved", 2: "first"}.get(options["swiglu_fusion"]),
    )
    if not w_out or (kind not in _PLAIN and (kind != "swiglu" or not gate or w_up)):
        raise Error(
            f"it needs fc2_experts_weights, and one of {', '.join(_PLAIN)} or a fused "
            f"swiglu; got {kind!r}"
        )
    if options["k"] < 1:
        raise Error(f"its attribute k is {options['k']}, but a token needs at least one expert")
    if b_up and not w_up:
        raise Error("it has fc3_experts_bias, but no fc3_experts_weights")
    if kind == "swiglu" and (options["swiglu_limit"] or 0) < 0:
        raise Error(f"its attribute swiglu_limit is {options['swiglu_limit']}, which is negative")
    require_ranks((2, 3), input=given)
    require_ranks(
        (2,),
        router_probs=logits,
        fc1_experts_bias=b_in,
        fc2_experts_bias=b_out,
        fc3_experts_bias=b_up,
    )
    require_ranks(
        (3,), fc1_experts_weights=w_in, fc2_experts_weights=w_out, fc3_experts_weights=w_up
    )
    gated, channels = kind == "swiglu", static("the last size of input", given.shape[-1])
    if _has_old_shapes(w_in, w_out, channels, gated):
        w_in, w_out, w_up = (y and _as_stored(w, y) for y in (w_in, w_out, w_up))
    x = w.collapse(given, 0) if len(given.shape) == 3 else given
    experts, top = static("the number of experts", logits.shape[1]), options["k"]
    x, logits = (w.cast(y, (None, y.shape[1])) for y in (x, logits))

    weights, ids, places = f"tensor<?x{top}xf32>", f"tensor<?x{top}xi32>", f"tensor<{top}x?xi32>"
    offsets, index = f"tensor<{experts + 1}xi32>", "tensor<?xi32>"
    chosen = w.add(
        f"raddle.moe_route {logits.name} "
        f"{'normalize ' * bool(options['normalize_routing_weights'])}: {logits.type} -> "
        f"{weights}, {ids}",
        2,
    )
    order = w.add(f"raddle.moe_sort {chosen}#1 : {ids} -> {offsets}, {index}, {index}, {places}", 4)
    rows = w.tensor(
        f"raddle.moe_dispatch {x.name}, {order}#1 : {x.type}, {index}", x.shape, x.element
    )

    def multiply(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        columns = _sizes(matrices)[1]
        for n in bias.shape if bias else ():
            static("each size of the experts' biases", n)
        text = (
            f"raddle.grouped_matmul {rows.name}, {matrices.name}, {order}#0 transposed "
            f"{f'bias({bias}) ' if bias else ''}: {rows.type}, {matrices.type}, {offsets}"
        )
        return w.tensor(text, (None, columns), rows.element)

    region = trace_activation(
        _swiglu(options) if gated else _PLAIN[kind], gated, x.element == "f64"
    )
    # The region names its values as the graph does.
    function = w.add("raddle.activation " + region.text.format().replace("%", "%in"))
    both = multiply(rows, w_in, b_in)
    width = static("the experts' width", both.shape[1]) // (2 if gated else 1)
    hidden = w.tensor(
        f"raddle.moe_activate {both.name}, {function} {f'gate {gate} ' * gated}: {both.type}",
        (None, width),
        x.element,
    )
    if w_up:
        hidden = hidden._replace(
            name=w.add(f"arith.mulf {hidden.name}, {multiply(rows, w_up, b_up)}")
        )
    each = multiply(hidden, w_out, b_out)
    out = w.tensor(
        f"raddle.moe_combine {each.name}, {order}#3 weights({chosen}#0 : {weights}) : "
        f"{each.type}, {places}",
        each.shape,
        x.element,
    )
    if len(given.shape) == 3:
        both_static = all(isinstance(n, int) for n in given.shape[:2])
        out = w.expand(
            w.cast(out, (given.shape[0] * given.shape[1] if both_static else None, out.shape[1])),
            0,
            [(given, 0), (given, 1)],
        )
    # The copy takes its sizes from the input, as a result must.
    room = w.empty([(given, axis) for axis in range(len(given.shape))], x.element)
    node.give(0, w.tensor(f"linalg.copy ins({out}) outs({room})", room.shape, x.element))

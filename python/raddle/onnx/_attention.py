"""Attention and RotaryEmbedding."""

from typing import NamedTuple

import onnx

from raddle._ir.types import sum_type
from raddle._native import Error
from raddle.onnx._node import Node, require_ranks, size_in
from raddle.onnx._steps import attend, extend, rope, static_heads
from raddle.onnx._writer import Tensor, Writer, static

_PADS_MASKS = 24
# Raddle ignores `softmax_precision`: its softmax is in f64 if Q is f64, and in f32 otherwise. The
# difference from the precision that a model asks for is within the rounding of the result.
_PRECISIONS = [
    getattr(onnx.TensorProto, name)
    for name in ("UNDEFINED", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE")
]


class _Attention(NamedTuple):
    is_causal: bool = False
    scale: float | None = None
    softcap: float = 0.0
    q_num_heads: int = 0
    kv_num_heads: int = 0
    left_window_size: int = -1
    right_window_size: int = -1
    softmax_precision: int = 0
    qk_matmul_output_mode: int = 0


class _RotaryEmbedding(NamedTuple):
    interleaved: bool = False
    rotary_embedding_dim: int = 0
    num_heads: int = 0


def _per_sequence(w: Writer, x: Tensor, value: str) -> Tensor:
    return w.fill(value, w.empty([(x, 0)], "i64"))


def _check_mask_width(node: Node, mask: Tensor, past: Tensor | None, k: Tensor) -> None:
    sizes = mask.shape[-1], past.shape[2] if past else 0, k.shape[2]
    found = "attn_mask has {} columns for {} past and {} new keys"
    if node.opset >= _PADS_MASKS:
        node.require(lambda width, old, new: width <= old + new, found, *sizes)
    else:
        found += f"; a short mask is padded only from opset {_PADS_MASKS} on"
        node.require(lambda width, old, new: width in (1, old + new), found, *sizes)


def attention(node: Node) -> None:
    w = node.writer
    (q, k, v), (array, past_k, past_v, lengths) = node.inputs(
        ("Q", "K", "V"), "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"
    )
    options = node.attributes(_Attention())
    if node.output(3):
        raise Error("its output qk_matmul_output is not supported: Raddle never stores the scores")
    if options.softmax_precision not in _PRECISIONS:
        raise Error(f"its attribute softmax_precision = {options.softmax_precision} is no float")
    for side, n in (("left", options.left_window_size), ("right", options.right_window_size)):
        if n < -1:
            raise Error(f"its attribute {side}_window_size is {n}, expected -1 or a distance")
    if bool(past_k) != bool(past_v) or (past_k and lengths):
        raise Error("past_key and past_value come together, and exclude nonpad_kv_seqlen")
    require_ranks((3, 4), Q=q)
    require_ranks((len(q.shape),), K=k, V=v)
    require_ranks((4,), past_key=past_k, past_value=past_v)
    require_ranks((1,), nonpad_kv_seqlen=lengths)
    require_ranks((1, 2, 3, 4), attn_mask=array)
    if flat := len(q.shape) == 3:
        q = w.split_heads("Q", q, options.q_num_heads)
        k, v = (w.split_heads(name, x, options.kv_num_heads) for name, x in (("K", k), ("V", v)))
    q, k, v = static_heads("Q", q), static_heads("K", k), static_heads("V", v)
    for name, n, x in (
        ("q_num_heads", options.q_num_heads, q),
        ("kv_num_heads", options.kv_num_heads, k),
    ):
        if n not in (0, x.shape[1]):
            raise Error(f"its attribute {name} is {n}, but there are {x.shape[1]}")
    if array:
        _check_mask_width(node, array, past_k, k)

    start = w.size(past_k, 2) if past_k else w.add("arith.constant 0 : i64")
    origin = f"{start} : i64"
    keys = w.add(f"arith.addi {start}, {w.size(k, 2)} : i64")
    if past_k:
        sizes = past_k.shape[2], k.shape[2]
        k, v = extend(
            node,
            [past_k, past_v],
            [k, v],
            _per_sequence(w, q, start),
            lambda feeds: sum(size_in(feeds, n) for n in sizes),
        )
    else:
        node.give(1, k)
        node.give(2, v)
    if lengths:
        rows = w.size(q, 2)
        origin = str(
            w.map(
                [(lengths, "a")],
                w.empty([(lengths, 0)], "i64"),
                f"%r = arith.subi %x0, {rows} : i64",
            )
        )

    sides = options.left_window_size, 0 if options.is_causal else options.right_window_size
    band = " ".join(
        f"{side}({min(n, 1 << 61)})"
        for side, n in zip(("left", "right"), sides, strict=True)
        if n >= 0
    )
    mask, bias = w.add(f"raddle.mask.band {band}") if band else None, None
    if array and node.opset >= _PADS_MASKS:
        # The keys past a short mask are hidden, even if its width is 1.
        width = w.add(f"arith.minsi {w.size(array, len(array.shape) - 1)}, {keys} : i64")
        bound = w.empty([(q, 0)], "i64")
        lengths = (
            w.map([(lengths, "a")], bound, f"%r = arith.minsi %x0, {width} : i64")
            if lengths
            else w.fill(width, bound)
        )
    if array and array.element == "i1":
        own = w.add(f"raddle.mask.array {array}")
        mask = w.add(f"raddle.mask.and {mask}, {own}") if mask else own
    elif array:
        if array.element[0] == "i":
            array = w.tensor(f"arith.sitofp {array}", array.shape, sum_type(q.element), "to")
        bias = array
    masked = f"mask({mask}) q_start({origin})" if mask else ""
    out = attend(w, q, k, v, options.scale, options.softcap, masked, bias=bias, kv_lengths=lengths)
    node.give(0, w.join_heads(out) if flat else out)


def rotary_embedding(node: Node) -> None:
    w = node.writer
    (given, cos, sin), (positions,) = node.inputs(("X", "cos_cache", "sin_cache"), "position_ids")
    options = node.attributes(_RotaryEmbedding())
    require_ranks((3, 4), X=given)
    require_ranks((2,) if positions else (3,), cos_cache=cos, sin_cache=sin)
    x = static_heads(
        "X", w.split_heads("X", given, options.num_heads) if len(given.shape) == 3 else given
    )
    turned = options.rotary_embedding_dim or x.shape[3]
    if 2 * static("the last size of cos_cache", cos.shape[-1]) != turned:
        raise Error(f"cos_cache has {cos.shape[-1]} pairs, but {turned} channels are to be rotated")
    if not positions:
        node.require(
            lambda a, b: a == b,
            "cos_cache has {} rows a sequence, and sin_cache {}",
            cos.shape[1],
            sin.shape[1],
        )
        length = w.index(cos, 1)
        steps = (
            "%b = linalg.index 0 : index",
            "%s = linalg.index 1 : index",
            f"%first = arith.muli %b, {length} : index",
            "%row = arith.addi %first, %s : index",
        )
        positions = w.map(
            [],
            w.empty([(cos, 0), (cos, 1)], "i64"),
            *steps,
            "%r = arith.index_cast %row : index to i64",
        )
        cos, sin = w.collapse(cos, 0), w.collapse(sin, 0)
    out = rope(w, x, cos, sin, positions, options.interleaved)
    node.give(0, w.join_heads(out) if len(given.shape) == 3 else out)

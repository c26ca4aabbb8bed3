"""com.microsoft's GroupQueryAttention."""

from typing import NamedTuple

from raddle._native import Error
from raddle.onnx import _coded_caches
from raddle.onnx._node import Feeds, Node, require_ranks, size_in
from raddle.onnx._steps import attend, extend, rope
from raddle.onnx._writer import Tensor, Writer, static

_FIXED = {"qk_output": 0, "sliding_window_cache": 0}


class _Attributes(NamedTuple):
    num_heads: int = 0
    kv_num_heads: int = 0
    scale: float | None = None
    softcap: float = 0.0
    local_window_size: int = -1
    causal: bool = True
    do_rotary: bool = False
    rotary_interleaved: bool = False
    smooth_softmax: int = 0
    # These act only with the norms' weights, which are refused.
    qk_norm_epsilon: float | None = None
    q_norm_epsilon: float | None = None
    k_norm_epsilon: float | None = None


def _number_in(feeds: Feeds, name: str) -> int:
    if name not in feeds or feeds[name].size != 1 or not 0 <= feeds[name].item() <= 1 << 29:
        raise Error(f"{name!r} must be an input of the model, and hold one length")
    return int(feeds[name].item())


def _first_slots(w: Writer, lengths: Tensor, x: Tensor) -> Tensor:
    """Where x's tokens begin. A first prompt may be padded on the right, and starts at slot 0."""
    zero = w.add("arith.constant 0 : i64")
    return w.map(
        [(lengths, "a")],
        w.empty([(lengths, 0)], "i64"),
        f"%before = arith.subi %x0, {w.size(x, 2)} : i64",
        f"%r = arith.maxsi %before, {zero} : i64",
    )


def _positions(w: Writer, starts: Tensor, x: Tensor) -> Tensor:
    return w.map(
        [(starts, "a")],
        w.empty([(x, 0), (x, 2)], "i64"),
        "%s = linalg.index 1 : index",
        "%own = arith.index_cast %s : index to i64",
        "%r = arith.addi %x0, %own : i64",
    )


def group_query_attention(node: Node) -> None:
    w = node.writer
    total_name = node.proto.input[6] if len(node.proto.input) > 6 else ""
    (q,), optional = node.inputs(
        ("query",),
        "key",
        "value",
        "past_key",
        "past_value",
        "seqlens_k",
        "total_sequence_length",
        "cos_cache",
        "sin_cache",
        "position_ids",
        "attention_bias",
        "head_sink",
        "k_scale",
        "v_scale",
        refused=("q_norm_weight", "k_norm_weight", "query_seqlens"),
        coded=("past_key", "past_value"),
    )
    k, v, past_k, past_v, last, total, cos, sin, positions, bias, sinks, k_scale, v_scale = optional
    options = node.attributes(_Attributes(), _coded_caches.Attributes(), **_FIXED)
    coding = node.attributes(_coded_caches.Attributes(), options, **_FIXED)
    if node.output(3):
        raise Error("its output output_qk is not supported: Raddle never stores the scores")
    if (
        not last
        or not total
        or bool(k) != bool(v)
        or bool(past_k) != bool(past_v)
        or (options.do_rotary and not (cos and sin))
    ):
        raise Error(
            "it needs seqlens_k and total_sequence_length, keys and values in pairs, and "
            "for do_rotary both tables"
        )
    require_ranks((3,), query=q, key=k, value=v)
    require_ranks((4,), past_key=past_k, past_value=past_v, attention_bias=bias)
    last = w.collapse(last, 0) if last.shape[1:] == (1,) else last
    require_ranks((1,), seqlens_k=last)
    if options.local_window_size == 0:
        raise Error("its attribute local_window_size is 0, which leaves no key to see")
    if not options.causal and options.local_window_size != -1:
        raise Error("its attribute local_window_size must be -1 when causal is 0")
    counts = options.num_heads, options.kv_num_heads, options.kv_num_heads
    if not k or not v:
        dim, rest = divmod(static("the last size of query", q.shape[2]), max(sum(counts), 1))
        if rest:
            raise Error(f"the last size of query is no multiple of its {sum(counts)} heads")
        q, k, v = (w.columns(q, sum(counts[:i]) * dim, n * dim) for i, n in enumerate(counts))
    q, k, v = (
        w.split_heads(*each)
        for each in zip(("query", "key", "value"), (q, k, v), counts, strict=True)
    )

    # K and V are empty in a layer that shares an earlier layer's cache.
    node.require(
        lambda queries, keys: keys == queries or (keys == 0 and past_k is not None),
        "query has {} tokens and key {}, but key must have as many, or none beside a past",
        q.shape[2],
        k.shape[2],
    )

    one = w.add("arith.constant 1 : i64")
    lengths = w.map(
        [(last, "a")],
        w.empty([(last, 0)], "i64"),
        f"%wide = arith.extsi %x0 : {last.element} to i64",
        f"%r = arith.addi %wide, {one} : i64",
    )
    starts = _first_slots(w, lengths, q)
    if options.do_rotary and cos and sin:
        require_ranks((1, 2), position_ids=positions)
        positions = positions or _positions(w, starts, q)
        q = rope(w, q, cos, sin, positions, options.rotary_interleaved)
        k = rope(w, k, cos, sin, w.leading(positions, k, 2), options.rotary_interleaved)
    capacity = past_k.shape[2] if past_k else 0
    k, v = extend(
        node,
        [past_k, past_v],
        [k, v],
        starts,
        lambda feeds: max(size_in(feeds, capacity), _number_in(feeds, total_name)),
        [
            _coded_caches.scales_of(w, coding, "k", past_k, k_scale),
            _coded_caches.scales_of(w, coding, "v", past_v, v_scale),
        ],
    )

    window = options.local_window_size
    band = f"raddle.mask.window {window}" if window > 0 else "raddle.mask.causal"
    if options.smooth_softmax == 1 and not sinks:
        sinks = w.fill(w.real(0, "f32"), w.empty([(q, 1)], "f32"))
    masked = f"mask({w.add(band)}) q_start({starts})" if options.causal else ""
    arrays = {"kv_lengths": lengths, "bias": bias, "sinks": sinks}
    out = attend(w, q, k, v, options.scale or None, options.softcap, masked, **arrays)
    node.give(0, w.join_heads(out))

"""Attention, RotaryEmbedding, and com.microsoft's GroupQueryAttention."""

from collections.abc import Callable
from typing import Any

from raddle._native import Error
from raddle._types import sum_type
from raddle.onnx._node import Feeds, Node, require_ranks
from raddle.onnx._writer import Symbol, Tensor, Writer, static


def _heads(what: str, x: Tensor) -> Tensor:
    static(f"the number of {what}'s heads", x.shape[1])
    static(f"{what}'s head dim", x.shape[3])
    return x


def _per_sequence(w: Writer, x: Tensor, value: str) -> Tensor:
    return w.fill(value, w.empty([(x, 0)], "i64"))


def _rope(
    w: Writer, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: int
) -> Tensor:
    for table in (cos, sin):
        static("the last size of cos_cache and sin_cache", table.shape[-1])
    operands = x, cos, sin, positions
    text = (
        f"raddle.rope {', '.join(y.name for y in operands)} "
        f"{'interleaved ' * bool(interleaved)}: {', '.join(y.type for y in operands)}"
    )
    return w.tensor(text, x.shape, x.element)


def _attend(
    w: Writer, q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], *words: str
) -> Tensor:
    for name in ("scale", "softcap"):
        if options[name] is not None and (name == "scale" or options[name] > 0):
            words += (f"{name}({w.real(options[name], sum_type(q.element))})",)
    text = (
        f"raddle.attention {q.name}, {k.name}, {v.name} {' '.join(filter(None, words))} : "
        f"{q.type}, {k.type}, {v.type}"
    )
    return w.tensor(text, (*q.shape[:3], v.shape[3]), q.element)


def _extend(
    node: Node,
    pasts: list[Tensor | None],
    news: list[Tensor],
    starts: Tensor,
    length: Callable[[Feeds], int],
) -> list[Tensor]:
    """Outputs 1 and 2: each past, with what is new written over it from `starts` on."""
    w, presents, batch = node.writer, [], news[0].shape[0]
    for i, new in enumerate(news):

        def shape(feeds: Feeds, new: Any = new) -> tuple[int, ...]:
            return _size_in(feeds, batch), new.shape[1], length(feeds), new.shape[3]

        presents.append(node.present(1 + i, new, shape))

    k_cache, v_cache = presents
    zero = w.add("arith.constant 0 : i64")
    for (k, v), at in ((pasts, f"{zero} : i64"), (news, str(starts))):
        if k and v:
            k, v = _heads("a key", k), _heads("a value", v)
            values = f"values({v_cache.name}, {v.name} : {v_cache.type}, {v.type})"
            text = f"{k_cache.name}, {k.name} {values} starts({at}) : {k_cache.type}, {k.type}"
            w.add(f"raddle.append_kv {text}", 0)
    return presents


def _size_in(feeds: Feeds, size: Any) -> int:
    return int(feeds[size.input].shape[size.axis] if isinstance(size, Symbol) else size)


def _number_in(feeds: Feeds, name: str) -> int:
    if name not in feeds or feeds[name].size != 1 or not 0 <= feeds[name].item() <= 1 << 29:
        raise Error(f"{name!r} must be an input of the model, and hold one length")
    return int(feeds[name].item())


def attention(node: Node) -> None:
    w = node.writer
    q, k, v, array, past_k, past_v, lengths = node.inputs(
        3, "Q", "K", "V", "attn_mask", "past_key", "past_value", "nonpad_kv_seqlen"
    )
    options = node.attributes(
        {},
        is_causal=0,
        scale=None,
        softcap=0.0,
        q_num_heads=0,
        kv_num_heads=0,
        left_window_size=-1,
        right_window_size=-1,
        softmax_precision=0,
        qk_matmul_output_mode=0,
    )
    if node.output(3):
        raise Error("its output qk_matmul_output is not supported: Raddle never stores the scores")
    if bool(past_k) != bool(past_v) or (past_k and lengths):
        raise Error("past_key and past_value come together, and exclude nonpad_kv_seqlen")
    require_ranks((3, 4), Q=q)
    require_ranks((len(q.shape),), K=k, V=v)
    require_ranks((4,), past_key=past_k, past_value=past_v)
    require_ranks((1,), nonpad_kv_seqlen=lengths)
    require_ranks((1, 2, 3, 4), attn_mask=array)
    if flat := len(q.shape) == 3:
        q = w.split_heads("Q", q, options["q_num_heads"])
        k, v = (w.split_heads(name, x, options["kv_num_heads"]) for name, x in (("K", k), ("V", v)))
    q, k, v = _heads("Q", q), _heads("K", k), _heads("V", v)

    start = w.size(past_k, 2) if past_k else w.add("arith.constant 0 : i64")
    origin = f"{start} : i64"
    keys = w.add(f"arith.addi {start}, {w.size(k, 2)} : i64")
    if past_k:
        sizes = past_k.shape[2], k.shape[2]
        k, v = _extend(
            node,
            [past_k, past_v],
            [k, v],
            _per_sequence(w, q, start),
            lambda feeds: sum(_size_in(feeds, n) for n in sizes),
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

    sides = options["left_window_size"], 0 if options["is_causal"] else options["right_window_size"]
    band = " ".join(
        f"{side}({min(n, 1 << 61)})"
        for side, n in zip(("left", "right"), sides, strict=True)
        if n >= 0
    )
    mask, bias = w.add(f"raddle.mask.band {band}") if band else None, ""
    if array:
        # The keys past a short mask are hidden.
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
        bias = f"bias({array})"
    out = _attend(
        w,
        q,
        k,
        v,
        options,
        f"mask({mask}) q_start({origin})" if mask else "",
        bias,
        f"kv_lengths({lengths})" if lengths else "",
    )
    node.give(0, w.join_heads(out) if flat else out)


def rotary_embedding(node: Node) -> None:
    w = node.writer
    given, cos, sin, positions = node.inputs(3, "X", "cos_cache", "sin_cache", "position_ids")
    options = node.attributes({}, interleaved=0, rotary_embedding_dim=0, num_heads=0)
    require_ranks((3, 4), X=given)
    require_ranks((2,) if positions else (3,), cos_cache=cos, sin_cache=sin)
    x = _heads(
        "X", w.split_heads("X", given, options["num_heads"]) if len(given.shape) == 3 else given
    )
    turned = options["rotary_embedding_dim"] or x.shape[3]
    if 2 * static("the last size of cos_cache", cos.shape[-1]) != turned:
        raise Error(f"cos_cache has {cos.shape[-1]} pairs, but {turned} channels are to be rotated")
    if not positions:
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
    out = _rope(w, x, cos, sin, positions, options["interleaved"])
    node.give(0, w.join_heads(out) if len(given.shape) == 3 else out)


_UNQUANTISED = {
    "k_quant_type": "NONE",
    "v_quant_type": "NONE",
    "qk_output": 0,
    "causal": 1,
    "sliding_window_cache": 0,
}


def group_query_attention(node: Node) -> None:
    w = node.writer
    total_name = node.proto.input[6] if len(node.proto.input) > 6 else ""
    q, k, v, past_k, past_v, last, total, cos, sin, positions, bias, sinks = node.inputs(
        1,
        "query",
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
    )
    options = node.attributes(
        _UNQUANTISED,
        num_heads=0,
        kv_num_heads=0,
        scale=None,
        softcap=0.0,
        local_window_size=-1,
        do_rotary=0,
        rotary_interleaved=0,
        smooth_softmax=0,
    )
    if node.output(3):
        raise Error("its output output_qk is not supported: Raddle never stores the scores")
    if (
        not last
        or not total
        or bool(k) != bool(v)
        or bool(past_k) != bool(past_v)
        or (options["do_rotary"] and not (cos and sin))
    ):
        raise Error(
            "it needs seqlens_k and total_sequence_length, keys and values in pairs, and "
            "for do_rotary both tables"
        )
    require_ranks((3,), query=q, key=k, value=v)
    require_ranks((4,), past_key=past_k, past_value=past_v, attention_bias=bias)
    last = w.collapse(last, 0) if last.shape[1:] == (1,) else last
    require_ranks((1,), seqlens_k=last)
    if options["local_window_size"] == 0:
        raise Error("its attribute local_window_size is 0, which leaves no key to see")
    counts = options["num_heads"], options["kv_num_heads"], options["kv_num_heads"]
    if not k:
        dim, rest = divmod(static("the last size of query", q.shape[2]), max(sum(counts), 1))
        if rest:
            raise Error(f"the last size of query is no multiple of its {sum(counts)} heads")
        q, k, v = (w.columns(q, sum(counts[:i]) * dim, n * dim) for i, n in enumerate(counts))
    q, k, v = (
        w.split_heads(*each)
        for each in zip(("query", "key", "value"), (q, k, v), counts, strict=True)
    )

    # A first prompt may be padded on the right, and then starts at slot 0.
    one, zero, rows = w.add("arith.constant 1 : i64"), w.add("arith.constant 0 : i64"), w.size(q, 2)
    room = w.empty([(last, 0)], "i64")
    lengths = w.map(
        [(last, "a")],
        room,
        f"%wide = arith.extsi %x0 : {last.element} to i64",
        f"%r = arith.addi %wide, {one} : i64",
    )
    starts = w.map(
        [(lengths, "a")],
        room,
        f"%before = arith.subi %x0, {rows} : i64",
        f"%r = arith.maxsi %before, {zero} : i64",
    )
    if options["do_rotary"]:
        steps = (
            "%s = linalg.index 1 : index",
            "%own = arith.index_cast %s : index to i64",
            "%r = arith.addi %x0, %own : i64",
        )
        positions = positions or w.map([(starts, "a")], w.empty([(q, 0), (q, 2)], "i64"), *steps)
        q, k = (_rope(w, x, cos, sin, positions, options["rotary_interleaved"]) for x in (q, k))
    capacity = past_k.shape[2] if past_k else 0
    k, v = _extend(
        node,
        [past_k, past_v],
        [k, v],
        starts,
        lambda feeds: max(_size_in(feeds, capacity), _number_in(feeds, total_name)),
    )

    window = options["local_window_size"]
    mask = w.add(f"raddle.mask.window {window}" if window > 0 else "raddle.mask.causal")
    if options["smooth_softmax"] == 1 and not sinks:
        sinks = w.fill(w.real(0, "f32"), w.empty([(q, 1)], "f32"))
    options["scale"] = options["scale"] or None
    words = (
        f"mask({mask}) q_start({starts}) kv_lengths({lengths})",
        f"bias({bias})" if bias else "",
        f"sinks({sinks})" if sinks else "",
    )
    node.give(0, w.join_heads(_attend(w, q, k, v, options, *words)))

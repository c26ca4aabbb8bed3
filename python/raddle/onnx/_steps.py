"""The steps that the importers of attention share."""

from collections.abc import Callable
from typing import Any

from raddle._ir.types import sum_type
from raddle.onnx._node import Feeds, Node, size_in
from raddle.onnx._writer import Tensor, Writer, static


def static_heads(what: str, x: Tensor) -> Tensor:
    static(f"the number of {what}'s heads", x.shape[1])
    static(f"{what}'s head dim", x.shape[3])
    return x


def rope(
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


def attend(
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


def extend(
    node: Node,
    pasts: list[Tensor | None],
    news: list[Tensor],
    starts: Tensor,
    length: Callable[[Feeds], int],
) -> list[Tensor]:
    """Outputs 1 and 2: each past, with what is new written over it from `starts` on."""
    w, presents, batch = node.writer, [], news[0].shape[0]
    for i, new in enumerate(news):

        def shape(feeds: Feeds, new: Tensor = new) -> tuple[int, ...]:
            heads, dim = (size_in(feeds, new.shape[axis]) for axis in (1, 3))
            return size_in(feeds, batch), heads, length(feeds), dim

        presents.append(node.present(1 + i, new, shape))

    k_cache, v_cache = presents
    zero = w.add("arith.constant 0 : i64")
    for (k, v), at in ((pasts, f"{zero} : i64"), (news, str(starts))):
        if k and v:
            k, v = static_heads("a key", k), static_heads("a value", v)
            values = f"values({v_cache.name}, {v.name} : {v_cache.type}, {v.type})"
            text = f"{k_cache.name}, {k.name} {values} starts({at}) : {k_cache.type}, {k.type}"
            w.add(f"raddle.append_kv {text}", 0)
    return presents

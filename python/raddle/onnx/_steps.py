"""The steps that the importers of attention share."""

from collections.abc import Callable, Sequence

from raddle._ir.types import sum_type
from raddle.onnx._coded_caches import FORMATS
from raddle.onnx._node import Feeds, Node, size_in
from raddle.onnx._writer import Tensor, Writer, static


def static_heads(what: str, x: Tensor) -> Tensor:
    static(f"the number of {what}'s heads", x.shape[1])
    static(f"{what}'s head dim", x.shape[3])
    return x


def rope(
    w: Writer, x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool
) -> Tensor:
    for table in (cos, sin):
        static("the last size of cos_cache and sin_cache", table.shape[-1])
    word = "interleaved" if interleaved else ""
    return w.op("rope", (x, cos, sin, positions), [(x.shape, x.element)], word)[0]


def attend(
    w: Writer,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    scale: float | None,
    softcap: float,
    *words: str,
    **arrays: Tensor | None,
) -> Tensor:
    """`words` and `arrays` are further parts of the op. A softcap of 0 or less is none."""
    for name, number in (("scale", scale), ("softcap", softcap if softcap > 0 else None)):
        if number is not None:
            words += (f"{name}({w.real(number, sum_type(q.element))})",)
    out = (*q.shape[:3], v.shape[3]), q.element
    return w.op("attention", (q, k, v), [out], *words, **arrays)[0]


def extend(
    node: Node,
    pasts: list[Tensor | None],
    news: list[Tensor],
    starts: Tensor,
    length: Callable[[Feeds], int],
    scales: Sequence[Tensor | None] = (None, None),
) -> list[Tensor]:
    """Outputs 1 and 2: each past, with what is new written over it from `starts` on.

    Where there are `scales`, the past and the present hold codes, and this gives their values.
    """
    w, presents, batch = node.writer, [], news[0].shape[0]
    for i, new in enumerate(news):

        def shape(feeds: Feeds, new: Tensor = new) -> tuple[int, ...]:
            heads, dim = (size_in(feeds, new.shape[axis]) for axis in (1, 3))
            return size_in(feeds, batch), heads, length(feeds), dim

        past = pasts[i] if scales[i] else None
        like = new._replace(element=past.element) if past else new
        presents.append(node.present(1 + i, like, shape))

    def values(x: Tensor, scale: Tensor | float | None) -> Tensor:
        if x.element not in FORMATS:
            return x
        return w.quantized(FORMATS[x.element], x, news[0].element, scales=scale)

    # The past's codes are copied as numbers with a scale of 1, which rounds none of them.
    old = [x and values(x, 1.0) for x in pasts], [values(x, 1.0) for x in presents]
    presents = [values(x, scale) for x, scale in zip(presents, scales, strict=True)]
    zero = w.add("arith.constant 0 : i64")
    for (k, v), (k_cache, v_cache), at in ((*old, f"{zero} : i64"), (news, presents, str(starts))):
        if k and v:
            k, v = static_heads("a key", k), static_heads("a value", v)
            w.op("append_kv", (k_cache, k), [], f"starts({at})", values=[v_cache, v])
    return presents

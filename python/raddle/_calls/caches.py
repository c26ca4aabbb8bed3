"""`rope`, and the calls that write caches."""

from raddle._arguments.protocols import ArrayLike, ArrayT, Out, Stream
from raddle._arguments.views import Concat, View
from raddle._ir import views
from raddle._ir.graph import graph_for
from raddle._ir.program import Op
from raddle._native import Error
from raddle._replay.recording import replayable


@replayable()
def rope(
    x: ArrayT,
    cos: ArrayLike,
    sin: ArrayLike,
    positions: ArrayLike,
    *,
    interleaved: bool = False,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> ArrayT:
    """Rotates x `[B,H,L,D]` by positions `[B,L]` or `[L]`, or x `[total,H,D]` by `[total]`.

    `cos` and `sin` are `[max_position,r/2]`. Of the first `r` channels, `d` pairs with `d + r/2`,
    or with its neighbour if `interleaved`. `out` may be x.
    """
    graph = graph_for("rope", stream)
    tokens = graph.tokens("x", x)
    tables = (graph.tensor(name, table, (0,)).value for name, table in (("cos", cos), ("sin", sin)))
    operands = tokens.value, *tables, graph.indices("positions", positions)
    result = graph.result("out", tokens.value.type, tokens.shape)
    graph.add(Op("rope", (result.value,), operands, words=("interleaved",) if interleaved else ()))
    return graph.finish([result], out, "rope")[0]


@replayable()
def append_kv(
    k_cache: ArrayLike | View,
    v_cache: ArrayLike | View | None,
    k: ArrayLike | Concat,
    v: ArrayLike | Concat | None,
    starts: ArrayLike | int | None = None,
    *,
    slots: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    stream: Stream | None = None,
) -> None:
    """Writes k and v, `[B,Hkv,L,D]` or `[total,Hkv,D]`, into their caches.

    Sequence `b` goes to its slots from `starts[b]` on, or each token to its entry of `slots`:
    `page * page_size + offset`. A negative one writes nothing. `v_cache` and `v` may both be None.
    A cache that is a Quantized gets codes, and by its `scaling` also their scales.
    """
    if (v_cache is None) != (v is None):
        raise Error("v_cache and v must both be given, or both be None")
    graph = graph_for("append_kv", stream)
    paged = page_table is not None
    pairs = [
        (
            views.cache(graph, f"{name}_cache", cache, x, paged=paged, written=True).value,
            views.tokens(graph, name, x).value,
        )
        for name, cache, x in (("k", k_cache, k), ("v", v_cache, v))[: 1 if v is None else 2]
    ]
    places = {"starts": starts, "slots": slots, "page_table": page_table, "q_offsets": q_offsets}
    groups = (
        *(("values", pair) for pair in pairs[1:]),
        *(
            (name, (graph.indices(name, given, or_number=name == "starts"),))
            for name, given in places.items()
            if given is not None
        ),
    )
    graph.add(Op("append_kv", (), pairs[0], groups))
    graph.finish([], None, "append_kv")


@replayable()
def copy_kv(
    past: ArrayLike | View,
    present: ArrayLike | View,
    lengths: ArrayLike,
    *,
    stream: Stream | None = None,
) -> None:
    """Copies each sequence's first `lengths[b]` slots between two caches without pages."""
    graph = graph_for("copy_kv", stream)
    operands = (
        views.cache(graph, "past", past, present, paged=False, written=False).value,
        views.cache(graph, "present", present, past, paged=False, written=True).value,
        graph.indices("lengths", lengths),
    )
    graph.add(Op("copy_kv", (), operands))
    graph.finish([], None, "copy_kv")


@replayable()
def copy_slots(
    cache: ArrayLike | View,
    sources: ArrayLike,
    destinations: ArrayLike,
    *,
    pages: bool = False,
    stream: Stream | None = None,
) -> None:
    """Gives slot `destinations[i]` of a cache what slot `sources[i]` held before the call.

    A slot is `page * page_size + offset`, and may be both a source and a destination. With `pages`,
    the entries name whole pages. A pair with a negative entry is skipped. Codes are copied as they
    are, with their scales. `concat([k_cache, v_cache])` copies two caches at once.
    """
    graph = graph_for("copy_slots", stream)
    arrays = views.arrays_by_slot(graph, "cache", cache, pages=bool(pages))
    origin, end = graph.indices("sources", sources), graph.indices("destinations", destinations)
    for array in arrays:
        places = f"from({origin.name}) to({end.name}){' pages' if pages else ''}"
        types = f": {array.type}, {origin.type}, {end.type}"
        graph.add(Op("copy_slots", (), words=(array.name, places, types)))
    graph.finish([], None, "copy_slots")

"""`top_keys`, which makes the lists that `mask.select` takes."""

from raddle._arguments.numbers import clamped_integer
from raddle._arguments.protocols import ArrayLike, ArrayT, Out, Stream
from raddle._arguments.views import View
from raddle._calls.attention import (
    known_rows,
    options_in,
    record_indices,
    record_keys,
    record_queries,
    route_words,
)
from raddle._calls.masks import record_mask
from raddle._ir.graph import TracedGraph, graph_for
from raddle._ir.program import Op
from raddle._ir.types import Type
from raddle._native import Error
from raddle._replay.recording import replayable
from raddle.mask import Mask

MOST_KEPT = 8192


@replayable()
def top_keys(
    q: ArrayT | View[ArrayT],
    k: ArrayLike | View,
    weights: ArrayLike,
    n: int,
    *,
    mask: Mask | None = None,
    kv_lengths: ArrayLike | None = None,
    kv_starts: ArrayLike | None = None,
    page_table: ArrayLike | None = None,
    q_offsets: ArrayLike | None = None,
    kv_offsets: ArrayLike | None = None,
    q_start: ArrayLike | int | None = None,
    max_scratch_bytes: int | None = None,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> ArrayT:
    """Lists the best `n` keys of k `[B,1,Lk,D]` for each row of q `[B,H,Lq,D]`.

    Key `j` scores the sum over `h` of `weights[b,h,i] * max(q[b,h,i] . k[b,0,j], 0)`. Returns int32
    `[B,1,Lq,n]`: the positions of the best keys that `mask` shows, ascending, then -1. Ties go to
    the lower position, and NaN ranks last.

    The mask, the forms of a cache and views are those of `attention`. With `q_offsets`, `weights`
    is `[total,H]` and the result `[total,1,n]`. Scores go through scratch, as many rows at a time
    as fit `max_scratch_bytes`.
    """
    options = options_in(locals())
    graph = graph_for("top_keys", stream)
    count = clamped_integer("n", n)
    if not 1 <= count <= MOST_KEPT:
        raise Error(f"n is {n}, expected 1 to {MOST_KEPT}")
    if isinstance(graph, TracedGraph) and not graph.static and out is not None:
        raise Error("inside raddle.jit, lists cannot be written to out; return them instead")
    queries = record_queries(graph, q, options)
    keys = record_keys(graph, "k", k, queries, options)
    by_head = graph.tensor("weights", weights, (0, 2))
    groups, words = record_indices(graph, options), route_words(options)
    if mask is not None:
        rows = known_rows(queries, options)
        words.append(f"mask({record_mask(graph, mask, keys.shape[-2], rows).name})")
    sizes, shape = queries.value.type.sizes or (), queries.shape
    lists = graph.result(
        "out", Type("i32", (sizes[0], 1, *sizes[2:-1], count)), (shape[0], 1, *shape[2:-1], count)
    )
    operands = queries.value, keys.value, by_head.value
    graph.add(Op("top_keys", (lists.value,), operands, groups, tuple(words)))
    return graph.finish([lists], out, "top_keys")[0]

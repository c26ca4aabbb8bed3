"""`attention`, its `plan`, and the `merge` of its results."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from raddle import _native
from raddle._arguments.numbers import clamped_integer, real
from raddle._arguments.traced import bare
from raddle._calls.masks import SCORE_ARGUMENTS, record_mask, record_score
from raddle._ir.graph import Graph, Operand, graph_for
from raddle._ir.program import Op, plain_errors
from raddle._ir.types import Type, sum_type
from raddle._native import Error
from raddle._replay.recording import Traceable, replayable
from raddle._run.module import check_target, chosen_multiprocessors, chosen_plans
from raddle._tracing import Region
from raddle.mask import Mask

_INDICES = ("q_start", "kv_lengths", "kv_starts", "page_table", "q_offsets", "kv_offsets")
_ROUTES = ("tiled", "split", "composed")


def _record(
    graph: Graph,
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Any = None,
    scale: Any = None,
    softcap: Any = None,
    score: Any = None,
    bias: Any = None,
    sinks: Any = None,
    return_lse: Any = False,
    invariant: Any = False,
    route: Any = None,
    partitions: Any = None,
    max_scratch_bytes: Any = None,
    **options: Any,
) -> list[Operand]:
    """Adds an attention op, and returns its results."""
    _check_options(options)
    indices = {name: options[name] for name in _INDICES if options.get(name) is not None}
    queries = graph.tokens("q", q, ragged="q_offsets" in indices)
    keys, values = (
        graph.tokens(name, x, ragged="kv_offsets" in indices, paged="page_table" in indices)
        for name, x in (("k", k), ("v", v))
    )
    scale = 1 / math.sqrt(max(queries.shape[-1], 1)) if scale is None else real("scale", scale)
    sums = sum_type(queries.value.type.element)
    words = [
        f"scale({graph.scalar('scale', scale, sums).name})",
        *_route_words(invariant, route, partitions, max_scratch_bytes),
    ]
    groups = tuple(
        (name, (graph.indices(name, x, or_number=name == "q_start"),))
        for name, x in indices.items()
    )
    groups += tuple(
        (name, (graph.table(name, x, broadcasts=name == "bias"),))
        for name, x in (("bias", bias), ("sinks", sinks))
        if x is not None
    )
    if softcap is not None:
        words.append(f"softcap({graph.scalar('softcap', real('softcap', softcap), sums).name})")
    if score is not None:
        words.append(f"score({record_score(graph, score, wide=sums == 'f64').name})")
    if mask is not None:
        words.append(f"mask({record_mask(graph, mask, keys.shape[-2]).name})")
    results = _results(graph, queries, values.shape[-1])[: 2 if return_lse else 1]
    graph.add(
        Op(
            "attention",
            tuple(r.value for r in results),
            (queries.value, keys.value, values.value),
            groups,
            tuple(words),
        )
    )
    return results


def _results(graph: Graph, rows: Operand, channels: int) -> list[Operand]:
    """`out` and `lse`, for the rows of an array."""
    element, sizes, shape = (
        rows.value.type.element,
        (rows.value.type.sizes or ())[:-1],
        rows.shape[:-1],
    )
    return [
        graph.result("out", Type(element, (*sizes, channels)), (*shape, channels)),
        graph.result("lse", Type(sum_type(element), sizes), shape),
    ]


def _route_words(invariant: Any, route: Any, partitions: Any, cap: Any) -> list[str]:
    words = ["invariant"] if invariant else []
    if route is not None:
        if not isinstance(route, str) or route not in _ROUTES:
            raise Error(f"route is {route!r}, expected 'tiled', 'split' or 'composed'")
        words.append(f'route("{_ROUTES[_ROUTES.index(route)]}")')
    if partitions is not None:
        words.append(f"partitions({clamped_integer('partitions', partitions)})")
    if cap is not None:
        words.append(f"max_scratch_bytes({clamped_integer('max_scratch_bytes', cap)})")
    return words


def _check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name not in _INDICES:
            raise TypeError(f"attention has no argument {name!r}")


@replayable(Traceable("score", "q", lambda _: SCORE_ARGUMENTS))
def attention(
    q: Any,
    k: Any,
    v: Any,
    *,
    mask: Mask | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    score: Callable[[Any, Any, Any, Any, Any], Any] | Region | None = None,
    bias: Any = None,
    sinks: Any = None,
    kv_lengths: Any = None,
    kv_starts: Any = None,
    page_table: Any = None,
    q_offsets: Any = None,
    kv_offsets: Any = None,
    q_start: Any = None,
    return_lse: bool = False,
    invariant: bool = False,
    max_scratch_bytes: int | None = None,
    route: str | None = None,
    partitions: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """Attention of q `[B,Hq,Lq,D]` over k `[B,Hkv,Lk,D]` and v `[B,Hkv,Lk,Dv]`.

    Returns out `[B,Hq,Lq,Dv]`, and with `return_lse` also the log of each row's softmax
    denominator, `[B,Hq,Lq]` in f32, or for f64 in that. `scale` defaults to `1 / sqrt(D)`. For the
    mask, row `i` has position `i + q_start`, where `q_start` is a number or `[B]` and defaults to
    `Lk - Lq`.

    A score is `s = scale * q.k`, then `softcap * tanh(s / softcap)`, then `score(s, b, h, p, j)`,
    then plus `bias`, then masked. `sinks` `[Hq]` adds `exp(sinks[h])` to the denominator.

    Sequence `b` has the slots from `kv_starts[b]` up to `kv_lengths[b]`. With `page_table`
    `[B,max_pages]`, k and v are `[pages,Hkv,page_size,D]`. With `q_offsets` `[B+1]`, q and out are
    `[total,Hq,D]`; with `kv_offsets`, k and v are `[total,Hkv,D]`. With `invariant`, the rows of
    sequences of up to 16 queries have the same bits in any batch.

    `route` forces "tiled", "split" or "composed". A call that cannot keep its scratch within
    `max_scratch_bytes` is refused.
    """
    graph = graph_for("attention", stream)
    results = _record(
        graph,
        q,
        k,
        v,
        mask=mask,
        scale=scale,
        softcap=softcap,
        score=score,
        bias=bias,
        sinks=sinks,
        kv_lengths=kv_lengths,
        kv_starts=kv_starts,
        page_table=page_table,
        q_offsets=q_offsets,
        kv_offsets=kv_offsets,
        q_start=q_start,
        return_lse=return_lse,
        invariant=invariant,
        route=route,
        partitions=partitions,
        max_scratch_bytes=max_scratch_bytes,
    )
    return graph.finish(results, out, "attention")


@replayable()
def merge(outs: Sequence[Any], lses: Sequence[Any], *, out: Any = None, stream: Any = None) -> Any:
    """Joins the `out` and `lse` of attention over disjoint sets of keys into `(out, lse)`."""
    for name, given in (("outs", outs), ("lses", lses)):
        if not isinstance(given, list | tuple):
            raise Error(f"{name} must be a list of arrays, got {type(given).__name__}")
    if not 1 <= len(outs) == len(lses) <= 256:
        raise Error(f"merge needs 1 to 256 outs and as many lses, got {len(outs)} and {len(lses)}")
    graph = graph_for("merge", stream)
    parts = [graph.tokens(f"outs[{i}]", x) for i, x in enumerate(outs)]
    logs = tuple(graph.tensor(f"lses[{i}]", x, (0, 2)).value for i, x in enumerate(lses))
    results = _results(graph, parts[0], parts[0].shape[-1])
    graph.add(
        Op(
            "merge",
            tuple(r.value for r in results),
            tuple(p.value for p in parts),
            (("lses", logs),),
        )
    )
    return graph.finish(results, out, "merge")


@dataclass(frozen=True)
class Plan:
    """How a call would run; `str()` says why."""

    route: str
    partitions: int
    """An upper bound, where the lengths are on the device."""
    scratch_bytes: int
    max_intermediate: int
    """The bytes of the largest array written to memory, the results aside."""
    text: str = field(repr=False)
    capped: bool = False
    """Whether a cap on scratch changed the choice."""

    def __str__(self) -> str:
        return self.text


def plan(
    q: Any,
    k: Any,
    v: Any,
    *,
    target: str | None = None,
    multiprocessors: int | None = None,
    **same: Any,
) -> Plan:
    """The plan of `attention(q, k, v, **same)` on `target`. It reads only shapes and types.

    A GPU's plan fills `multiprocessors`: by default RADDLE_MULTIPROCESSORS, else those of q's GPU,
    else 132.
    """
    check_target("target", target)
    same.pop("out", None)
    graph = Graph("attention", static=True)
    graph.use_stream(same.pop("stream", None))
    program = graph.program(
        [result.value for result in _record(graph, bare(q), bare(k), bare(v), **same)]
    )
    target = target or graph.target()
    plans = chosen_plans(target)
    count = chosen_multiprocessors(plans or target, graph.gpu(), multiprocessors)
    with plain_errors():
        return Plan(**json.loads(_native.plan(str(program), target, plans, count))[0])

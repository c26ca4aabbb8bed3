"""`attention_grad`, and the gradients of `merge`."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

from raddle._arguments.protocols import ArrayLike, ArrayT, Out, Stream
from raddle._arguments.views import Concat, Quantized
from raddle._calls.attention import (
    Options,
    attended,
    checked_options,
    options_in,
    record_keys,
    record_options,
    record_queries,
    route_words,
)
from raddle._calls.masks import SCORE_ARGUMENTS, trace_score
from raddle._ir.graph import Graph, Operand, graph_for
from raddle._ir.merge_grad import merge_grad_text
from raddle._ir.program import Op
from raddle._native import Error
from raddle._replay.recording import Traceable, replayable

if TYPE_CHECKING:
    from typing_extensions import Unpack

DIFFERENTIABLE = ("q", "k", "v", "bias", "sinks")


def refuse_what_has_no_gradient(q: object, k: object, v: object, page_table: object) -> None:
    for name, x in (("q", q), ("k", k), ("v", v)):
        if isinstance(x, Quantized | Concat):
            kind = "Quantized" if isinstance(x, Quantized) else "concat"
            raise Error(f"{name} is a {kind}, and attention on one has no gradient")
    if page_table is not None:
        raise Error("attention with a page_table has no gradient")


def _checked_names(wrt: object, options: Options) -> list[str]:
    if not isinstance(wrt, list | tuple) or not wrt:
        raise Error(f"wrt must be a tuple of one or more of {DIFFERENTIABLE}, got {wrt!r}")
    for name in wrt:
        if not isinstance(name, str) or name not in DIFFERENTIABLE:
            raise Error(f"wrt has {name!r}, expected names from {DIFFERENTIABLE}")
        if wrt.count(name) > 1:
            raise Error(f"wrt has {name!r} more than once")
        if name in ("bias", "sinks") and name not in options:
            raise Error(f"wrt has {name!r}, but {name} is not given")
    return [DIFFERENTIABLE[DIFFERENTIABLE.index(name)] for name in wrt]


def _like(graph: Graph, label: str, operand: Operand) -> Operand:
    return graph.result(label, operand.value.type, operand.shape)


def _logs(graph: Graph, label: str, given: object) -> Operand:
    return graph.tensor(label, given, (0, 2))


@replayable(Traceable("score", "q", lambda _: SCORE_ARGUMENTS))
def attention_grad(
    q: ArrayT,
    k: ArrayLike,
    v: ArrayLike,
    result: ArrayLike,
    lse: ArrayLike,
    d_result: ArrayLike,
    *,
    d_lse: ArrayLike | None = None,
    wrt: Sequence[str] = ("q", "k", "v"),
    deterministic: bool = True,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
    **same: "Unpack[Options]",
) -> tuple[ArrayT, ...]:
    """The derivatives of `sum(result * d_result) + sum(lse * d_lse)`, in the order of `wrt`.

    `result, lse` must be `attention(q, k, v, return_lse=True, **same)`. `wrt` may name "q", "k",
    "v", "bias" and "sinks". Each gradient has its operand's shape and type, and overwrites its
    array in the tuple `out`.

    The same call gives the same bits, unless `deterministic` is false. `invariant`, `route` and
    `partitions` say how `result` was computed, which the gradients do not depend on. A
    `page_table`, a `Quantized` and a `concat` are refused.
    """
    options = checked_options("attention_grad", same)
    refuse_what_has_no_gradient(q, k, v, options.get("page_table"))
    names = _checked_names(wrt, options)
    graph = graph_for("attention_grad", stream)
    queries = record_queries(graph, q, options)
    operands = {"q": queries} | {
        name: record_keys(graph, name, x, queries, options) for name, x in (("k", k), ("v", v))
    }
    ragged = "q_offsets" in options
    given = (
        *operands.values(),
        graph.tokens("result", result, ragged=ragged),
        _logs(graph, "lse", lse),
        graph.tokens("d_result", d_result, ragged=ragged),
    )
    # What gets a gradient keeps the axes along which it only repeats.
    whole = {x: graph.whole(x, options.get(x)) for x in names if x in ("bias", "sinks")}
    others = options_in({name: x for name, x in options.items() if name not in whole})
    if (score := options.get("score")) is not None:
        others["score"] = region = trace_score(score, wide=queries.value.type.element == "f64")
        region.require_gradient()
    groups, words = record_options(graph, queries, operands["k"], others)
    groups += tuple((name, (x.value,)) for name, x in whole.items())
    operands |= whole
    if d_lse is not None:
        groups += (("d_lse", (_logs(graph, "d_lse", d_lse).value,)),)
    words += [word for word in route_words(options) if word.startswith("max_scratch_bytes")]
    words += [f"wrt({json.dumps(names)})", *([] if deterministic else ["unordered"])]
    results = [_like(graph, f"d_{name}", operands[name]) for name in names]
    graph.add(
        Op(
            "attention_grad",
            tuple(r.value for r in results),
            tuple(x.value for x in given),
            groups,
            tuple(words),
        ),
        attended(queries, operands["k"], operands["v"], options),
    )
    return tuple(graph.finish(results, out, "attention_grad"))


@replayable()
def merge_grad(
    part: ArrayT,
    part_lse: ArrayLike,
    merged: ArrayLike,
    lse: ArrayLike,
    d_merged: ArrayLike,
    d_lse: ArrayLike,
) -> tuple[ArrayT, ...]:
    """The gradients of one part's `out` and `lse`, given the results of `merge` and theirs."""
    graph = graph_for("merge_grad", None)
    rows = [graph.tokens("out", x) for x in (part, merged, d_merged)]
    logs = [_logs(graph, "lse", x) for x in (part_lse, lse, d_lse)]
    results = [_like(graph, "d_out", rows[0]), _like(graph, "d_lse", logs[0])]
    values = [[x.value for x in group] for group in (rows, logs, results)]
    graph.add(merge_grad_text(*values))
    return tuple(graph.finish(results, cast(Out[ArrayT], None), "merge_grad"))

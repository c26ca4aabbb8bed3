"""Masks and score functions as ops of a graph, and `build_mask`."""

from typing import Any

from raddle._graph import Graph, graph_for, replayable
from raddle._native import Error
from raddle._numbers import clamped_integer
from raddle._program import Op, Value
from raddle._scalars import INT, REAL, Region, trace
from raddle._types import Type
from raddle.mask import Mask

_LABELS = {
    "prefix": "the prefix's lengths",
    "document": "the document's ids",
    "tree": "the tree",
    "array": "the mask's array",
}


def _add(graph: Graph, kind: str, op: str, operands: list[Value]) -> Value:
    result = graph.result(kind, Type(f"!raddle.{kind}")).value
    graph.add(Op(op.format(*operands), (result,)))
    return result


def record_mask(graph: Graph, mask: Any) -> Value:
    if not isinstance(mask, Mask):
        raise Error(f"mask must come from raddle.mask, such as causal(), got {type(mask).__name__}")
    label = _LABELS.get(mask._op.split()[0], "a table")
    operands = [record_mask(graph, part) for part in mask._masks]
    operands += (
        graph.table(label, array, broadcasts=mask._op.startswith("array")) for array in mask._arrays
    )
    return _add(graph, "mask", f"mask.{mask._op}", operands)


def record_region(graph: Graph, kind: str, region: Region) -> Value:
    tables = [graph.table("a table", table) for table in region.tables]
    return _add(graph, kind, f"{kind} {region.text}", tables)


def trace_score(score: Any, *, wide: bool) -> Region:
    if isinstance(score, Region):
        return score
    return trace("score", score, {"s": REAL, **dict.fromkeys("bhpj", INT)}, REAL, wide=wide)


def record_score(graph: Graph, score: Any, *, wide: bool) -> Value:
    return record_region(graph, "score", trace_score(score, wide=wide))


@replayable
def build_mask(
    mask: Mask,
    lq: int,
    lk: int,
    *,
    like: Any,
    q_start: int | None = None,
    out: Any = None,
    stream: Any = None,
) -> Any:
    """The mask as `[lq,lk]` of 0 and -inf, with the type and the device of `like`.

    It must depend on positions alone. Row `i` has position `i + q_start`, by default `i + lk - lq`.
    """
    graph = graph_for("build_mask", stream)
    element = graph.place_like("like", like)
    given = {"lq": lq, "lk": lk, **({} if q_start is None else {"q_start": q_start})}
    numbers = {name: clamped_integer(name, n) for name, n in given.items()}
    names = [graph.scalar(name, n).name for name, n in numbers.items()]
    sizes = ", ".join([record_mask(graph, mask).name, *names[:2]])
    result = graph.result("out", Type(element, (None, None)), (numbers["lq"], numbers["lk"]))
    graph.add(
        Op(
            "build_mask",
            (result.value,),
            words=(sizes, *(f"q_start({name})" for name in names[2:]), f": {result.value.type}"),
        )
    )
    return graph.finish([result], out, "build_mask")

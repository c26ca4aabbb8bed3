"""Masks and score functions as ops of a graph, and `build_mask`."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, cast

import numpy as np

from raddle._arguments.numbers import clamped_integer
from raddle._arguments.protocols import ArrayT, Out, Stream
from raddle._ir.graph import Graph, graph_for
from raddle._ir.program import Op, Value
from raddle._ir.types import Type
from raddle._native import Error
from raddle._replay.recording import replayable
from raddle._tracing import BOOL, REAL, Region, Scalar, current_table, table, trace
from raddle.mask import Mask

if TYPE_CHECKING:
    from torch import Tensor

SCORE_ARGUMENTS = tuple("sbhpj")
_LABELS = {
    "prefix": ["the prefix's lengths"],
    "document": ["the document's ids"],
    "tree": ["the tree", "the tree's depths"],
    "array": ["the mask's array"],
}


def _add(graph: Graph, kind: str, op: str, operands: list[Value]) -> Value:
    result = graph.result(kind, Type(f"!raddle.{kind}")).value
    graph.add(Op(op.format(*operands), (result,)))
    return result


def block_lists(size: tuple[int, int], lists: Sequence["Tensor"]) -> Mask:
    """Sees the blocks of `size` queries by keys that a row's lists name.

    `lists` has `counts` `[B,H,rows]` and then `indices` `[B,H,rows,n]` for each, as
    `raddle.block_table` takes them. The keys must be `[B,Hkv,Lk,D]`.
    """
    return Mask("blocks(...)", f"blocks {size[0]} {size[1]}", (), tuple(lists))


def _record_block_lists(graph: Graph, mask: Mask, keys: int) -> Value:
    rows, columns = map(int, mask._op.split()[1:])
    # Lists that are the same for all heads need one block map, and not one for each.
    by_head = cast("Tensor", mask._arrays[0]).shape[1] != 1
    free = (0, 1, 2, 3) if by_head else (0, 2, 3)
    lists = tuple(graph.tensor("the block mask's lists", x, free).value for x in mask._arrays)
    listed = graph.result("blocks", Type("i1", (*(lists[0].type.sizes or ()), None))).value
    count = graph.scalar("columns", -(-keys // columns))
    graph.add(
        Op("block_table", (listed,), (count,), (("counts", lists[::2]), ("indices", lists[1::2])))
    )
    return _add(graph, "mask", f"mask.where {_block_lookup(rows, columns, by_head)}", [listed])


@functools.cache
def _block_lookup(rows: int, columns: int, by_head: bool) -> str:
    listed = table(np.zeros((1, 1, 1, 1), bool))

    def is_listed(b: Scalar, h: Scalar, p: Scalar, j: Scalar) -> Scalar:
        return listed[b, h if by_head else 0, p // rows, j // columns]

    return trace("the block mask", is_listed, tuple("bhpj"), BOOL).text


def checked_mask(mask: object) -> Mask:
    if isinstance(mask, Mask):
        return mask
    wrapper = "where" if callable(mask) else "array" if hasattr(mask, "shape") else None
    remedy = f"; pass raddle.mask.{wrapper}(mask)" if wrapper else ""
    remedy = "; call it" if getattr(mask, "__module__", "") == Mask.__module__ else remedy
    remedy += " if it holds booleans, or else pass it as bias" if wrapper == "array" else ""
    raise Error(
        f"mask must come from raddle.mask, such as causal(), got {type(mask).__name__}{remedy}"
    )


def record_mask(graph: Graph, given: object, keys: int, queries: int = 0) -> Value:
    mask = checked_mask(given)
    kind = mask._op.partition(" ")[0]
    if kind == "blocks":
        return _record_block_lists(graph, mask, keys)
    if kind == "select":
        # The number of lists in a row is compiled in, and their length is not.
        lists = graph.tensor("select's indices", mask._arrays[0], (0, 2, 3))
        return _add(graph, "mask", f"mask.{mask._op}", [lists.value])
    operands = [record_mask(graph, part, keys, queries) for part in mask._masks]
    operands += (
        graph.table(_LABELS[kind][i], array, queries=queries if kind == "array" else None)
        if kind in _LABELS
        else graph.captured("a table", current_table(array))
        for i, array in enumerate(mask._arrays)
    )
    return _add(graph, "mask", f"mask.{mask._op}", operands)


def record_region(graph: Graph, kind: str, region: Region) -> Value:
    tables = [graph.captured("a table", current_table(x)) for x in region.tables]
    return _add(graph, kind, f"{kind} {region.text}", tables)


def trace_score(score: object, *, wide: bool) -> Region:
    """Traces `score` into a region that any number of later calls may use."""
    return (
        score
        if isinstance(score, Region)
        else trace("score", score, SCORE_ARGUMENTS, REAL, wide=wide)
    )


def record_score(graph: Graph, score: object, *, wide: bool) -> Value:
    return record_region(graph, "score", trace_score(score, wide=wide))


@replayable()
def build_mask(
    mask: Mask,
    lq: int,
    lk: int,
    *,
    like: ArrayT,
    q_start: int | None = None,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> ArrayT:
    """The mask as `[lq,lk]` of 0 and -inf, with the type and the device of `like`.

    It must depend on positions alone. Row `i` has position `i + q_start`, by default `i + lk - lq`.
    """
    graph = graph_for("build_mask", stream)
    element = graph.place_like("like", like)
    given = {"lq": lq, "lk": lk, **({} if q_start is None else {"q_start": q_start})}
    numbers = {name: clamped_integer(name, n) for name, n in given.items()}
    names = [graph.scalar(name, n).name for name, n in numbers.items()]
    sizes = ", ".join([record_mask(graph, mask, numbers["lk"]).name, *names[:2]])
    result = graph.result("out", Type(element, (None, None)), (numbers["lq"], numbers["lk"]))
    graph.add(
        Op(
            "build_mask",
            (result.value,),
            words=(sizes, *(f"q_start({name})" for name in names[2:]), f": {result.value.type}"),
        )
    )
    return graph.finish([result], out, "build_mask")[0]

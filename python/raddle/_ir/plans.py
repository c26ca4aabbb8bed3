"""What the compiler's routers choose for a graph."""

import json
from collections.abc import Sequence
from typing import TypedDict

from raddle import _native
from raddle._ir.graph import Attended, Graph
from raddle._ir.program import Op, Value, plain_errors
from raddle._run.module import chosen_multiprocessors, chosen_plans


class Entry(TypedDict):
    """One op's. All have the first five keys, and the others depend on the op."""

    op: str
    line: int
    route: str
    text: str
    slow_paths: list[dict[str, str]]
    partitions: int
    scratch_bytes: int
    max_intermediate: int
    capped: bool
    shares_kv: bool
    tile: tuple[int, int]
    key_bytes: int
    fp8: bool
    operations: float
    bytes: float


def entries_of(
    graph: Graph, outputs: Sequence[Value], multiprocessors: int | None = None
) -> list[tuple[Entry, Attended | None]]:
    """In the order of the ops. Attention and its gradient come with what their calls were given."""
    program, target = graph.program(outputs), graph.target()
    text, plans = str(program), chosen_plans(target)
    count = chosen_multiprocessors(plans or target, graph.gpu(), multiprocessors)
    with plain_errors():
        entries: list[Entry] = json.loads(_native.plan(text, target, plans, count))
    lines = text.split("\n")
    noted = {str(op): graph.attended.get(op) for op in program.ops if isinstance(op, Op)}
    entries.sort(key=lambda entry: entry["line"])
    return [(entry, noted.get(lines[entry["line"] - 1].strip())) for entry in entries]

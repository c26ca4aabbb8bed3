"""What the compiler's routers choose for a graph."""

import json
from collections.abc import Iterator, Sequence
from typing import TypedDict

from raddle import _native
from raddle._arguments.arrays import Array
from raddle._ir.graph import Attended, Graph
from raddle._ir.program import Op, Value, plain_errors
from raddle._ir.types import is_strided
from raddle._run.targets import chosen_multiprocessors, chosen_plans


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


def _unseen_slow_paths(
    copied: Sequence[str], places: Sequence[Array | None], on_gpu: bool
) -> Iterator[tuple[str, str, str]]:
    """Those of an op's arrays that the program's text does not show as they are."""
    contiguous = "make the last axis contiguous"
    for label in copied:
        yield "strided", f"{label} is copied at each call, as its last axis has gaps", contiguous
    if any(x and is_strided(x) for x in places):
        yield (
            "strided",
            "out must be written element by element, as its last axis has gaps",
            contiguous,
        )
    elif on_gpu and any(x and x.is_misaligned for x in places[:1]):
        cause = "out cannot be written in whole pieces of 16 bytes"
        yield "misaligned", cause, "make the address and the strides multiples of 16 bytes"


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
    ops = {str(op): (i, op) for i, op in enumerate(program.ops) if isinstance(op, Op)}
    found: list[tuple[Entry, Attended | None]] = []
    done = -1
    for entry in sorted(entries, key=lambda entry: entry["line"]):
        place, op = ops.get(lines[entry["line"] - 1].strip(), (done, None))
        copied = [label for label, before in graph.copied if done < before <= place]
        places = [graph.places.get(result) for result in op.results] if op else []
        for name, cause, remedy in _unseen_slow_paths(copied, places, (plans or target) != "cpu"):
            entry["slow_paths"].append({"name": name, "cause": cause, "remedy": remedy})
            entry["text"] += f"\n  slow, {name}: {cause}\n    remedy: {remedy}"
        found.append((entry, graph.attended.get(op) if op else None))
        done = place
    return found

"""`plan`, for a call of attention that is not made, and `explain`, for any calls that are."""

import functools
import html
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, ClassVar, NamedTuple

import numpy as np

from raddle._arguments.arrays import describe
from raddle._arguments.protocols import ArrayLike, Out, Stream
from raddle._arguments.traced import bare
from raddle._arguments.views import View
from raddle._calls.attention import Options, checked_options, record_attention
from raddle._explaining.sight import Blocks, Sight
from raddle._ir.graph import Attended, Graph
from raddle._ir.plans import Entry, entries_of
from raddle._native import Error
from raddle._replay.watching import Watched, watchers
from raddle._replay.work_lists import WorkList, new_lists
from raddle._run.targets import check_target

if TYPE_CHECKING:
    from typing_extensions import Unpack

_CELL_PIXELS = 14


class SlowPath(NamedTuple):
    """A reason why a call is slower than it need be."""

    name: str
    cause: str
    remedy: str


@dataclass(frozen=True)
class OpPlan:
    """How an op other than attention runs; `str()` says why."""

    op: str
    route: str
    slow_paths: tuple[SlowPath, ...]
    text: str = field(repr=False)

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(self.text)}</pre>"


def _caption(blocks: Blocks, sequence: int, head: int) -> str:
    return (
        f"sequence {sequence}, head {head}: {blocks.queries} queries by {blocks.keys} keys, in "
        f"blocks of {blocks.rows} by {blocks.columns}"
    )


def _svg(blocks: Blocks) -> str:
    size = _CELL_PIXELS
    cells = "".join(
        f'<rect x="{j * size}" y="{i * size}" width="{size - 1}" height="{size - 1}" '
        f'fill="{"#1f5fa8" if share == 1 else "#e8a33d" if share else "#ddd"}">'
        f"<title>{share:.0%} visible</title></rect>"
        for (i, j), share in np.ndenumerate(blocks.shares)
    )
    height, width = (size * n for n in (*blocks.shares.shape, 0)[:2])
    return f'<svg width="{width}" height="{height}">{cells}</svg>'


@dataclass(frozen=True)
class Plan:
    """How a call of attention runs; `str()` says why."""

    route: str
    partitions: int
    """An upper bound, where the lengths are on the device."""
    scratch_bytes: int
    max_intermediate: int
    """The bytes of the largest array written to memory, the results aside."""
    text: str = field(repr=False)
    capped: bool = False
    """Whether a cap on scratch changed the choice."""
    shares_kv: bool = False
    """Whether v is the first channels of k, so that memory is read once for both."""
    slow_paths: tuple[SlowPath, ...] = ()

    op: ClassVar[str] = "attention"

    def __str__(self) -> str:
        return self.text

    def __getstate__(self) -> dict[str, object]:
        """A copy has no picture, for which it would need the call's arrays."""
        return {name: x for name, x in vars(self).items() if name != "_blocks"}

    def _blocks_of(self, sequence: int, head: int) -> Blocks:
        if not (find := vars(self).get("_blocks")):
            raise Error(
                "this plan has no picture, since it lacks the contents of the call's arrays"
            )
        blocks: Blocks = find(sequence, head)
        return blocks

    def picture(self, sequence: int = 0, head: int = 0) -> str:
        """The blocks that one head really sees. It reads the mask's arrays as they are now."""
        blocks = self._blocks_of(sequence, head)
        marks = np.where(blocks.shares == 1, "#", np.where(blocks.shares == 0, ".", "+"))
        caption = f"{_caption(blocks, sequence, head)} (# full, + partial, . hidden)"
        return "\n".join([caption, *map("".join, marks)])

    def _repr_html_(self) -> str:
        try:
            blocks = self._blocks_of(0, 0)
        except Error:
            return f"<pre>{html.escape(self.text)}</pre>"
        # The text's own drawing knows less.
        drawing = "blocks of ", "#", "+", "."
        lines = [x for x in self.text.splitlines() if not x.strip().startswith(drawing)]
        text = html.escape("\n".join(lines))
        caption = f"{_caption(blocks, 0, 0)} (blue is full, amber partial and grey hidden)"
        return f"<pre>{text}</pre>{_svg(blocks)}<p>{caption}</p>"


class Planned(NamedTuple):
    """One op of a graph."""

    entry: Entry
    call: Attended | None
    sight: Sight | None
    """None unless it has a `call`, whose arrays have contents."""
    gpu: int | None

    def plan(self) -> Plan | OpPlan:
        entry, copies = self.entry, self.call.copies if self.call else ()
        slow = tuple(SlowPath(**path) for path in entry["slow_paths"])
        if entry["op"] != "attention":
            return OpPlan(entry["op"], entry["route"], slow, entry["text"])
        own = Plan(
            entry["route"],
            entry["partitions"],
            entry["scratch_bytes"] + sum(copies),
            max((entry["max_intermediate"], *copies)),
            entry["text"],
            entry["capped"],
            entry["shares_kv"],
            slow,
        )
        if self.sight:
            vars(own)["_blocks"] = functools.partial(self.sight.blocks, entry["tile"])
        return own


def _planned(graph: Graph, entries: list[tuple[Entry, Attended | None]]) -> list[Planned]:
    like = graph.array_with_data()
    return [
        Planned(entry, call, Sight(call, like) if call and like is not None else None, graph.gpu())
        for entry, call in entries
    ]


def plan(
    q: ArrayLike | View,
    k: ArrayLike | View,
    v: ArrayLike | View,
    *,
    target: str | None = None,
    multiprocessors: int | None = None,
    return_lse: bool = False,
    work: WorkList | None = None,
    out: Out[ArrayLike] = None,
    stream: Stream | None = None,
    **same: "Unpack[Options]",
) -> Plan:
    """The plan of `attention` with these arguments on `target`. It reads no array's contents.

    A GPU's plan fills `multiprocessors`: by default RADDLE_MULTIPROCESSORS, else those of q's GPU,
    else 132.
    """
    check_target("target", target)
    graph = Graph("attention", static=True, target=target)
    graph.use_stream(stream)
    options = checked_options("attention", same)
    lists = new_lists(bare(q), bare(k), options) if isinstance(work, WorkList) else work
    results = record_attention(graph, bare(q), bare(k), bare(v), options, return_lse, lists)
    for result, x in zip(results, out if isinstance(out, tuple) else (out,), strict=False):
        if x is not None:
            graph.places[result.value] = describe("out", bare(x), graph.stream)
    entries = entries_of(graph, [result.value for result in results], multiprocessors)
    own = _planned(graph, entries)[0].plan()
    assert isinstance(own, Plan)
    return own


def watch(
    call: Callable[[], object],
    note: Callable[[Planned], None] = lambda op: None,
    target: str | None = None,
    multiprocessors: int | None = None,
) -> list[Plan | OpPlan]:
    """Runs `call`, and gives its distinct plans. `note` gets each op just after it has run."""
    if not callable(call):
        raise Error(f"call must be a function that takes no arguments, got {type(call).__name__}")
    plans: dict[Plan | OpPlan, None] = {}
    errors: list[Error] = []

    def watcher(watched: Watched) -> None:
        try:
            graph, outputs = watched.graph(target)
            for op in _planned(graph, entries_of(graph, outputs, multiprocessors)):
                plans.setdefault(op.plan())
                note(op)
        except Error as error:
            # The call itself has worked, and may be another thread's.
            errors.append(error)

    watchers.append(watcher)
    try:
        call()
    finally:
        watchers.remove(watcher)
    if errors:
        raise errors[0]
    return list(plans)


def explain(
    call: Callable[[], object], *, target: str | None = None, multiprocessors: int | None = None
) -> list[Plan | OpPlan]:
    """Runs `call()`, and gives the plans of what it has Raddle compute, each distinct one once.

    The plans are those for `target` and `multiprocessors`, as in `plan`, wherever the call runs.
    """
    check_target("target", target)
    return watch(call, target=target, multiprocessors=multiprocessors)

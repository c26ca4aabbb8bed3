"""Lets the log and `explain` see the calls that run."""

import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import NamedTuple, TypeAlias

from raddle._arguments.traced import Owner
from raddle._ir.graph import TracedGraph, building
from raddle._ir.plans import entries_of
from raddle._ir.program import Value
from raddle._run.compiling import explanation

# A function, its arguments and keywords, and what it returned.
Call: TypeAlias = tuple[Callable[..., object], tuple[object, ...], dict[str, object], object]


def without_gradients() -> contextlib.AbstractContextManager[object]:
    """For arrays that have passed the check for gradients, perhaps under `no_grad`."""
    torch = sys.modules.get("torch")
    return torch.no_grad() if torch else contextlib.nullcontext()


@contextlib.contextmanager
def adding_to(graph: TracedGraph) -> Iterator[None]:
    """Within it, a call adds its ops to `graph` and does not run."""
    token = building.set(graph)
    try:
        yield
    finally:
        building.reset(token)


def add_again(graph: TracedGraph, call: Call) -> None:
    function, arguments, keywords, _ = call
    with adding_to(graph), without_gradients():
        function(*arguments, **keywords)


class Watched(NamedTuple):
    """One eager call, or those of a function under `jit`."""

    calls: Sequence[Call]
    owner: Owner

    def graph(self, target: str | None = None) -> tuple[TracedGraph, list[Value]]:
        """With every size compiled in, and its outputs."""
        name = self.calls[0][0].__name__ if len(self.calls) == 1 else "graph"
        graph = TracedGraph(self.owner, name, static=True, target=target)
        for call in self.calls:
            add_again(graph, call)
        results = [*graph.results, *(result for result, _ in graph.written.values())]
        return graph, list(dict.fromkeys(result.value for result in results))

    def text(self) -> str:
        return "\n".join(entry["text"] for entry, _ in entries_of(*self.graph()))


watchers: list[Callable[[Watched], None]] = []
"""While there are any, calls take no shortcuts. They see all threads, autograd's too."""
_is_watcher = ContextVar("is_watcher", default=False)
"""A watcher's own calls are not watched."""


@contextlib.contextmanager
def watching(calls: Sequence[Call], owner: Owner) -> Iterator[None]:
    """Around the work of `calls`."""
    watched = Watched(calls, owner)
    token = explanation.set(watched.text)
    try:
        yield
    finally:
        explanation.reset(token)
    if watchers and calls and not _is_watcher.get():
        inside = _is_watcher.set(True)
        try:
            for watcher in [*watchers]:
                watcher(watched)
        finally:
            _is_watcher.reset(inside)

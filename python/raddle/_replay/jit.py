"""`jit`: several calls as one graph."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np

from raddle import _native
from raddle._arguments.traced import Argument, Result, Step, bare
from raddle._ir.graph import TracedGraph
from raddle._ir.program import Value
from raddle._native import Error
from raddle._replay.recording import Recording, as_tuple, recording, remember, watching_runs
from raddle._replay.reruns import Place, Rerun, key_of, reads_no_contents
from raddle._replay.shortcuts import Shortcut, facts_of, make_shortcut
from raddle._run import dynamo

# What calls can do one by one, but not as a graph.
_GRAPH_LIMITS = ("is written, so it must not overlap", "is not stored, so it cannot broadcast")


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind in facts_of or kind is Place:
        return function(tree)
    if kind is tuple or kind is list:
        return kind([_map_leaves(function, value) for value in tree])
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update((key, _map_leaves(function, value)) for key, value in tree.items())
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
        changed = _map_leaves(function, fields)
        if any(changed[name] is not value for name, value in fields.items()):
            return dataclasses.replace(tree, **changed)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(_map_leaves(function, value) for value in tree)
    return function(tree)


def _stand_ins(tree: Any, steps: list[Step], leaves: list[object]) -> Any:
    """Puts an Argument in the place of each array with axes, and lists all leaves."""

    def wrap(value: Any) -> Any:
        is_array = isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")
        leaves.append(
            Argument(value, steps) if is_array and getattr(value, "ndim", 1) != 0 else value
        )
        return leaves[-1]

    return _map_leaves(wrap, tree)


def _resolve(tree: Any, arrays: dict[int, Any]) -> Any:
    if type(tree) is Result:
        return arrays[tree._number]
    return _map_leaves(lambda x: arrays[x._number] if isinstance(x, Result) else bare(x), tree)


def _one_by_one(recorded: Recording) -> dict[int, Any]:
    """Runs the calls apart, and gives the array of each result."""
    arrays: dict[int, Any] = {}
    for function, arguments, keywords, returned in recorded.calls:
        results = function(*_resolve(arguments, arrays), **_resolve(keywords, arrays))
        pairs = zip(as_tuple(returned), as_tuple(results), strict=True)
        arrays.update((x._number, array) for x, array in pairs if isinstance(x, Result))
    return arrays


def _outputs(graph: TracedGraph, wanted: list[int]) -> dict[Value, Any]:
    """The array, or None, for each of the graph's outputs. The results that are `wanted` lead."""
    outputs = dict.fromkeys(graph.results[number].value for number in wanted)
    outputs.update((result.value, array) for result, array in graph.written.values())
    return outputs


def _key_of(recorded: Recording, wanted: list[int]) -> Hashable | None:
    if not recorded.outcome:
        return None
    # A graph takes two equal views as one array, so which addresses are equal is part of it.
    equal = _native.first_equal_addresses(recorded.arrays)
    return _native.settings(), recorded.outcome, equal, *wanted


_shortcuts: dict[Hashable, tuple[Shortcut, list[int]]] = {}
_reruns: dict[Hashable, tuple[Rerun, object]] = {}


def _as_one_graph(recorded: Recording, wanted: list[int], key: Hashable) -> dict[int, Any] | None:
    """Runs the calls, and gives the array of each result that is `wanted`."""
    arrays = [*recorded.arrays]
    if (known := _shortcuts.get(key)) and known[0].run(arrays):
        return {number: arrays[place] for number, place in zip(wanted, known[1], strict=True)}
    graph = recorded.graph()
    if graph.stale:
        return None
    outputs = _outputs(graph, wanted)
    results, seen = watching_runs(lambda: graph.run(list(outputs), list(outputs.values())))
    results = results[: len(wanted)]
    if key and (made := make_shortcut(seen, arrays, results, graph.stream is not None)):
        remember(_shortcuts, key, made)
    return dict(zip(wanted, results, strict=True))


def _is_limit_of_graphs(error: Error) -> bool:
    """A call that is refused so wrote nothing, and its parts can still run one by one."""
    return any(words in str(error) for words in _GRAPH_LIMITS)


class _Run(NamedTuple):
    """One run of a function on stand-ins."""

    recorded: Recording
    leaves: list[object]
    """Those of its arguments."""
    steps: list[Step]
    returned: Any
    wanted: list[int]
    """The numbers of the results in what it returned."""

    def as_rerun(
        self, reachable: list[Any], shortcut: Shortcut, places: list[int]
    ) -> tuple[Rerun, object]:
        """Also gives what the function returns, with a Place for each array."""
        rerun = Rerun(reachable, self.steps, shortcut, self.recorded.arrays)

        def place(leaf: object) -> object:
            if isinstance(leaf, Result):
                return rerun.place_of_result(places[self.wanted.index(leaf._number)])
            return (
                leaf if isinstance(leaf, int | float | str | None) else rerun.place_of(bare(leaf))
            )

        return rerun, _map_leaves(place, self.returned)


class Jitted:
    """A function whose calls of Raddle are one graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise Error(f"jit needs a function, got {type(function).__name__}")
        functools.update_wrapper(self, function)
        self._function, self._may_rerun = function, isinstance(function, FunctionType)

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted":
        return self if instance is None else Jitted(functools.partial(self._function, instance))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__)(*arguments, **keywords)
        if recording.get():
            return self._function(*arguments, **keywords)
        reachable: list[Any] = []
        key = self._may_rerun and key_of(self._function, arguments, keywords, reachable)
        if known := _reruns.get(key):
            arrays, (rerun, returned) = [*reachable], known
            try:
                if rerun.run(arrays):
                    return _map_leaves(
                        lambda x: arrays[x.number] if type(x) is Place else x, returned
                    )
            except Error as error:
                if not _is_limit_of_graphs(error):
                    raise
        return self._run(self._record(arguments, keywords), key, reachable)

    def _run(self, run: _Run, rerun_key: Hashable, reachable: list[Any]) -> Any:
        key = _key_of(run.recorded, run.wanted)
        try:
            arrays = _as_one_graph(run.recorded, run.wanted, key)
        except Error as error:
            if not _is_limit_of_graphs(error):
                raise
            arrays = None
        if rerun_key and arrays is not None and (known := _shortcuts.get(key)):
            self._may_rerun = reads_no_contents(self._function, tuple(run.leaves))
            try:
                if self._may_rerun:
                    remember(_reruns, rerun_key, run.as_rerun(reachable, *known))
            except KeyError:
                self._may_rerun = False
        return _resolve(run.returned, _one_by_one(run.recorded) if arrays is None else arrays)

    def mlir(self, *arguments: Any, **keywords: Any) -> str:
        """The program of a call with such arguments, as `raddle-compile` takes it. Nothing runs."""
        graph, _, outputs = self._trace(arguments, keywords)
        return str(graph.program(list(outputs)))

    def _trace(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[TracedGraph, Any, dict[Value, Any]]:
        """The graph of a call, what the function returns, and the graph's outputs."""
        run = self._record(arguments, keywords)
        graph = run.recorded.graph()
        return graph, run.returned, _outputs(graph, run.wanted)

    def _record(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> _Run:
        recorded, steps, leaves = Recording(), list[Step](), list[object]()
        arguments, keywords = _stand_ins((arguments, keywords), steps, leaves)
        token = recording.set(recorded)
        try:
            returned = self._function(*arguments, **keywords)
        finally:
            recording.reset(token)
            recorded.owner.end()
        wanted: dict[int, None] = {}

        def collect(leaf: Any) -> Any:
            if isinstance(leaf, Result):
                if leaf._owner is not recorded.owner:
                    raise Error(
                        "the function returned a result of another call of a raddle.jit function"
                    )
                wanted[leaf._number] = None
            return leaf

        _map_leaves(collect, returned)
        return _Run(recorded, leaves, steps, returned, list(wanted))


def jit(fn: Callable[..., Any]) -> Jitted:
    """Runs `fn`'s calls of Raddle, in their order, as one compiled graph.

    `fn` runs on stand-ins for its arrays, and the graph runs when it has returned. So it must not
    touch the contents of arrays that it reaches in other ways. It runs at every call, unless it has
    no effects and all that it can reach is as it was in an earlier call.
    """
    return Jitted(fn)

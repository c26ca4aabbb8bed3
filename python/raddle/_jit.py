"""`jit`: several calls as one graph."""

import copy
import dataclasses
import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from raddle import _native
from raddle._graph import TracedGraph
from raddle._native import Error
from raddle._program import Value
from raddle._replay import Recording, as_tuple, recording, remember, watching_runs
from raddle._shortcuts import Shortcut, facts_of, make_shortcut
from raddle._traced import Argument, Result, bare

# What calls can do one by one, but not as a graph.
_GRAPH_LIMITS = ("is written, so it must not overlap", "is not stored, so it cannot broadcast")


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    kind = type(tree)
    if kind is Result or facts_of.get(kind):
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


def _wrap(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")
    return Argument(value) if is_array and getattr(value, "ndim", 1) != 0 else value


def _wrap_all(values: Sequence[Any]) -> list[Any]:
    """`_map_leaves` of `_wrap`, but quicker for the arrays and lists that most arguments are."""
    return [
        Argument(x)
        if facts_of.get(type(x)) and x.ndim
        else _wrap_all(x)
        if type(x) is list
        else _map_leaves(_wrap, x)
        for x in values
    ]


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
    if not recorded.outcomes:
        return None
    # A graph takes two equal views as one array, so which addresses are equal is part of it.
    equal = _native.first_equal_addresses(recorded.arrays)
    return _native.settings(), equal, *wanted, *recorded.outcomes


_shortcuts: dict[Hashable, tuple[Shortcut, list[int]]] = {}


def _as_one_graph(recorded: Recording, wanted: list[int]) -> dict[int, Any] | None:
    """Runs the calls, and gives the array of each result that is `wanted`."""
    key, arrays = _key_of(recorded, wanted), recorded.arrays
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


class Jitted:
    """A function whose calls of Raddle are one graph."""

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise Error(f"jit needs a function, got {type(function).__name__}")
        functools.update_wrapper(self, function)
        self._function = function

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted":
        return self if instance is None else Jitted(functools.partial(self._function, instance))

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if recording.get():
            return self._function(*arguments, **keywords)
        recorded, returned, wanted = self._record(arguments, keywords)
        try:
            arrays = _as_one_graph(recorded, wanted)
        except Error as error:
            if not any(words in str(error) for words in _GRAPH_LIMITS):
                raise
            # A refused call wrote nothing.
            arrays = None
        return _resolve(returned, _one_by_one(recorded) if arrays is None else arrays)

    def mlir(self, *arguments: Any, **keywords: Any) -> str:
        """The program of a call with such arguments, as `raddle-compile` takes it. Nothing runs."""
        recorded, _, wanted = self._record(arguments, keywords)
        graph = recorded.graph()
        return str(graph.program(list(_outputs(graph, wanted))))

    def _record(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[Recording, Any, list[int]]:
        """Also gives what the function returns, and the numbers of the results in that."""
        recorded = Recording()
        token = recording.set(recorded)
        try:
            returned = self._function(
                *_wrap_all(arguments), **(keywords and _map_leaves(_wrap, keywords))
            )
        finally:
            recording.reset(token)
            recorded.owner.end()
        if type(returned) is Result and returned._owner is recorded.owner:
            return recorded, returned, [returned._number]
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
        return recorded, returned, list(wanted)


def jit(fn: Callable[..., Any]) -> Jitted:
    """Runs `fn`'s calls of Raddle, in their order, as one compiled graph.

    `fn` itself runs at every call, on stand-ins for its arrays, and the graph runs when it has
    returned. So it must not touch the contents of arrays that it reaches in other ways.
    """
    return Jitted(fn)

"""`jit`: several calls as one graph."""

import copy
import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from raddle._graph import TracedGraph, tracing
from raddle._native import Error
from raddle._program import Value
from raddle._traced import Argument, Result, bare

# What calls can do one by one, but not as a graph.
_GRAPH_LIMITS = ("is written, so it must not overlap", "is not stored, so it cannot broadcast")


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update((key, _map_leaves(function, value)) for key, value in tree.items())
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
        changed = _map_leaves(function, fields)
        if any(changed[name] is not value for name, value in fields.items()):
            return dataclasses.replace(tree, **changed)
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return getattr(tree, "_make", type(tree))(_map_leaves(function, value) for value in tree)
    return function(tree)


def _wrap(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")
    return Argument(value) if is_array and getattr(value, "ndim", 1) != 0 else value


def _resolve(tree: Any, arrays: dict[Value, Any]) -> Any:
    return _map_leaves(lambda x: arrays[x._value] if isinstance(x, Result) else bare(x), tree)


def _replay(graph: TracedGraph) -> dict[Value, Any]:
    """Runs the graph's calls one by one, and gives the array of each result."""
    arrays: dict[Value, Any] = {}
    for function, arguments, keywords, returned in graph.calls:
        results = function(*_resolve(arguments, arrays), **_resolve(keywords, arrays))
        pairs = (
            zip(returned, results, strict=True)
            if isinstance(returned, tuple)
            else [(returned, results)]
        )
        arrays.update((x._value, array) for x, array in pairs if isinstance(x, Result))
    return arrays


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
        if tracing.get():
            return self._function(*arguments, **keywords)
        graph, returned, outputs = self._trace(arguments, keywords)
        if graph.stale:
            return _resolve(returned, _replay(graph))
        try:
            results = graph.run(list(outputs), list(outputs.values()))
        except Error as error:
            if not any(words in str(error) for words in _GRAPH_LIMITS):
                raise
            # A refused call wrote nothing.
            return _resolve(returned, _replay(graph))
        return _resolve(returned, dict(zip(outputs, results, strict=True)))

    def mlir(self, *arguments: Any, **keywords: Any) -> str:
        """The program of a call with such arguments, as `raddle-compile` takes it. Nothing runs."""
        graph, _, outputs = self._trace(arguments, keywords)
        return str(graph.program(list(outputs)))

    def _trace(
        self, arguments: tuple[Any, ...], keywords: dict[str, Any]
    ) -> tuple[TracedGraph, Any, dict[Value, Any]]:
        """Also gives what the function returns, and the array, or None, for each output."""
        graph = TracedGraph()
        token = tracing.set(graph)
        try:
            returned = self._function(
                *_map_leaves(_wrap, arguments), **_map_leaves(_wrap, keywords)
            )
        finally:
            tracing.reset(token)
        outputs: dict[Value, Any] = {}

        def collect(leaf: Any) -> None:
            if isinstance(leaf, Result):
                if leaf._graph is not graph:
                    raise Error(
                        "the function returned a result of another call of a raddle.jit function"
                    )
                outputs[leaf._value] = None

        _map_leaves(collect, returned)
        outputs.update((result.value, array) for result, array in graph.written.values())
        return graph, returned, outputs


def jit(fn: Callable[..., Any]) -> Jitted:
    """Runs `fn`'s calls of Raddle, in their order, as one compiled graph.

    `fn` itself runs at every call, on stand-ins for its arrays, and the graph runs when it has
    returned. So it must not touch the contents of arrays that it reaches in other ways.
    """
    return Jitted(fn)

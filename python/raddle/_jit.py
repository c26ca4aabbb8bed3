"""`jit`: several calls as one graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from raddle._graph import TracedGraph, tracing
from raddle._native import Error
from raddle._program import Value
from raddle._traced import Argument, Result, bare


def _map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if type(tree) is dict:
        return {key: _map_leaves(function, value) for key, value in tree.items()}
    if type(tree) in (list, tuple) or (isinstance(tree, tuple) and hasattr(tree, "_make")):
        return getattr(tree, "_make", type(tree))(_map_leaves(function, value) for value in tree)
    return function(tree)


def _wrap(value: Any) -> Any:
    is_array = isinstance(value, np.ndarray) or hasattr(value, "__dlpack__")
    return Argument(value) if is_array and getattr(value, "ndim", 1) != 0 else value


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
        arrays = dict(zip(outputs, graph.run(list(outputs), list(outputs.values())), strict=True))
        return _map_leaves(
            lambda x: arrays[x._value] if isinstance(x, Result) else bare(x), returned
        )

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

"""`jit`: several calls as one graph."""

import copy
import dataclasses
import functools
import inspect
from collections.abc import Callable, Hashable, Mapping
from types import FunctionType
from typing import Generic, NamedTuple, ParamSpec, TypeAlias, TypeGuard, TypeVar, cast

import numpy as np

from raddle import _native
from raddle._arguments.arrays import Array, Shared
from raddle._arguments.traced import Argument, Result, Sliceable, Step, bare
from raddle._arguments.views import Concat, Quantized
from raddle._ir.graph import TracedGraph
from raddle._ir.program import Value
from raddle._native import Error
from raddle._replay.recording import Recording, as_tuple, recording, remember, watching_runs
from raddle._replay.reruns import Place, Rerun, key_of, reads_no_contents
from raddle._replay.shortcuts import Shortcut, facts_of, make_shortcut
from raddle._replay.watching import watchers, watching
from raddle._run import dynamo
from raddle._tracing import Region
from raddle.mask import Mask

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")
_Part = TypeVar("_Part")
_Leaf: TypeAlias = Callable[[object], object]

# The codes of errors for what calls can do one by one, but not as a graph: an array that is written
# overlaps another, or a built mask would have to broadcast.
_GRAPH_LIMITS = ("overlap", "C21b")


def _map_leaves(function: _Leaf, tree: object, in_views: _Leaf | None = None) -> object:
    """If `in_views` is given, it takes the place of `function` for what a view holds."""
    kind = type(tree)
    if type(tree) is Quantized or type(tree) is Concat:
        return tree._mapped(in_views or function)
    if kind in facts_of or kind is Place:
        return function(tree)
    if type(tree) is tuple or type(tree) is list:
        return type(tree)([_map_leaves(function, value, in_views) for value in tree])
    if isinstance(tree, dict):
        mapped = copy.copy(tree)
        mapped.update((key, _map_leaves(function, value, in_views)) for key, value in tree.items())
        return mapped
    if dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        fields = {f.name: getattr(tree, f.name) for f in dataclasses.fields(tree) if f.init}
        changed = {name: _map_leaves(function, value, in_views) for name, value in fields.items()}
        if any(changed[name] is not value for name, value in fields.items()):
            return dataclasses.replace(tree, **changed)
    if isinstance(tree, tuple) and hasattr(tree, "_make"):
        return tree._make(_map_leaves(function, value, in_views) for value in tree)
    return function(tree)


def _is_array(value: object) -> TypeGuard[Sliceable]:
    return hasattr(value, "__dlpack__") or isinstance(value, np.ndarray)


def _stand_ins(
    arguments: tuple[object, ...],
    keywords: Mapping[str, object],
    steps: list[Step],
    leaves: list[object],
) -> tuple[list[object], dict[str, object]]:
    """Puts an Argument in the place of each array, and lists all leaves.

    Outside a view, an array without axes stands for a number, and stays as it is.
    """

    def wrap(value: object, in_view: bool = False) -> object:
        if _is_array(value) and (in_view or getattr(value, "ndim", 1) != 0):
            value = Argument(value, steps)
        leaves.append(value)
        return value

    in_views = functools.partial(wrap, in_view=True)
    given = [_map_leaves(wrap, x, in_views) for x in arguments]
    return given, {name: _map_leaves(wrap, x, in_views) for name, x in keywords.items()}


def _map_results(function: Callable[[Result], object], tree: object) -> object:
    """Maps each Result, also in masks and traced functions, and unwraps each Argument."""

    def visit(leaf: object) -> object:
        if isinstance(leaf, Result):
            return function(leaf)
        if isinstance(leaf, Region):
            return leaf._replace(tables=inside(leaf.tables))
        if isinstance(leaf, Mask) and Result in map(type, leaf._summary[1]):
            return dataclasses.replace(
                leaf, _masks=inside(leaf._masks), _arrays=inside(leaf._arrays)
            )
        return bare(leaf)

    def inside(parts: tuple[_Part, ...]) -> tuple[_Part, ...]:
        return cast(tuple[_Part, ...], _map_results(function, parts))

    return _map_leaves(visit, tree)


def _resolve(tree: object, arrays: dict[int, object]) -> object:
    if type(tree) is Result:
        return arrays[tree._number]
    return _map_results(lambda result: arrays[result._number], tree)


def _one_by_one(recorded: Recording) -> dict[int, object]:
    """Runs the calls apart, and gives the array of each result."""
    arrays: dict[int, object] = {}
    for function, arguments, keywords, returned in recorded.calls:
        given = [_resolve(x, arrays) for x in arguments]
        results = function(*given, **{name: _resolve(x, arrays) for name, x in keywords.items()})
        pairs = zip(as_tuple(returned), as_tuple(results), strict=True)
        arrays.update((x._number, array) for x, array in pairs if isinstance(x, Result))
    return arrays


def _outputs(graph: TracedGraph, wanted: list[int]) -> dict[Value, object]:
    """The array, or None, for each of the graph's outputs. The results that are `wanted` lead."""
    outputs = dict.fromkeys(graph.results[number].value for number in wanted)
    outputs.update((result.value, array) for result, array in graph.written.values())
    return outputs


def _origins(named: Mapping[str, object], steps: list[Step]) -> dict[int, str]:
    """For the id of each array that is an argument or is made from one, words that say so."""
    roots: dict[int, str] = {}
    for name, argument in named.items():
        leaves: list[object] = []
        _map_leaves(leaves.append, argument._summary[1] if isinstance(argument, Mask) else argument)
        roots = dict.fromkeys(map(id, leaves), name) | roots
    for _, source, _, made in steps:
        if id(source) in roots:
            roots |= {id(x): roots[id(source)] for x in as_tuple(made) if id(x) not in roots}
    whole = set(map(id, named.values()))
    return {
        key: f"is {name}" if key in whole else f"comes from {name}" for key, name in roots.items()
    }


def _key_of(recorded: Recording, wanted: list[int]) -> Hashable | None:
    if not recorded.outcome:
        return None
    # A graph takes two equal views as one array, so which addresses are equal is part of it.
    equal = _native.first_equal_addresses(recorded.arrays)
    return _native.settings(), recorded.outcome, equal, *wanted


_shortcuts: dict[Hashable, tuple[Shortcut, list[int]]] = {}
_reruns: dict[Hashable, tuple[Rerun, object]] = {}


def _as_one_graph(
    recorded: Recording, wanted: list[int], key: Hashable
) -> dict[int, object] | None:
    """Runs the calls, and gives the array of each result that is `wanted`."""
    arrays = [*recorded.arrays]
    if (known := _shortcuts.get(key)) and known[0].run(arrays):
        return {number: arrays[place] for number, place in zip(wanted, known[1], strict=True)}
    graph = recorded.graph()
    if graph.stale or graph.limit:
        return None
    outputs = _outputs(graph, wanted)
    results, seen = watching_runs(lambda: graph.run(list(outputs), list(outputs.values())))
    results = results[: len(wanted)]
    if key and (made := make_shortcut(seen, arrays, results, graph.stream is not None)):
        remember(_shortcuts, key, made)
    return dict(zip(wanted, results, strict=True))


def _is_limit_of_graphs(error: Error) -> bool:
    """Whether a graph was refused, before it wrote anything, for what its calls can do apart."""
    return error.code in _GRAPH_LIMITS


class _Run(NamedTuple):
    """One run of a function on stand-ins."""

    recorded: Recording
    leaves: list[object]
    """The leaves of the function's arguments."""
    steps: list[Step]
    returned: object
    wanted: list[int]
    """The numbers of the results in what it returned."""

    def as_rerun(
        self, reachable: list[object], shortcut: Shortcut, places: list[int]
    ) -> tuple[Rerun, object]:
        """A rerun, and what the function returned, with a Place in the place of each array."""
        rerun = Rerun(reachable, self.steps, shortcut, self.recorded.arrays)

        def place(leaf: object) -> object:
            if isinstance(leaf, Result):
                return rerun.place_of_result(places[self.wanted.index(leaf._number)])
            return (
                leaf if isinstance(leaf, int | float | str | None) else rerun.place_of(bare(leaf))
            )

        return rerun, _map_leaves(place, self.returned)


class Jitted(Generic[_Parameters, _Returned]):
    """A function whose calls of Raddle are one graph."""

    def __init__(self, function: Callable[_Parameters, _Returned]) -> None:
        if not callable(function):
            raise Error(f"jit needs a function, got {type(function).__name__}")
        functools.update_wrapper(self, function)
        self._function: Callable[..., _Returned] = function
        self._may_rerun = isinstance(function, FunctionType)

    def __get__(self, instance: object, owner: type | None = None) -> "Jitted[..., _Returned]":
        return self if instance is None else Jitted(functools.partial(self._function, instance))

    def __call__(self, *arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> _Returned:
        if dynamo.is_tracing():
            return dynamo.untraced(self.__call__)(*arguments, **keywords)
        if recording.get():
            return self._function(*arguments, **keywords)
        reachable: list[object] = []
        key = (
            self._may_rerun
            and not watchers
            and key_of(self._function, arguments, keywords, reachable)
        )
        if known := _reruns.get(key):
            arrays, (rerun, returned) = [*reachable], known
            try:
                if rerun.run(arrays):
                    # This is what the function returned, with this call's arrays in it.
                    return _map_leaves(  # type: ignore[return-value]
                        lambda x: arrays[x.number] if type(x) is Place else x, returned
                    )
            except Error as error:
                if not _is_limit_of_graphs(error):
                    raise
        run = self._record(arguments, keywords)
        with watching(run.recorded.calls, run.recorded.owner):
            return cast(_Returned, self._run(run, key, reachable))

    def _run(self, run: _Run, rerun_key: Hashable, reachable: list[object]) -> object:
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

    def mlir(self, *arguments: _Parameters.args, **keywords: _Parameters.kwargs) -> str:
        """The program of a call with such arguments, as `raddle-compile` takes it. Nothing runs.

        Its inputs are what the calls read, in that order. A comment says where each comes from.
        """
        graph, run, outputs = self._trace(arguments, keywords)
        program = graph.program(list(outputs))
        signature = inspect.signature(self._function, follow_wrapped=False)
        origins = _origins(signature.bind(*arguments, **keywords).arguments, run.steps)

        def origin(given: Array | float) -> str:
            if not isinstance(given, Array):
                return f"was {given}"
            owner = given.owner.array if isinstance(given.owner, Shared) else given.owner
            return origins.get(id(owner), f"had the shape {list(given.shape)}")

        pairs = zip(program.inputs, graph.inputs, strict=True)
        return "".join(f"// {x.name} {origin(given)}\n" for x, given in pairs) + str(program)

    def _trace(
        self, arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> tuple[TracedGraph, _Run, dict[Value, object]]:
        """The graph of a call, the function's run, and the graph's outputs."""
        run = self._record(arguments, keywords)
        graph = run.recorded.graph()
        if graph.limit:
            raise Error(f"these calls can only run one by one: {graph.limit}")
        return graph, run, _outputs(graph, run.wanted)

    def _record(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> _Run:
        recorded, steps, leaves = Recording(), list[Step](), list[object]()
        given, named = _stand_ins(arguments, keywords, steps, leaves)
        token = recording.set(recorded)
        try:
            returned = self._function(*given, **named)
        finally:
            recording.reset(token)
            recorded.owner.end()
        wanted: dict[int, None] = {}

        def collect(result: Result) -> Result:
            if result._owner is not recorded.owner:
                raise Error(
                    "the function returned a result of another call of a raddle.jit function"
                )
            wanted[result._number] = None
            return result

        _map_results(collect, returned)
        return _Run(recorded, leaves, steps, returned, list(wanted))


def jit(fn: Callable[_Parameters, _Returned]) -> Jitted[_Parameters, _Returned]:
    """Runs `fn`'s calls of Raddle, in their order, as one compiled graph.

    `fn` runs on stand-ins for its arrays, and the graph runs when it has returned. So it must not
    touch the contents of arrays that it reaches in other ways. It runs at every call, unless it has
    no effects and all that it can reach is as it was in an earlier call.
    """
    return Jitted(fn)

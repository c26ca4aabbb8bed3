"""How each of Raddle's calls runs: by a shortcut, in full, or as part of a function under `jit`."""

import functools
from collections.abc import Callable, Hashable, Mapping
from contextvars import ContextVar
from typing import NamedTuple, ParamSpec, TypeAlias, TypeVar, cast

from raddle._arguments.arrays import describe
from raddle._arguments.traced import Owner, Result, bare
from raddle._arguments.views import Quantized, first_array
from raddle._ir.graph import TracedGraph
from raddle._native import first_equal_addresses, settings, summarize
from raddle._replay import shortcuts
from raddle._replay.shortcuts import (
    MOST_SHORTCUTS,
    WITHOUT_A_KEY,
    Shortcut,
    facts_of,
    follows_addresses,
    make_shortcut,
    reads_numbers,
    summarize_other,
)
from raddle._replay.watching import Call, add_again, adding_to, watchers, watching
from raddle._replay.work_lists import WorkList
from raddle._run import dynamo
from raddle._run.function import Run, runs
from raddle._tracing import REAL, trace

_Parameters = ParamSpec("_Parameters")
_Returned = TypeVar("_Returned")
_Function: TypeAlias = Callable[..., object]


class Traceable(NamedTuple):
    """A keyword that may be a function. It is traced first, since its text is part of the key."""

    keyword: str
    first: str
    """The name of the call's first array, whose type and device the function is traced for."""
    arguments: Callable[[Mapping[str, object]], tuple[str, ...]]

    def resolve(self, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        first = arguments[0] if arguments else keywords.get(self.first)
        like = bare(first_array(first))
        if type(like) is Result:
            wide, device = like._element == "f64", None
        elif hasattr(like, "dtype"):
            wide, device = _is_double(like.dtype), getattr(like, "device", None)
        else:
            wide, device = describe(self.first, like, codes=True).element == "f64", None
        if isinstance(first, Quantized):
            wide = first.dtype == "float64"
        function, names = keywords[self.keyword], self.arguments(keywords)
        keywords[self.keyword] = trace(
            self.keyword, function, names, REAL, wide=wide, kept=False, device=device
        )


@functools.cache
def _is_double(dtype: object) -> bool:
    return str(dtype).endswith("float64")


def as_tuple(returned: object) -> tuple[object, ...]:
    return returned if isinstance(returned, tuple) else () if returned is None else (returned,)


def remember(known: dict[Hashable, _Returned], key: Hashable, value: _Returned) -> None:
    if len(known) >= MOST_SHORTCUTS:
        known.clear()
    known[key] = value


class _Outcome:
    """What a call with some key returns: the facts of each Result, or None for an `out`."""

    def __init__(self, returned: object, values: tuple[object, ...]) -> None:
        self.results = [
            x._summary[0] if isinstance(x, Result) else None for x in as_tuple(returned)
        ]
        self.is_tuple = isinstance(returned, tuple)
        self.takes_lists = list in map(type, values)

    def rebuild(self, owner: Owner, keywords: Mapping[str, object]) -> object:
        if not self.is_tuple and self.results and (only := self.results[0]):
            return Result(owner, only)
        if not self.results:
            return None
        out = keywords.get("out")
        given = out if isinstance(out, tuple) else (out,)
        results = [Result(owner, x) if x else given[i] for i, x in enumerate(self.results)]
        return tuple(results) if self.is_tuple else results[0]


# A call's key starts with the outcome of the call before it.
_START = _Outcome(None, ())
_outcomes: dict[Hashable, _Outcome] = {}


class Recording:
    """The calls of one run of a function under `jit`.

    A call that has been seen before is only noted. The graph is built when a call is new, or when
    the calls together have no shortcut.
    """

    def __init__(self) -> None:
        self.owner = Owner()
        self.calls: list[Call] = []
        self.arrays: list[object] = []
        self.outcome: _Outcome | None = _START
        """The outcome of the last call, or None if any call so far had no key.

        Each key includes the outcome before it, so this identifies the whole sequence of calls.
        """
        self._places: dict[int, int] = {}
        self._built = 0
        self._graph: TracedGraph | None = None

    def note(
        self, function: _Function, arguments: tuple[object, ...], keywords: dict[str, object]
    ) -> object:
        key = None
        if self.outcome:
            try:
                key = summarize(
                    (self.outcome, function),
                    arguments,
                    keywords,
                    self.arrays,
                    self._places,
                    facts_of,
                    summarize_other,
                )
            except WITHOUT_A_KEY:
                key = None
        if (outcome := _outcomes.get(key)) and not shortcuts.is_intercepted():
            self.outcome, returned = outcome, outcome.rebuild(self.owner, keywords)
        else:
            with adding_to(self.graph()):
                returned = function(*arguments, **keywords)
            self._built += 1
            values = (*arguments, *keywords.values())
            outcome = _Outcome(returned, values)
            repeats = key and not shortcuts.is_intercepted() and not reads_numbers(values)
            self.outcome = outcome if repeats else None
            if repeats:
                remember(_outcomes, key, outcome)
        if outcome.takes_lists:
            # The caller may go on to change a list.
            arguments = tuple(map(_frozen, arguments))
            keywords = {name: _frozen(x) for name, x in keywords.items()}
        self.calls.append((function, arguments, keywords, returned))
        return returned

    def graph(self) -> TracedGraph:
        """The graph of all the calls so far."""
        self._graph = self._graph or TracedGraph(self.owner)
        for call in self.calls[self._built :]:
            add_again(self._graph, call)
            self._built += 1
        return self._graph


def _frozen(value: object) -> object:
    return tuple(value) if isinstance(value, list) else value


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)
_eager: dict[Hashable, tuple[Shortcut, int | list[int]]] = {}
"""Each shortcut, and where it leaves the call's one result, or each of a tuple's."""


def watching_runs(work: Callable[[], _Returned]) -> tuple[_Returned, list[Run]]:
    seen: list[Run] = []
    token = runs.set(seen)
    try:
        return work(), seen
    finally:
        runs.reset(token)


def replayable(
    traceable: Traceable | None = None,
) -> Callable[[Callable[_Parameters, _Returned]], Callable[_Parameters, _Returned]]:
    """Gives a call its shortcuts, and lets `jit` record it.

    The call must add its ops to `graph_for(...)`, and return the arrays from that graph's `finish`.
    """
    traced = traceable.keyword if traceable else None

    def decorate(function: Callable[_Parameters, _Returned]) -> Callable[_Parameters, _Returned]:
        plain = cast(_Function, function)

        def in_full(arguments: tuple[object, ...], keywords: dict[str, object]) -> object:
            with watching([(plain, arguments, keywords, None)], Owner()):
                return plain(*arguments, **keywords)

        @functools.wraps(function)
        def call(*arguments: object, **keywords: object) -> object:
            if dynamo.is_tracing():
                return dynamo.untraced(call)(*arguments, **keywords)
            if traceable and traced in keywords and callable(keywords[traceable.keyword]):
                traceable.resolve(arguments, keywords)
            if "work" in keywords and isinstance(work := keywords["work"], WorkList):
                return work._call(call, arguments, keywords)
            if under_jit := recording.get():
                return under_jit.note(plain, arguments, keywords)
            arrays: list[object] = []
            try:
                key = summarize(
                    (plain, settings()),
                    arguments,
                    keywords,
                    arrays,
                    None,
                    facts_of,
                    summarize_other,
                )
            except WITHOUT_A_KEY:
                arrays = []
            if not arrays or watchers or shortcuts.is_intercepted():
                return in_full(arguments, keywords)
            if known := _eager.get(key) or _eager.get((key, first_equal_addresses(arrays))):
                shortcut, places = known
                if shortcut.run(arrays):
                    if isinstance(places, int):
                        return arrays[places]
                    return tuple([arrays[i] for i in places]) or None
                return in_full(arguments, keywords)
            returned, seen = watching_runs(functools.partial(in_full, arguments, keywords))
            names_stream = keywords.get("stream") is not None
            if not reads_numbers((*arguments, *keywords.values())) and (
                made := make_shortcut(seen, arrays, as_tuple(returned), names_stream)
            ):
                if follows_addresses(seen[0], arrays):
                    key = key, first_equal_addresses(arrays)
                is_one = not isinstance(returned, tuple | None)
                remember(_eager, key, (made[0], made[1][0]) if is_one else made)
            return returned

        return cast(Callable[_Parameters, _Returned], call)

    return decorate

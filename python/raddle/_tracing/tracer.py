"""Runs a function on stand-ins, and names the user's line if that fails."""

import functools
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import CellType, FunctionType

import numpy as np

from raddle._arguments.traced import Result
from raddle._native import Error
from raddle._tracing import arrays, rules
from raddle._tracing.arrays import Lazy
from raddle._tracing.fingerprints import fingerprint
from raddle._tracing.nodes import BOOL, INT, REAL, Node, as_kind
from raddle._tracing.regions import Reach, Region, write
from raddle._tracing.stand_ins import Scalar, Table, Trace, UnindexableError, current

_MOST_REMEMBERED = 4096
# By a function's fingerprint: its region, with places among the captured arrays as its tables.
_regions: dict[Hashable, tuple[str, list[int], tuple[Reach, ...]]] = {}


@functools.cache
def _arguments(names: tuple[str, ...], signed: str) -> tuple[tuple[Node, ...], tuple[Lazy, ...]]:
    nodes = tuple(
        Node(INT, f"%{name}", signed=name == signed) if name in "bhpj" else Node(REAL, f"%{name}")
        for name in names
    )
    return nodes, tuple(map(arrays.lazy, nodes))


@functools.lru_cache(maxsize=1024)
def _as_result(value: Lazy, kind: str) -> Node:
    return as_kind(arrays.reshape(value, ()).at(), kind)


def _users_line(error: BaseException) -> str:
    """The innermost frame outside the libraries that a traced function calls."""
    libraries = tuple(
        os.path.dirname(sys.modules[name].__file__ or name) + os.sep
        for name in ("raddle", "numpy", "torch")
        if name in sys.modules
    )
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not frame.filename.startswith((*libraries, "<frozen")):
            return f'\n  File "{frame.filename}", line {frame.lineno}\n    {frame.line}'.rstrip()
    return ""


def _definition(function: object) -> str:
    code = getattr(function, "__code__", None)
    return f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""


def _with_stand_ins(value: object, trace: Trace, seen: dict[int, object]) -> object:
    """A copy of a function in which stand-ins replace the arrays of NumPy's that it captures.

    NumPy offers no other way to see `array[index]`.
    """
    if isinstance(value, np.ndarray) and value.ndim and value.dtype.kind in "biufV":
        return trace.stand_in(value)
    if type(value) is tuple:
        return tuple(_with_stand_ins(x, trace, seen) for x in value)
    if isinstance(value, functools.partial):
        parts = (value.func, value.args, tuple(value.keywords.items()))
        function, given, named = _with_stand_ins(parts, trace, seen)  # type: ignore[misc]
        return functools.partial(function, *given, **dict(named))  # type: ignore[has-type]
    if not isinstance(value, FunctionType) or (value.__module__ or "").startswith("raddle."):
        return value
    if id(value) not in seen:
        scope, cells = dict(value.__globals__), tuple(CellType() for _ in value.__closure__ or ())
        copy = seen[id(value)] = FunctionType(value.__code__, scope, value.__name__, None, cells)
        for name in scope.keys() & value.__code__.co_names:
            scope[name] = _with_stand_ins(scope[name], trace, seen)
        for cell, original in zip(cells, value.__closure__ or (), strict=True):
            cell.cell_contents = _with_stand_ins(original.cell_contents, trace, seen)
        copy.__defaults__ = tuple(_with_stand_ins(x, trace, seen) for x in value.__defaults__ or ())
        copy.__kwdefaults__ = value.__kwdefaults__
    return seen[id(value)]


def _call(function: Callable[..., object], own: Trace, arguments: Sequence[Lazy]) -> object:
    stand_ins = [Scalar(own, x) for x in arguments]
    try:
        return own.lower(function(*stand_ins))
    except UnindexableError:
        again = _with_stand_ins(function, own, {})
    return own.lower(again(*stand_ins))  # type: ignore[operator]


def _call_pytorch(
    own: Trace,
    function: Callable[..., object],
    arguments: Sequence[object],
    named: Mapping[str, object],
) -> object:
    # Importing this module imports PyTorch, which a caller may not have.
    from raddle._tracing import pytorch

    return pytorch.call(own, function, arguments, named)


def _watched_call(
    function: Callable[..., object], own: Trace, arguments: Sequence[Lazy], kept: bool
) -> tuple[object, bool, bool]:
    """Also says whether all of the function's work on tensors was traced, and whether the
    gradient that follows from the trace is the function's.
    """
    if not (torch := sys.modules.get("torch")):
        return _call(function, own, arguments), True, True
    from raddle._tracing.pytorch import Watcher

    watcher = Watcher()
    # The trace must not depend on whether the caller wants gradients this time.
    with torch.enable_grad(), watcher:
        own.watcher = watcher
        value = _call(function, own, arguments)
    differentiable = not watcher.met_own_backward()
    if kept:
        own.tables = [watcher.kept(table) for table in own.tables]
    return value, differentiable and not watcher.computed, differentiable


def trace(
    label: str,
    function: object,
    names: tuple[str, ...],
    result: str,
    *,
    wide: bool = False,
    kept: bool = True,
    flex: bool = False,
    device: object = None,
) -> Region:
    """Traces a function of `names`, of which b, h, p and j are integers and the others floats.

    If `wide`, floats are f64. If the region is `kept` for later calls, what the function computes
    from captured tensors is computed again at each. With `flex`, it is a function of
    FlexAttention's: operators mean what they do on tensors, and `p` is never negative. `device` is
    what the stand-ins say that they are on.
    """
    captured: list[object] = []
    key = fingerprint(function, (names, result, wide, flex), captured)
    if known := _regions.get(key):
        return Region(known[0], tuple([_array(captured[place]) for place in known[1]]), known[2])
    if not callable(function):
        raise Error(
            f"{label} must be a function of ({', '.join(names)}), got {type(function).__name__}"
        )
    nodes, arguments = _arguments(names, "" if flex else "p")
    own = Trace(rules.TENSOR_OPERATORS if flex else rules.NUMBER_OPERATORS, device, _call_pytorch)
    token = current.set(own)
    try:
        value, repeats, differentiable = _watched_call(function, own, arguments, kept)
    except (TypeError, IndexError, AttributeError, ValueError, RuntimeError) as error:
        raise Error(
            f"{label} cannot be traced as a function of ({', '.join(names)}): {error}"
            + (_users_line(error) or _definition(function))
        ) from error
    finally:
        current.reset(token)
    if isinstance(value, int | float):
        value = own.remember(arrays.lazy, (value,), {})
    if not isinstance(value, Lazy) or value.shape or (result == BOOL and value.kind != BOOL):
        _check_result(label, value, result, own, _definition(function))
    text, slots, reaches, sensitive = write(_as_result(value, result), nodes, wide)
    tables = tuple([own.tables[slot] for slot in slots])
    if sensitive and not wide and any(map(_holds_doubles, tables)):
        warnings.warn(
            f"{label} reads an array of float64, but compares and subtracts floats in 32 bits",
            stacklevel=3,
        )
    places = {id(_array(x)): place for place, x in enumerate(captured)}
    # Two Tables of one array would be read as one, which the next call's need not be.
    if key and repeats and len(places) == len(captured) and all(id(x) in places for x in tables):
        if len(_regions) >= _MOST_REMEMBERED:
            _regions.clear()
        _regions[key] = text, [places[id(table)] for table in tables], reaches
    return Region(text, tables, reaches, differentiable)


def _array(captured: object) -> object:
    return captured._array if type(captured) is Table else captured


def _holds_doubles(table: object) -> bool:
    if isinstance(table, Result):
        return table._element == "f64"
    return str(getattr(table, "dtype", "")).endswith("float64")


def _check_result(label: str, value: object, result: str, own: Trace, where: str) -> None:
    if not isinstance(value, Lazy):
        got = "None" if value is None else type(value).__name__
        raise Error(f"{label} returned {got}, expected a value{where}")
    if any(n != 1 for n in value.shape):
        rank = max([len(value.shape), *(getattr(table, "ndim", 0) for table in own.tables)])
        raise Error(
            f"{label} returned an array of shape {list(value.shape)}, expected one value: a table "
            f"of {rank} axes needs one index for each, or a reduction{where}"
        )
    if result == BOOL and value.kind != BOOL:
        raise Error(f"{label} must return a boolean, such as a comparison, got {value.kind}{where}")

"""A call on torch tensors that are laid out like an earlier call's goes straight to its function.

All that a call compiles, checks and allocates follows from its arguments' types, shapes and
strides and from its other values. With those as the key, only addresses are left to pass.
"""

import functools
import sys
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, NamedTuple, cast

from raddle import _native, _status
from raddle._arrays import Array

_MOST_SHORTCUTS = 4096
_PLAIN = frozenset((type(None), bool, int, str))


class Run(NamedTuple):
    """What one call passed to the runtime."""

    function: int
    inputs: tuple[Array | int | float, ...]
    outputs: tuple[Array, ...]
    written: tuple[Array, ...]
    scratch_bytes: int
    status: int


runs: ContextVar[list[Run] | None] = ContextVar("runs", default=None)
_shortcuts: dict[Hashable, Callable[[list[Any]], Any]] = {}


def _maker(result: Any, first: Any) -> Callable[[Any], Any]:
    """The quickest way to a new tensor like `result`, from one like `first`."""
    torch, shape, dtype, device = sys.modules["torch"], result.shape, result.dtype, result.device
    if (first.shape, first.stride(), first.dtype) == (shape, result.stride(), dtype):
        return cast(Callable[[Any], Any], torch.empty_like)
    make = functools.partial(torch.empty, *shape, dtype=dtype, device=device)
    return lambda _: make()


def _shortcut(run: Run, tensors: list[Any], returned: Any) -> Callable[[list[Any]], Any] | None:
    torch = sys.modules["torch"]
    results = returned if isinstance(returned, tuple) else () if returned is None else (returned,)
    made = [x for x in results if all(x is not given for given in tensors)]
    places = {id(x): i for i, x in enumerate([*tensors, *made])}
    arrays = [x for x in (*run.inputs, *run.outputs) if isinstance(x, Array)]
    # A copy has no place, and a tensor that the function does not get was read as a number.
    if {id(x.owner) for x in arrays} != places.keys():
        return None
    order = tuple(places[id(x.owner)] for x in arrays)
    recipe = _native.remember(run.function, run.inputs, run.outputs, order)
    written = [i for x in run.written if (i := places[id(x.owner)]) < len(tensors)]
    makers = [_maker(x, tensors[0]) for x in made]
    picks, single = [places[id(x)] for x in results], not isinstance(returned, tuple)
    device, size, status = tensors[0].device, run.scratch_bytes, run.status
    empty, byte = torch.empty, torch.uint8
    stream_of = getattr(torch._C, "_cuda_getCurrentRawStream", None) if status else None
    if status and not stream_of:
        return None

    def call(tensors: list[Any]) -> Any:
        for i in written:
            if not tensors[i].is_inference():
                torch.autograd.graph.increment_version(tensors[i])
        for make in makers:
            tensors.append(make(tensors[0]))
        scratch = empty(size, dtype=byte, device=device) if size else None
        _native.repeat(
            recipe, tensors, stream_of(device.index) if stream_of else 0, scratch, size, status
        )
        return tensors[picks[0]] if single and picks else tuple(tensors[i] for i in picks) or None

    return call


def call_by_shortcut(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> Any:
    """Gives `function(*arguments, **keywords)`, which runs one compiled function."""
    torch = sys.modules.get("torch")
    if torch is None:
        return function(*arguments, **keywords)
    key: list[Any] = [function, _native.settings(), *keywords]
    tensors: list[Any] = []
    places: dict[int, int] = {}
    kinds = torch.Tensor, torch.nn.Parameter
    try:
        for x in (*arguments, *keywords.values()):
            kind = type(x)
            if kind in kinds:
                if (place := places.setdefault(id(x), len(tensors))) < len(tensors):
                    key.append(place)
                    continue
                refused = x.is_neg() or (x.requires_grad and torch.is_grad_enabled())
                key.append((x.dtype, x.shape, x.stride(), x.device, refused))
                tensors.append(x)
            elif kind in _PLAIN:
                key.append((kind, x))
            elif kind is float:
                key.append(x.hex())
            else:
                # Masks and traced functions that read no array have one.
                key.append(x._key)
        shortcut = _shortcuts.get(whole := tuple(key))
    except (AttributeError, RuntimeError, TypeError):
        tensors = []
    if not tensors or keywords.get("stream") is not None:
        return function(*arguments, **keywords)
    if shortcut:
        return shortcut(tensors)

    seen: list[Run] = []
    token = runs.set(seen)
    try:
        returned = function(*arguments, **keywords)
    finally:
        runs.reset(token)
    if (
        len(seen) == 1
        and not _status.checks_every_call()
        and (shortcut := _shortcut(seen[0], tensors, returned))
    ):
        if len(_shortcuts) >= _MOST_SHORTCUTS:
            _shortcuts.clear()
        _shortcuts[whole] = shortcut
    return returned

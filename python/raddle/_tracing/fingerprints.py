"""Tells when a function is sure to trace as it did before, so that a warm call need not run it.

That is so if it has the same code, and all that the code can reach is the same: numbers by their
value, tensors by their type and shape, and other functions in turn. A function that reaches anything
else, such as `self`, has no fingerprint, and is traced at each call.
"""

import builtins
import dis
import functools
import sys
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np

from raddle._arrays import is_torch
from raddle._native import summarize
from raddle._tracing.stand_ins import Table

_LIBRARIES = frozenset(("math", "numpy", "raddle", "raddle.math", "torch", "torch.nn.functional"))
_PURE_BUILTINS = frozenset(
    getattr(builtins, name)
    for name in ["abs", "all", "any", "bool", "divmod", "enumerate", "float", "int", "len", "max", "min", "pow", "range", "round", "sum", "zip"]
)
# With one of these, a run could change what a later run sees, or reach more than its names say.
_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "IMPORT", "DELETE")
_CHANCE = "random"


class _UnknownError(Exception):
    """The function reaches something that could change unseen."""


@functools.lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """The global names that the code reads, or None if it is not pure."""
    names: list[str] = []
    for op in dis.get_instructions(code):
        assigns_outer = op.opname == "STORE_DEREF" and op.argval in code.co_freevars
        if assigns_outer or op.opname.startswith(_EFFECTS) or _CHANCE in code.co_names:
            return None
        if op.opname == "LOAD_GLOBAL":
            names.append(op.argval)
        elif isinstance(op.argval, CodeType):
            if (inner := _globals_of(op.argval)) is None:
                return None
            names += inner
    return tuple(dict.fromkeys(names))


def _tensor_facts(x: np.ndarray) -> Hashable:
    # An attribute that its user has set is state that nothing here watches.
    if x.__dict__:
        raise _UnknownError
    return x.dtype, x.shape


_facts_of: dict[type, Callable[..., Hashable] | None] = {
    # An array of NumPy's can be read unseen, unless it is in a Table. So only that gives it a part.
    Table: lambda table: table._layout
}


def _summarize_other(x: object) -> tuple[Hashable, tuple[object, ...]]:
    if type(x) is FunctionType:
        if x.__module__ in _LIBRARIES:
            return x, ()
        names = _globals_of(x.__code__)
        if names is None or x.__kwdefaults__ or x.__dict__:
            raise _UnknownError
        reached = [cell.cell_contents for cell in x.__closure__ or ()]
        for name in names:
            reached.append(
                x.__globals__[name] if name in x.__globals__ else getattr(builtins, name)
            )
        return x.__code__, (x.__defaults__, *reached)
    if type(x) is ModuleType and x.__name__ in _LIBRARIES:
        return x, ()
    if type(x) is np.ufunc or (
        type(x) in (type, BuiltinFunctionType)
        and (
            x in _PURE_BUILTINS or getattr(x, "__module__", "") in ("math", "torch", "torch._C._nn")
        )
    ):
        return x, ()
    if is_torch(x):
        # This function goes without a fingerprint once.
        torch = sys.modules["torch"]
        _facts_of.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), _tensor_facts))
    raise _UnknownError


def fingerprint(function: object, key: list[Hashable], captured: list[object]) -> Hashable | None:
    """Extends `key` by the function's, and `captured` by the tensors and Tables that it reaches."""
    try:
        return summarize((function,), key, captured, {}, _facts_of, _summarize_other)
    except (_UnknownError, AttributeError, RecursionError, ValueError):
        # The last is for a variable that is not yet set, and the one before for recursion.
        return None

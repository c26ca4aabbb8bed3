"""Tells when a function is sure to trace as it did before, so that a warm call need not run it.

That is so if it has the same code, and all that the code can reach is the same: numbers by their
value, tensors by their type and shape, and other functions in turn. A function that reaches
anything else, such as `self`, has no fingerprint, and is traced at each call.
"""

import builtins
import dis
import functools
import re
import sys
from collections.abc import Callable, Hashable
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType

import numpy as np

from raddle._arguments.arrays import is_torch
from raddle._native import summarize
from raddle._tracing.stand_ins import Table

_LIBRARIES = frozenset(("math", "numpy", "raddle", "raddle.math", "torch", "torch.nn.functional"))
_PURE_BUILTINS = frozenset(
    (
        abs,
        all,
        any,
        bool,
        divmod,
        enumerate,
        float,
        int,
        len,
        list,
        map,
        max,
        min,
        pow,
        range,
        reversed,
        round,
        sum,
        tuple,
        zip,
    )
)
# With these opcodes, a run could change what a later run sees, or reach more than its names say.
_EFFECTS = ("STORE_GLOBAL", "STORE_ATTR", "STORE_SUBSCR", "STORE_SLICE", "IMPORT", "DELETE")
# The functions of `_LIBRARIES` that read or change more than their arguments.
_IMPURE = re.compile(r"check|compile|load|random|stats|get_.*|.*_enabled")


class _UnknownError(Exception):
    """The function reaches something that could change unseen."""


# AttributeError and ValueError come from a global or a captured variable that is not yet set.
NO_FINGERPRINT = _UnknownError, AttributeError, ValueError, RecursionError


@functools.lru_cache(maxsize=4096)
def _globals_of(code: CodeType) -> tuple[str, ...] | None:
    """The global names that the code reads, or None if it is not pure."""
    names: list[str] = []
    for op in dis.get_instructions(code):
        assigns_outer = op.opname == "STORE_DEREF" and op.argval in code.co_freevars
        reads_state = op.opname in ("LOAD_ATTR", "LOAD_METHOD") and _IMPURE.fullmatch(op.argval)
        if assigns_outer or reads_state or op.opname.startswith(_EFFECTS):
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
    # A function could read a NumPy array's contents without the tracer seeing it. So such an array
    # has a fingerprint only inside a Table.
    Table: lambda table: table._layout
}


def summarize_code(x: object, libraries: frozenset[str]) -> tuple[Hashable, tuple[object, ...]]:
    """For `_native.summarize`: a pure function and what it reaches, or one of the `libraries`."""
    if type(x) is ModuleType and x.__name__ in libraries:
        return x, ()
    if type(x) is FunctionType:
        # A decorator copies `__module__`, but the globals are those of the code.
        module = x.__globals__.get("__name__", "")
        if (module in libraries or module.startswith("raddle._")) and not _IMPURE.fullmatch(
            x.__name__
        ):
            return x, ()
        if (names := _globals_of(x.__code__)) is None or x.__kwdefaults__ or x.__dict__:
            raise _UnknownError
        reached, scope = [cell.cell_contents for cell in x.__closure__ or ()], x.__globals__
        for name in names:
            reached.append(scope[name] if name in scope else getattr(builtins, name))
        return x.__code__, (x.__defaults__, *reached)
    if isinstance(x, type | BuiltinFunctionType | np.ufunc):
        module = "numpy" if isinstance(x, np.ufunc) else x.__module__ or ""
        known = module.removesuffix("._C._nn") in libraries and not _IMPURE.fullmatch(x.__name__)
        if x in _PURE_BUILTINS or known:
            return x, ()
    raise _UnknownError


def _summarize_other(x: object) -> tuple[Hashable, tuple[object, ...]]:
    if not callable(x) and is_torch(x):
        # This is the first tensor met. The function gets no fingerprint now, but will next time.
        torch = sys.modules["torch"]
        _facts_of.update(dict.fromkeys((torch.Tensor, torch.nn.Parameter), _tensor_facts))
    return summarize_code(x, _LIBRARIES)


def fingerprint(function: object, head: Hashable, captured: list[object]) -> Hashable | None:
    """A key for `head` and the function. `captured` gets the tensors and Tables that it reaches."""
    try:
        return summarize(head, (function,), {}, captured, None, _facts_of, _summarize_other)
    except NO_FINGERPRINT:
        return None

"""Programs as hashable values, their MLIR text, and the functions compiled from them."""

import os
import re
import threading
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from raddle._ir.types import Type
from raddle._native import Error
from raddle._run.compiling import Source, compile_source
from raddle._run.function import Function
from raddle._run.module import Module
from raddle._run.targets import chosen_multiprocessors, chosen_plans


class Value(NamedTuple):
    name: str
    type: Type
    label: str
    """Its name in error messages."""
    misaligned: bool = False
    """Only a plan is told of that."""


class Op(NamedTuple):
    name: str
    results: tuple[Value, ...]
    operands: tuple[Value, ...] = ()
    groups: tuple[tuple[str, tuple[Value, ...]], ...] = ()
    """Further operands, under their keywords."""
    words: tuple[str, ...] = ()
    """The rest of the op's syntax."""

    def __str__(self) -> str:
        parts = [f"{_names(self.results)} =" if self.results else "", f"raddle.{self.name}"]
        parts.append(_names(self.operands))
        parts += (f"{word}({listed(group)})" for word, group in self.groups)
        parts += self.words
        if self.operands:
            parts += [":", _types(self.operands)]
            parts += ["->", _types(self.results)] if self.results else []
        return " ".join(filter(None, parts))


def _names(values: Iterable[Value]) -> str:
    return ", ".join(value.name for value in values)


def _types(values: Iterable[Value]) -> str:
    return ", ".join(str(value.type) for value in values)


def listed(values: Sequence[Value]) -> str:
    """Such as `%a, %b : f32, i64`."""
    return f"{_names(values)} : {_types(values)}"


class Program(NamedTuple):
    """Everything that a compiled function depends on, so it serves as that function's key."""

    name: str
    inputs: tuple[Value, ...]
    ops: tuple[Op | str, ...]
    outputs: tuple[Value, ...]

    def __str__(self) -> str:
        return function_text(self.name, self.inputs, self.ops, self.outputs)


def _quoted(text: str) -> str:
    """The text as a string literal of MLIR. An ONNX model's names may hold any character."""
    data = text.encode(errors="replace").replace(b"\0", b" ")
    escaped = (chr(c) if 32 <= c < 127 and c not in b'"\\' else f"\\{c:02X}" for c in data)
    return f'"{"".join(escaped)}"'


def _declared(value: Value) -> str:
    flags = ", raddle.strided" * value.type.strided + ", raddle.misaligned" * value.misaligned
    return f"{value.type} {{raddle.name = {_quoted(value.label)}{flags}}}"


def function_text(
    name: str, inputs: Sequence[Value], ops: Sequence[Op | str], outputs: Sequence[Value]
) -> str:
    """A `func.func`. An op of another dialect than `raddle` is given as its text."""
    header = ",".join(f"\n    {value.name}: {_declared(value)}" for value in inputs)
    end = f"return {listed(outputs)}" if outputs else "return"
    body = "".join(f"  {op}\n" for op in (*ops, end))
    results = ", ".join(map(_declared, outputs))
    return f"func.func @{name}({header})\n    -> ({results}) {{\n{body}}}\n"


@contextmanager
def plain_errors() -> Iterator[None]:
    """Drops the op's name from an error, since the caller wrote no MLIR, and sets its code."""
    try:
        yield
    except Error as error:
        error.args = (re.sub(r"^'raddle\.\w+' op ", "", str(error)),)
        if constraint := re.match(r"\((C\d+[a-z]?)\)", str(error)):
            error.code = constraint[1]
        raise


_functions: dict[tuple[Program, str, str | None, int], Function] = {}
_compiling = threading.Lock()
# A child must not inherit a compiler in the middle of its work.
os.register_at_fork(
    before=_compiling.acquire, after_in_parent=_compiling.release, after_in_child=_compiling.release
)


# Models have a few sizes of window each. Tens of variants mean a number that keeps changing.
_MOST_QUIET_VARIANTS = 32
_variants: Counter[tuple[object, ...]] = Counter()


def _count_variant(program: Program, target: str) -> None:
    """Warns once if many programs differ only in the numbers of their masks and functions."""
    ops = tuple(
        op._replace(name=re.sub(r"-?\b(0x\w+|\d+)", "", op.name)) if isinstance(op, Op) else op
        for op in program.ops
    )
    key = program._replace(ops=ops), target
    _variants[key] += 1
    if _variants[key] == _MOST_QUIET_VARIANTS:
        warnings.warn(
            f"Raddle has compiled {program.name} {_MOST_QUIET_VARIANTS} times for masks or "
            "functions that differ only in their numbers, which are compiled in. Keep a number "
            "that changes in an array, such as torch.tensor(x), and read it in a mask.where or "
            "score function; a position that moves can be q_start",
            stacklevel=2,
        )


def function_for(program: Program, target: str, gpu: int | None) -> Function:
    plans = chosen_plans(target)
    key = program, target, plans, chosen_multiprocessors(plans or target, gpu)
    if function := _functions.get(key):
        return function
    with _compiling, plain_errors():
        if key not in _functions:
            _count_variant(program, target)
            info = compile_source(Source(str(program), None, *key[1:]), gpu)
            _functions[key] = Module(info)[program.name]
    return _functions[key]

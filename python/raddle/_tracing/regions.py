"""What a trace gives: the text of a region, and the arrays that it reads."""

import functools
import struct
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from raddle._native import Error
from raddle._tracing.nodes import BOOL, INT, REAL, Node

MOST_OPS = 4096


@dataclass(frozen=True, eq=False)
class Derived:
    """A table that a function computed from the tensors that it captured, as in `2 * slopes`."""

    compute: Callable[[], object]


def current_table(table: object) -> object:
    """The array that a call reads for one of a region's tables."""
    return table.compute() if isinstance(table, Derived) else table


class Reach(NamedTuple):
    """Says that one of the function's arguments is itself the index along an axis of a table."""

    table: int
    axis: int
    argument: str


class Region(NamedTuple):
    """`text` has `{0}`, `{1}` and so on for each table's name, and `{0.type}` for its type."""

    text: str
    tables: tuple[object, ...]
    reaches: tuple[Reach, ...] = ()
    differentiable: bool = True

    def require_gradient(self) -> None:
        if not self.differentiable:
            raise Error(
                "score calls a torch.autograd.Function, whose backward Raddle cannot trace; spell "
                "its gradient with detach(), as in s + (f(s) - s).detach()"
            )

    @property
    def _summary(self) -> tuple[Hashable, tuple[object, ...]]:
        """What is compiled in, and the arrays that are read at each call."""
        return (Region, self.text, self.differentiable), self.tables


class Written(NamedTuple):
    text: str
    slots: tuple[int, ...]
    """The trace's tables that the text reads, in the order of its own numbers."""
    reaches: tuple[Reach, ...]
    sensitive: bool
    """Whether rounding a table's floats could change much: it compares or subtracts two of them."""


def _constant(x: Node, wide: bool) -> str:
    if x.kind != REAL:
        return str(x.number).lower() + (" : i64" if x.kind == INT else "")
    if wide:
        return f"0x{struct.pack('>d', x.number).hex()} : f32"
    with np.errstate(over="ignore"):
        return f"0x{np.array(x.number, '>f4').tobytes().hex().upper()} : f32"


@functools.lru_cache(maxsize=1024)
def write(result: Node, arguments: tuple[Node, ...], wide: bool) -> Written:
    """The region that yields `result`, with each op once. If `wide`, floats are f64."""
    names = {argument: argument.head for argument in arguments}
    ops: dict[str, str] = {}
    slots: dict[int, int] = {}
    reaches: dict[Reach, None] = {}
    waiting = [result]
    while waiting:
        x = waiting[-1]
        if missing := [operand for operand in reversed(x.operands) if operand not in names]:
            waiting += missing
            continue
        if waiting.pop() in names:
            continue
        text = x.head + ", ".join(names[operand] for operand in x.operands) + x.tail
        if x.number is not None:
            text += _constant(x, wide)
        if x.slot is not None:
            table = slots.setdefault(x.slot, len(slots))
            text = text.replace("{.", f"{{{table}.")
            reaches.update(
                (Reach(table, axis, index.head[1:]), None)
                for axis, index in enumerate(x.operands)
                if index in arguments and not x.clamps
            )
        names[x] = ops.setdefault(text, f"%{len(ops)}")
        if len(ops) > MOST_OPS:
            raise Error(f"a traced function may have at most {MOST_OPS} operations")
    sensitive = result.kind == BOOL or any(
        x.head.startswith(("arith.subf", "arith.cmpf"))
        and all(y.slot is not None for y in x.operands)
        for x in names
    )
    header = ", ".join(f"{x.head}: {x.kind}" for x in arguments)
    body = "".join(f"    {name} = {text}\n" for text, name in ops.items())
    end = f"raddle.yield {names[result]} : {result.kind}"
    text = f"{{{{\n  ^bb0({header}):\n{body}    {end}\n  }}}}"
    return Written(
        text.replace(f" {REAL}", " f64") if wide else text, tuple(slots), tuple(reaches), sensitive
    )

"""What the matcher finds, and the call that computes it."""

import json
import math
import struct
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple, Protocol, TypedDict, TypeVar

from raddle import _native
from raddle import mask as masks
from raddle._calls.attention import Options
from raddle._calls.hidden_rows import HiddenRows
from raddle._native import Error
from raddle._raising.sketch import Sketch
from raddle._tracing import BOOL, INT, REAL, Region
from raddle._tracing.nodes import Node, node
from raddle._tracing.regions import write

_Array = TypeVar("_Array")


class Finding(NamedTuple):
    """What became of one softmax, or of one fused attention."""

    name: str
    """Its node, or its line in a program."""
    reason: str | None = None
    """Why Raddle left it, or None if Raddle computes it."""

    def __str__(self) -> str:
        return f"{self.name}: {'taken' if self.reason is None else f'left, since {self.reason}'}"


def find_attention(mlir_text: str | bytes) -> list[Finding]:
    """Says of each softmax in a program whether `compile` raises it to attention, or why not."""
    if not isinstance(mlir_text, str | bytes):
        raise Error(f"mlir_text must be a program's text, got {type(mlir_text).__name__}")
    found = json.loads(_native.find_attention(mlir_text, False))
    return [Finding(x["softmax"], x.get("reason")) for x in found]


class _Heads(TypedDict):
    """q, k or v: an array whose axes, in `order`, are some of heads, then rows and channels."""

    name: str
    order: list[int]
    heads: int


class _Broadcast(TypedDict):
    """An array, with the axis of `[B,Hq,Lq,Lk]` that each of its own is. One may be B and Hq."""

    name: str
    axes: list[int]
    shows: bool
    """For a mask: the value at which it shows a key."""


class _Step(TypedDict, total=False):
    """An op of a region. Its `operands` count the region's arguments, and then its ops."""

    op: str
    operands: list[int]
    type: str
    table: str
    test: str
    value: int
    """A constant. That of a float is its bits as an f64."""


class Found(TypedDict):
    """Values have the names that the sketch gave them."""

    softmax: str
    result: str
    order: list[int]
    """The result's axes, as for q."""
    between: list[str]
    """The values from the first product to the second."""
    q: _Heads
    k: _Heads
    v: _Heads
    type: str
    scale: float
    softcap: float | None
    score: list[_Step]
    bias: _Broadcast | None
    bias_factor: float
    left: int | None
    right: int | None
    arrays: list[_Broadcast]
    predicate: list[_Step]
    hidden_rows: HiddenRows


def match(sketch: Sketch) -> tuple[list[Found], dict[str, str]]:
    """Each attention, and the reason for each other softmax."""
    found = json.loads(_native.find_attention(sketch.text(), True))
    left = {x["softmax"]: x["reason"] for x in found if "reason" in x}
    attentions: list[Found] = []
    # Where one's result is another's scores, the second would need the first's probabilities.
    spent: set[str] = set()
    for x in found:
        if "reason" in x:
            continue
        if not spent.isdisjoint(inputs_of(x)):
            left[x["softmax"]] = "its first product is the second of another attention"
        else:
            attentions.append(x)
            spent |= {*x["between"]} - {x["result"], ""}
    return attentions, left


def tables_of(found: Found) -> list[str]:
    """The values that its mask and its score function look up."""
    return [step["table"] for step in (*found["score"], *found["predicate"]) if "table" in step]


def inputs_of(found: Found) -> list[str]:
    arrays = found["q"], found["k"], found["v"], found["bias"], *found["arrays"]
    return list(dict.fromkeys([*(x["name"] for x in arrays if x), *tables_of(found)]))


def _region(steps: Sequence[_Step], table_of: Callable[[str], object], wide: bool) -> Region:
    arguments = tuple(Node(INT, f"%{name}") for name in "bhpj")
    is_score = steps[-2].get("type") != BOOL
    nodes = [Node(REAL, "%s")] * is_score + [*arguments]
    given = tuple(nodes)
    tables: dict[str, int] = {}
    for step in steps[:-1]:
        op, operands = step["op"], [nodes[i] for i in step["operands"]]
        kind = REAL if step["type"] == "f64" else step["type"]
        if "value" in step:
            (number,) = struct.unpack("d", struct.pack("q", step["value"]))
            made = node(
                number if kind == REAL else step["value"] if kind == INT else bool(step["value"])
            )
        elif "table" in step:
            slot = tables.setdefault(step["table"], len(tables))
            tail = f"] : {{.type}} -> {kind}"
            made = Node(kind, "raddle.lookup {.name}[", operands, tail, slot=slot, clamps=True)
        elif "test" in step:
            made = Node(kind, f"{op} {step['test']}, ", operands, f" : {operands[0].kind}")
        else:
            tail = {"raddle.mod": "", "arith.sitofp": f" : {INT} to {REAL}"}.get(op, f" : {kind}")
            made = Node(kind, f"{op} ", operands, tail)
        nodes.append(made)
    written = write(nodes[steps[-1]["operands"][0]], given, wide)
    return Region(written.text, tuple(table_of([*tables][slot]) for slot in written.slots))


class Library(Protocol[_Array]):
    """What a call needs of the library whose arrays it has."""

    def shape(self, x: _Array) -> Sequence[int]: ...
    def permute(self, x: _Array, order: Sequence[int]) -> _Array: ...
    def reshape(self, x: _Array, shape: Sequence[int]) -> _Array: ...
    def times(self, x: _Array, factor: float) -> _Array:
        """In f32 at least."""

    def operand(self, x: _Array) -> _Array:
        """q, k or v, in the type that attention takes, and with adjacent channels."""

    def table(self, x: _Array) -> object:
        """An array that a mask, a bias or a score function reads, with at least one axis."""

    def attend(
        self, q: _Array, k: _Array, v: _Array, options: Options, hidden_rows: HiddenRows
    ) -> _Array: ...


class Call(Generic[_Array]):
    def __init__(
        self, found: Found, library: Library[_Array], values: Mapping[str, _Array]
    ) -> None:
        self._found, self._library, self._values = found, library, values

    def _heads(self, array: _Heads) -> _Array:
        library = self._library
        x = library.permute(self._values[array["name"]], array["order"])
        *outer, rows, channels = library.shape(x)
        if len(outer) != 2 or outer[1] != array["heads"]:
            x = library.reshape(
                x, (math.prod(outer) // array["heads"], array["heads"], rows, channels)
            )
        return library.operand(x)

    def _broadcast(self, array: _Broadcast, factor: float = 1) -> object:
        x, shape = self._values[array["name"]], [1] * 4
        for axis, size in zip(array["axes"], self._library.shape(x), strict=True):
            shape[axis] = size
        heads = self._found["q"]["heads"]
        if array["axes"][0] == 1 and shape[1] != 1:
            shape[:2] = shape[1] // heads, heads
        x = x if factor == 1 else self._library.times(x, factor)
        return self._library.table(self._library.reshape(x, shape))

    def _options(self, wide: bool) -> Options:
        found, parts = self._found, []

        def table(name: str) -> object:
            return self._library.table(self._values[name])

        if found["left"] is not None or found["right"] is not None:
            parts.append(masks.band(found["left"], found["right"]))
        for array in found["arrays"]:
            own = masks.array(self._broadcast(array))  # type: ignore[arg-type]
            parts.append(own if array["shows"] else ~own)
        if found["predicate"]:
            region = _region(found["predicate"], table, wide=False)
            parts.append(masks.Mask("where(...)", f"where {region.text}", (), region.tables))
        while len(parts) > 1:
            parts[-2:] = [parts[-2] & parts[-1]]
        return {
            "mask": parts[0] if parts else None,
            "scale": float(found["scale"]),
            "softcap": found["softcap"] and float(found["softcap"]),
            "score": _region(found["score"], table, wide) if found["score"] else None,
            "bias": found["bias"] and self._broadcast(found["bias"], found["bias_factor"]),  # type: ignore[typeddict-item]
            "q_start": 0,
        }

    def run(self, heads: Sequence[int]) -> _Array:
        """`heads` has the result's sizes but for its queries and channels; one may be -1."""
        found, library = self._found, self._library
        q, k, v = (self._heads(array) for array in (found["q"], found["k"], found["v"]))
        out = library.attend(
            q, k, v, self._options(wide=found["type"] == "f64"), found["hidden_rows"]
        )
        batch, count, *matrix = library.shape(out)
        outer = [batch * count // -math.prod(heads) if n == -1 else n for n in heads]
        order = found["order"]
        return library.permute(
            library.reshape(out, (*outer, *matrix)),
            [order.index(axis) for axis in range(len(order))],
        )

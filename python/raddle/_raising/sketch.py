"""A graph's array ops as linalg, for the matcher alone: the text is never compiled.

A value that is not understood is an argument. Each value has a name as its location, which is
empty if the front end has no array for it.
"""

import itertools
import math
import struct
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

from raddle._ir.types import FLOATS

_BITS = {"i1": 1, "i8": 8, "i16": 16, "i32": 32, "i64": 64, "f16": 16, "bf16": 16, "f32": 32}
_BITS["f64"] = 64
_TESTS = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole", "gt": "ogt", "ge": "oge"}
# Each op's spelling for floats, and for integers.
_OPS = {
    "add": ("arith.addf", "arith.addi"),
    "sub": ("arith.subf", "arith.subi"),
    "mul": ("arith.mulf", "arith.muli"),
    "div": ("arith.divf", "arith.divsi"),
    "floordiv": ("", "arith.floordivsi"),
    "min": ("arith.minimumf", "arith.minsi"),
    "max": ("arith.maximumf", "arith.maxsi"),
    "and": ("", "arith.andi"),
    "or": ("", "arith.ori"),
    "xor": ("", "arith.xori"),
    "abs": ("math.absf", "math.absi"),
    "neg": ("arith.negf", ""),
} | {
    name: (f"math.{name}", "")
    for name in ["erf", "exp", "exp2", "floor", "log", "rsqrt", "sqrt", "tanh"]
}


class UnknownError(Exception):
    """The op has no sketch, so its result is to be an argument."""


class Dynamic(NamedTuple):
    """A size that is known only at a call. `sample` is its value if each symbol is a large prime of
    its own, so that products of sizes are equal when their samples are.
    """

    sample: int


Shape: TypeAlias = tuple[int | Dynamic, ...]


def primes() -> Iterable[int]:
    return (n for n in itertools.count(100_003) if all(n % d for d in range(2, math.isqrt(n) + 1)))


def _sample(sizes: Iterable[int | Dynamic]) -> int:
    return math.prod(n.sample if isinstance(n, Dynamic) else n for n in sizes)


def product(sizes: Sequence[int | Dynamic]) -> int | Dynamic:
    return Dynamic(_sample(sizes)) if Dynamic in map(type, sizes) else _sample(sizes)


@dataclass(frozen=True, eq=False)
class Array:
    text: str
    shape: Shape
    element: str

    @property
    def type(self) -> str:
        sizes = ["?" if isinstance(n, Dynamic) else str(n) for n in self.shape]
        return f"tensor<{'x'.join([*sizes, self.element])}>"


class Scalar(NamedTuple):
    """An integer that is known only at a call."""

    text: str


class Index(NamedTuple):
    """An element's index along an axis."""

    axis: int


class Apply(NamedTuple):
    """An op, a comparison, "where" or "cast", on operands that are first converted to `element`."""

    op: str
    element: str
    operands: Sequence["Expression"]


class Gather(NamedTuple):
    table: Array
    indices: Sequence["Expression"]


Expression: TypeAlias = Array | Scalar | Index | Apply | Gather | bool | int | float


def arithmetic(op: str, element: str, *operands: Expression) -> Apply:
    """Libraries compute on 16-bit floats in f32, and round the result."""
    return Apply(op, "f32" if element in ("f16", "bf16") else element, operands)


def negation(x: Expression) -> Apply:
    return Apply("xor", "i1", (x, True))


def remainder(element: str, x: Expression, y: Expression) -> Apply:
    """It has the divisor's sign."""
    return Apply(
        "sub", element, (x, Apply("mul", element, (Apply("floordiv", element, (x, y)), y)))
    )


def _map(loops: int, indices: Iterable[int | None]) -> str:
    results = ", ".join("0" if i is None else f"d{i}" for i in indices)
    return f"affine_map<({', '.join(f'd{i}' for i in range(loops))}) -> ({results})>"


def _broadcast(own: Shape, shape: Shape, loops: Sequence[int]) -> list[int | None]:
    """The loops of an operand's axes, which line up with the last of `shape`."""
    first = len(shape) - len(own)
    indices: list[int | None] = []
    for size, wanted, loop in zip(own, shape[first:], loops[first:], strict=False):
        # Two symbols that meet here are equal, though a front end may not know it.
        if isinstance(size, int) and isinstance(wanted, int) and size not in (1, wanted):
            raise UnknownError
        indices.append(None if size == 1 and wanted != 1 else loop)
    if first < 0:
        raise UnknownError
    return indices


class _Body:
    """The scalar ops of one `linalg.generic`."""

    def __init__(self) -> None:
        self.ops: list[str] = []
        self.inputs: dict[Array, str] = {}

    def add(self, op: str) -> str:
        self.ops.append(f"%t{len(self.ops)} = {op}")
        return f"%t{len(self.ops) - 1}"

    def convert(self, x: str, given: str, wanted: str) -> str:
        if given == wanted:
            return x
        if wanted == "i1":
            test = "cmpf une" if given in FLOATS else "cmpi ne"
            return self.add(f"arith.{test}, {x}, {self.write(0, given)} : {given}")
        if {given, wanted} == {"f16", "bf16"}:
            return self.convert(self.convert(x, given, "f32"), "f32", wanted)
        widens, sign = _BITS[given] < _BITS[wanted], "u" if given == "i1" else "s"
        if given in FLOATS:
            op = "fptosi" if wanted not in FLOATS else "extf" if widens else "truncf"
        else:
            op = f"{sign}itofp" if wanted in FLOATS else f"ext{sign}i" if widens else "trunci"
        return self.add(f"arith.{op} {x} : {given} to {wanted}")

    def apply(self, x: Apply) -> tuple[str, str]:
        op, element, operands = x
        if op == "cast":
            return self.write(operands[0], element), element
        if op == "where":
            parts = [self.write(operands[0], "i1"), *(self.write(y, element) for y in operands[1:])]
            return self.add(f"arith.select {', '.join(parts)} : {element}"), element
        if op in _TESTS:
            # A boolean is 0 or 1, where an `i1` would be 0 or -1.
            element = "i32" if element == "i1" else element
            signed = op if op in ("eq", "ne") else f"s{op}"
            test = f"cmpf {_TESTS[op]}" if element in FLOATS else f"cmpi {signed}"
            sides = ", ".join(self.write(y, element) for y in operands)
            return self.add(f"arith.{test}, {sides} : {element}"), "i1"
        if op == "neg" and element not in FLOATS:
            op, operands = "sub", (0, *operands)
        if element == "i1":
            op = {"add": "or", "max": "or", "mul": "and", "min": "and"}.get(op, op)
        if not (name := _OPS[op][element not in FLOATS]):
            raise UnknownError
        return self.add(
            f"{name} {', '.join(self.write(y, element) for y in operands)} : {element}"
        ), element

    def write(self, x: Expression, element: str) -> str:
        if isinstance(x, Array):
            value, own = self.inputs.setdefault(x, f"%in{len(self.inputs)}"), x.element
        elif isinstance(x, Scalar):
            value, own = x.text, "i64"
        elif isinstance(x, Index):
            index = self.add(f"linalg.index {x.axis} : index")
            value, own = self.add(f"arith.index_cast {index} : index to i64"), "i64"
        elif isinstance(x, Apply):
            value, own = self.apply(x)
        elif isinstance(x, Gather):
            at = [
                self.add(f"arith.index_cast {self.write(i, 'i64')} : i64 to index")
                for i in x.indices
            ]
            value = self.add(f"tensor.extract {x.table.text}[{', '.join(at)}] : {x.table.type}")
            own = x.table.element
        elif element == "i1":
            return self.add(f"arith.constant {str(bool(x)).lower()}")
        elif element in FLOATS or isinstance(x, float):
            value, own = self.add(f"arith.constant 0x{struct.pack('>d', x).hex()} : f64"), "f64"
        elif -(2**63) <= x < 2**63:
            value, own = self.add(f"arith.constant {int(x)} : i64"), "i64"
        else:
            raise UnknownError
        return self.convert(value, own, element)


class Sketch:
    """A name is a number, or None for a value that the front end has no array for."""

    def __init__(self) -> None:
        self._arguments: list[str] = []
        self._ops: list[str] = []
        self._sizes: dict[Dynamic, str] = {}
        self._results: dict[Array, None] = {}

    @staticmethod
    def _location(name: int | None) -> str:
        return f'loc("{"" if name is None else name}")'

    def _argument(self, name: int | None, kind: str) -> str:
        text = f"%a{len(self._arguments)}"
        self._arguments.append(f"{text}: {kind} {self._location(name)}")
        return text

    def _size(self, size: int | Dynamic) -> str:
        if isinstance(size, Dynamic) and size not in self._sizes:
            self._sizes[size] = self._argument(None, "index")
        return self._sizes[size] if isinstance(size, Dynamic) else str(size)

    def _add(self, name: int | None, shape: Shape, element: str, op: str) -> Array:
        """`op` has TYPE in the place of its result's."""
        made = Array(f"%{len(self._ops)}", shape, element)
        self._ops.append(f"{made.text} = {op.replace('TYPE', made.type)} {self._location(name)}")
        return made

    def _empty(self, shape: Shape, element: str) -> Array:
        sizes = ", ".join(self._size(n) for n in shape if isinstance(n, Dynamic))
        return self._add(None, shape, element, f"tensor.empty({sizes}) : TYPE")

    def _generic(
        self,
        name: int | None,
        body: _Body,
        result: str,
        indices: Sequence[Sequence[int | None]],
        out: Array,
        sums: int = 0,
    ) -> Array:
        """The last `sums` loops are reductions."""
        rank = len(out.shape)
        maps = ", ".join(_map(rank + sums, own) for own in (*indices, range(rank)))
        kinds = ", ".join(['"parallel"'] * rank + ['"reduction"'] * sums)
        given = (
            f"{', '.join(x.text for x in body.inputs)} : {', '.join(x.type for x in body.inputs)}"
        )
        arguments = [f"{text}: {x.element}" for x, text in body.inputs.items()]
        return self._add(
            name,
            out.shape,
            out.element,
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"{f'ins({given})' if body.inputs else ''} outs({out.text} : TYPE) {{\n"
            f"^bb0({', '.join([*arguments, f'%out: {out.element}'])}):\n"
            + "".join(f"{op}\n" for op in body.ops)
            + f"linalg.yield {result} : {out.element}\n}} -> TYPE",
        )

    def argument(self, name: int | None, shape: Shape, element: str) -> Array:
        return Array(self._argument(name, Array("", shape, element).type), shape, element)

    def scalar(self, name: int) -> Scalar:
        return Scalar(self._argument(name, "i64"))

    def keep(self, x: Array) -> None:
        """Says that something outside the sketch uses `x`."""
        self._results[x] = None

    def compute(self, name: int | None, shape: Shape, element: str, value: Expression) -> Array:
        """The arrays in `value` broadcast from the right."""
        body = _Body()
        result = body.write(value, element)
        indices = [_broadcast(x.shape, shape, range(len(shape))) for x in body.inputs]
        return self._generic(name, body, result, indices, self._empty(shape, element))

    def transpose(self, name: int | None, x: Array, order: Sequence[int]) -> Array:
        body = _Body()
        out = self._empty(tuple(x.shape[axis] for axis in order), x.element)
        indices = [order.index(axis) for axis in range(len(order))]
        return self._generic(name, body, body.write(x, x.element), [indices], out)

    def reshape(self, name: int | None, x: Array, shape: Shape) -> Array:
        """Joins the fewest axes that it must, and cuts them again."""
        if _sample(x.shape) != _sample(shape) or _sample(shape) == 0:
            raise UnknownError
        ends = [(0, 0)]
        for i, j in itertools.product(range(1, len(x.shape)), range(1, len(shape))):
            if i > ends[-1][0] and j > ends[-1][1] and _sample(x.shape[:i]) == _sample(shape[:j]):
                ends.append((i, j))
        if x.shape and shape:
            ends.append((len(x.shape), len(shape)))
        joined, cut = (
            [list(range(a[side], b[side])) for a, b in itertools.pairwise(ends)] for side in (0, 1)
        )
        flat = tuple(product([x.shape[axis] for axis in group]) for group in joined)
        if flat != tuple(product([shape[axis] for axis in group]) for group in cut):
            raise UnknownError
        if flat != x.shape:
            op = f"tensor.collapse_shape {x.text} {joined} : {x.type} into TYPE"
            x = self._add(None, flat, x.element, op)
        if flat != shape:
            sizes = ", ".join(map(self._size, shape))
            op = f"tensor.expand_shape {x.text} {cut} output_shape [{sizes}] : {x.type} into TYPE"
            x = self._add(None, shape, x.element, op)
        return self.compute(name, shape, x.element, x)

    def slice(
        self, name: int | None, x: Array, shape: Shape, starts: Sequence[int], steps: Sequence[int]
    ) -> Array:
        if shape == x.shape and not any(starts) and set(steps) == {1}:
            return self.compute(name, shape, x.element, x)
        sizes = ", ".join(map(self._size, shape))
        window = f"{list(starts)} [{sizes}] {list(steps)}"
        op = f"tensor.extract_slice {x.text}{window} : {x.type} to TYPE"
        return self._add(name, shape, x.element, op)

    def einsum(
        self, name: int | None, shape: Shape, element: str, equation: str, a: Array, b: Array
    ) -> Array:
        """A product that sums along one axis."""
        given, arrow, out = equation.replace(" ", "").partition("->")
        words = given.split(",")
        if not arrow or len(words) != 2 or element not in FLOATS:
            raise UnknownError
        # Digits stand for the axes of an ellipsis, counted from its end.
        *words, out = (
            word.replace(
                "...", "9876543210"[7 + len(word) - rank :] if rank > len(word) - 3 else ""
            )
            for word, rank in zip((*words, out), map(len, (a.shape, b.shape, shape)), strict=True)
        )
        summed = set("".join(words)) - set(out)
        if len(summed) != 1 or any(
            len({*word}) != len(x.shape) or len(word) != len(x.shape) or not summed <= {*word}
            for word, x in zip(words, (a, b), strict=True)
        ):
            raise UnknownError
        loops = out + summed.pop()
        sizes = (*shape, a.shape[words[0].index(loops[-1])])
        indices = []
        for word, x in zip(words, (a, b), strict=True):
            own = [loops.index(letter) for letter in word]
            indices.append(_broadcast(x.shape, tuple(sizes[loop] for loop in own), own))
        body = _Body()
        b = self.compute(None, b.shape, b.element, b) if a is b else b
        term = body.write(Apply("mul", element, (a, b)), element)
        total = body.add(f"arith.addf %out, {term} : {element}")
        return self._generic(name, body, total, indices, self.compute(None, shape, element, 0), 1)

    def matmul(self, name: int | None, shape: Shape, element: str, a: Array, b: Array) -> Array:
        if min(len(a.shape), len(b.shape)) < 2:
            raise UnknownError
        return self.einsum(name, shape, element, "...ik,...kj->...ij", a, b)

    def softmax(self, name: int | None, x: Array, axis: int) -> Array:
        if x.element not in FLOATS or not x.shape:
            raise UnknownError
        out = self._empty(x.shape, x.element).text
        axis %= len(x.shape)
        op = f"linalg.softmax dimension({axis}) ins({x.text} : TYPE) outs({out} : TYPE) -> TYPE"
        return self._add(name, x.shape, x.element, op)

    def _reduce(
        self,
        name: int | None,
        shape: Shape,
        x: Array,
        axis: int,
        op: str,
        element: str,
        first: float,
    ) -> Array:
        body, last = _Body(), len(x.shape) - 1
        axis %= len(x.shape)
        total = body.add(f"{op} %out, {body.write(x, element)} : {element}")
        start = self.compute(None, x.shape[:axis] + x.shape[axis + 1 :], element, first)
        indices = [*range(axis), last, *range(axis, last)]
        return self.reshape(name, self._generic(None, body, total, [indices], start, 1), shape)

    def any(self, name: int | None, shape: Shape, x: Array, axis: int) -> Array:
        """`shape` may keep that axis, with a size of 1."""
        return self._reduce(name, shape, x, axis, "arith.ori", "i1", False)

    def greatest(self, name: int | None, shape: Shape, x: Array, axis: int) -> Array:
        if x.element not in FLOATS or not x.shape:
            raise UnknownError
        return self._reduce(name, shape, x, axis, "arith.maximumf", x.element, -math.inf)

    def without_nan(self, name: int | None, x: Array) -> Array:
        """After a softmax, it gives 0 for a row that is all -inf."""
        value = Apply("where", x.element, (Apply("ne", x.element, (x, x)), 0, x))
        return self.compute(name, x.shape, x.element, value)

    def text(self) -> str:
        types = ", ".join(x.type for x in self._results)
        returned = f"{', '.join(x.text for x in self._results)} : {types}" if types else ""
        head = f"func.func @sketch({', '.join(self._arguments)}) -> ({types}) {{"
        return "\n".join([head, *self._ops, f"return {returned}", "}"])

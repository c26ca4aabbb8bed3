"""The ops of one graph, on tensors whose sizes may be the model's symbols."""

from collections.abc import Sequence
from typing import NamedTuple

from raddle._arguments.views import FOUR_BITS
from raddle._ir.program import Op, Value, listed
from raddle._ir.types import Type
from raddle._native import Error


class Symbol(NamedTuple):
    """A size that is read at each call: that of an axis of an input."""

    input: str
    axis: int
    name: str = ""
    """The model's name for it, if it has one."""


Size = int | Symbol | None


def declared_equal(a: Size, b: Size) -> bool:
    if isinstance(a, Symbol) and isinstance(b, Symbol) and a.name:
        return a.name == b.name
    return a is not None and a == b


class NeedsSizeError(Error):
    def __init__(self, what: str, symbol: Symbol | None) -> None:
        super().__init__(f"{what} must be a number in the model, and not a symbol")
        self.symbol = symbol


def static(what: str, size: Size) -> int:
    if not isinstance(size, int):
        raise NeedsSizeError(what, size)
    return size


class Tensor(NamedTuple):
    name: str
    shape: tuple[Size, ...]
    element: str
    cache: bool = False

    @property
    def type(self) -> Type:
        sizes = tuple(n if isinstance(n, int) else None for n in self.shape)
        return Type(self.element, sizes, (None, None, None) if self.cache else ())

    def value(self, label: str = "") -> Value:
        return Value(self.name, self.type, label)

    def __str__(self) -> str:
        return f"{self.name} : {self.type}"


class Writer:
    def __init__(self) -> None:
        self.ops: list[Op | str] = []

    def add(self, text: str) -> str:
        """Adds an op with one result from its text, and returns that result's name."""
        name = f"%{len(self.ops)}"
        self.ops.append(f"{name} = {text}")
        return name

    def op(
        self,
        name: str,
        operands: Sequence[Tensor],
        results: Sequence[tuple[Sequence[Size], str]],
        *words: str,
        **groups: Tensor | list[Tensor] | None,
    ) -> list[Tensor]:
        """Adds an op of the `raddle` dialect. `results` has the shape and the element of each."""
        made = [
            Tensor(f"%{name}_{len(self.ops)}_{i}", tuple(shape), element)
            for i, (shape, element) in enumerate(results)
        ]
        given = tuple(
            (word, _values(x if isinstance(x, list) else [x])) for word, x in groups.items() if x
        )
        self.ops.append(Op(name, _values(made), _values(operands), given, words))
        return made

    def quantized(
        self,
        format: str,
        codes: Tensor,
        element: str,
        block: Sequence[int] = (),
        **numbers: Tensor | float | None,
    ) -> Tensor:
        """The values of `codes`. `numbers` are the scales, and any zeros and factor."""
        *shape, last = codes.shape
        shape.append(2 * static("a row's bytes", last) if format in FOUR_BITS else last)
        words = [
            f"{name}({x if isinstance(x, Tensor) else self.real(x, 'f32') + ' : f32'})"
            for name, x in numbers.items()
            if x is not None
        ]
        words += [f"block({list(block)})"] if block else []
        view = Tensor(f"%view{len(self.ops)}", tuple(shape), element, codes.cache)
        self.ops.append(Op(f"quantized {format}", _values([view]), _values([codes]), (), (*words,)))
        return view

    def tensor(self, text: str, shape: Sequence[Size], element: str, joint: str = "->") -> Tensor:
        """`text` is all of an op but the type of its result."""
        result = Tensor("", tuple(shape), element)
        return result._replace(name=self.add(f"{text} {joint} {result.type}"))

    def real(self, number: float, element: str) -> str:
        if not abs(number) < 1e38:
            raise Error(f"an attribute is {number}, expected a finite f32")
        return self.add(f"arith.constant {number:.17e} : {element}")

    def index(self, x: Tensor, axis: int) -> str:
        return self.add(
            f"tensor.dim {x.name}, {self.add(f'arith.constant {axis} : index')} : {x.type}"
        )

    def size(self, x: Tensor, axis: int) -> str:
        """The size of an axis, as an i64."""
        return self.add(f"arith.index_cast {self.index(x, axis)} : index to i64")

    def empty(self, axes: Sequence[tuple[Tensor, int]], element: str) -> Tensor:
        """A new tensor, each of whose sizes is that of one axis of another tensor."""
        sizes = ", ".join(
            self.index(x, axis) for x, axis in axes if not isinstance(x.shape[axis], int)
        )
        return self.tensor(
            f"tensor.empty({sizes})", [x.shape[axis] for x, axis in axes], element, ":"
        )

    def map(self, inputs: Sequence[tuple[Tensor, str]], out: Tensor, *body: str) -> Tensor:
        """Each input comes with its indices, of `a`, `b`...; `body` gives %r from %x0, %x1..."""
        loops = ", ".join("abcde"[: len(out.shape)])
        maps = ", ".join(
            f"affine_map<({loops}) -> ({at})>" for at in [*(at for _, at in inputs), loops]
        )
        kinds = ", ".join(['"parallel"'] * len(out.shape))
        values = _values([x for x, _ in inputs])
        given = f"ins({listed(values)}) " if values else ""
        names = "".join(f"%x{i}: {x.element}, " for i, (x, _) in enumerate(inputs))
        steps = "".join(f"    {line}\n" for line in (*body, f"linalg.yield %r : {out.element}"))
        text = (
            f"linalg.generic {{indexing_maps = [{maps}], iterator_types = [{kinds}]}} "
            f"{given}outs({out}) {{\n  ^bb0({names}%unused: {out.element}):\n{steps}  }}"
        )
        return self.tensor(text, out.shape, out.element)

    def fill(self, value: str, out: Tensor) -> Tensor:
        return self.tensor(
            f"linalg.fill ins({value} : {out.element}) outs({out})", out.shape, out.element
        )

    def expand(self, x: Tensor, axis: int, sizes: Sequence[int | tuple[Tensor, int]]) -> Tensor:
        """Cuts one axis into those of `sizes`."""
        every = [
            *((x, i) for i in range(axis)),
            *sizes,
            *((x, i) for i in range(axis + 1, len(x.shape))),
        ]
        shape = [n if isinstance(n, int) else n[0].shape[n[1]] for n in every]
        given = [
            str(known) if isinstance(known, int) or isinstance(n, int) else self.index(*n)
            for n, known in zip(every, shape, strict=True)
        ]
        text = (
            f"tensor.expand_shape {x.name} {_groups(len(shape), axis, len(sizes))} output_shape "
            f"[{', '.join(given)}] : {x.type}"
        )
        return self.tensor(text, shape, x.element, "into")

    def collapse(self, x: Tensor, axis: int) -> Tensor:
        """Joins an axis and the next."""
        a, b = x.shape[axis : axis + 2]
        shape = (
            *x.shape[:axis],
            a * b if isinstance(a, int) and isinstance(b, int) else None,
            *x.shape[axis + 2 :],
        )
        return self.tensor(
            f"tensor.collapse_shape {x.name} {_groups(len(x.shape), axis, 2)} : {x.type}",
            shape,
            x.element,
            "into",
        )

    def reshaped(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        if x.shape == shape:
            return x
        while len(x.shape) > 1:
            x = self.collapse(x, 0)
        return self.expand(x, 0, shape)

    def cast(self, x: Tensor, shape: Sequence[Size]) -> Tensor:
        return (
            x
            if x._replace(shape=tuple(shape)).type == x.type
            else self.tensor(f"tensor.cast {x}", shape, x.element, "to")
        )

    def swap_heads(self, x: Tensor) -> Tensor:
        """Turns `[B,S,H,D]` into `[B,H,S,D]`, or back."""
        out = self.empty([(x, axis) for axis in (0, 2, 1, 3)], x.element)
        return out._replace(
            name=self.add(f"linalg.transpose ins({x}) outs({out}) permutation = [0, 2, 1, 3]")
        )

    def columns(self, x: Tensor, first: int, count: int) -> Tensor:
        """`x[:, :, first : first + count]`."""
        sizes = [
            str(n) if isinstance(n, int) else self.index(x, i) for i, n in enumerate(x.shape[:2])
        ]
        text = (
            f"tensor.extract_slice {x.name}[0, 0, {first}] [{', '.join(sizes)}, {count}] "
            f"[1, 1, 1] : {x.type}"
        )
        return self.tensor(text, (*x.shape[:2], count), x.element, "to")

    def leading(self, x: Tensor, like: Tensor, axis: int) -> Tensor:
        """`x[..., : like.shape[axis]]`."""
        if declared_equal(x.shape[-1], like.shape[axis]):
            return x
        axes = [*((x, i) for i in range(len(x.shape) - 1)), (like, axis)]
        shape = [y.shape[i] for y, i in axes]
        sizes = [
            str(n) if isinstance(n, int) else self.index(*at)
            for n, at in zip(shape, axes, strict=True)
        ]
        text = (
            f"tensor.extract_slice {x.name}{[0] * len(axes)} [{', '.join(sizes)}] "
            f"{[1] * len(axes)} : {x.type}"
        )
        return self.tensor(text, shape, x.element, "to")

    def split_heads(self, what: str, x: Tensor, heads: int) -> Tensor:
        """`[B,S,H*D]` as `[B,H,S,D]`."""
        width = static(f"the last size of {what}", x.shape[-1])
        if len(x.shape) != 3 or heads < 1 or width % heads:
            raise Error(f"{what} must have 3 axes, the last a multiple of its {heads} heads")
        return self.swap_heads(self.expand(x, 2, (heads, width // heads)))

    def join_heads(self, x: Tensor) -> Tensor:
        return self.collapse(self.swap_heads(x), 2)


def _values(tensors: Sequence[Tensor]) -> tuple[Value, ...]:
    return tuple(x.value() for x in tensors)


def _groups(rank: int, first: int, count: int) -> list[list[int]]:
    return [
        *([i] for i in range(first)),
        list(range(first, first + count)),
        *([i] for i in range(first + count, rank)),
    ]

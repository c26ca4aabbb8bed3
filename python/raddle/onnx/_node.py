"""One node of a model, as an importer sees it."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import numpy.typing as npt
import onnx

from raddle._native import Error
from raddle.onnx._writer import Size, Symbol, Tensor, Writer

Array = npt.NDArray[np.generic]
Feeds = Mapping[str, Array]
CODES = {
    onnx.TensorProto.INT8: "i8",
    onnx.TensorProto.UINT8: "ui8",
    onnx.TensorProto.FLOAT8E4M3FN: "f8E4M3FN",
    # ONNX names it from release 1.19 on.
    24: "f8E8M0FNU",
}
_Attributes = TypeVar("_Attributes", bound=NamedTuple)


def size_in(feeds: Feeds, size: Size) -> int:
    if size is None:
        raise Error("a present's size must follow from the sizes of the model's inputs")
    return feeds[size.input].shape[size.axis] if isinstance(size, Symbol) else size


class Present(NamedTuple):
    """An output that the caller provides, as a cache, since no input has its length."""

    tensor: Tensor
    shape: Callable[[Feeds], tuple[int, ...]]


class Conversion(NamedTuple):
    """An argument that the host makes from one of the model's arrays, in a layout of Raddle's."""

    tensor: Tensor
    source: str
    declared: Tensor
    """The source, as the model has it."""
    convert: Callable[[Array], Array]


@dataclass
class Context:
    """What the nodes of one model share."""

    opset: int
    values: dict[str, Tensor]
    writer: Writer = field(default_factory=Writer)
    presents: dict[str, Present] = field(default_factory=dict)
    conversions: dict[str, Conversion] = field(default_factory=dict)
    checks: list[Callable[[Feeds], None]] = field(default_factory=list)
    """Rules of ONNX that Raddle's ops do not have. They run on the host before each call."""


class Node:
    """`inputs` and `attributes` are those that the importer knows; any other is refused."""

    def __init__(self, proto: onnx.NodeProto, context: Context) -> None:
        self.proto, self.opset, self.writer = proto, context.opset, context.writer
        self.values, self.presents, self.checks = context.values, context.presents, context.checks
        self._conversions = context.conversions

    def inputs(
        self,
        required: Sequence[str],
        *optional: str,
        refused: Sequence[str] = (),
        coded: Container[str] = (),
    ) -> tuple[list[Tensor], list[Tensor | None]]:
        """The `required` inputs, and the `optional` ones. `refused` names those that follow.

        Only the inputs in `coded` may hold one of CODES.
        """
        names = [*required, *optional]
        given = [*self.proto.input, *[""] * len(names)]
        for i, name in enumerate(given):
            if name and i >= len(names):
                known = refused[i - len(names)] if i < len(names) + len(refused) else i
                raise Error(f"its input {known}, {name!r}, is not supported")
            if not name and i < len(required):
                raise Error(f"its input {names[i]} is missing")
            if name and name not in self.values:
                raise Error(
                    f"its input {name!r} is no array that an input or an earlier node gives"
                )
            if name and self.values[name].element in CODES.values() and names[i] not in coded:
                raise Error(
                    f"its input {name!r} holds {self.values[name].element}, which is not supported"
                )
        rest = [self.values[name] if name else None for name in given[len(required) : len(names)]]
        return [self.values[name] for name in given[: len(required)]], rest

    def attributes(self, known: _Attributes, *others: NamedTuple, **fixed: object) -> _Attributes:
        """The defaults in `known`, replaced by the node's attributes.

        The node may also have an attribute in `fixed`, but only with the value given there. Those
        in `others` are left to another call.

        A default of None stands for a float, and True or False for a flag. A flag must be 0 or 1:
        ONNX Runtime takes any other number as off, and ONNX's reference code as on.
        """
        defaults = known._asdict()
        for attribute in self.proto.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            if any(attribute.name in other._fields for other in others):
                continue
            if attribute.name not in defaults:
                if fixed.get(attribute.name, self) != value:
                    raise Error(f"its attribute {attribute.name} = {value!r} is not supported")
                continue
            default = defaults[attribute.name]
            if isinstance(default, bool):
                if type(value) is not int or value not in (0, 1):
                    raise Error(f"its attribute {attribute.name} is {value!r}, expected 0 or 1")
                value = bool(value)
            if not isinstance(value, float if default is None else type(default)):
                raise Error(f"its attribute {attribute.name} has the wrong type: {value!r}")
            defaults[attribute.name] = value
        return known._replace(**defaults)

    def require(self, rule: Callable[..., bool], message: str, *sizes: Size) -> None:
        """`rule` must hold for `sizes`, which also fill in the message."""

        def check(
            feeds: Feeds, place: str = f"{self.proto.op_type} node {self.proto.name!r}: "
        ) -> None:
            numbers = [size_in(feeds, n) for n in sizes]
            if not rule(*numbers):
                raise Error(place + message.format(*numbers))

        if all(isinstance(n, int) for n in sizes):
            check({}, "")
        elif None not in sizes:
            self.checks.append(check)

    def output(self, i: int) -> str:
        return str(self.proto.output[i]) if i < len(self.proto.output) else ""

    def give(self, i: int, x: Tensor) -> None:
        if self.output(i):
            self.values[self.output(i)] = x

    def converted(
        self, x: Tensor, convert: Callable[[Array], Array], shape: Sequence[int], element: str
    ) -> Tensor:
        """x holds codes, which no node gives, so it is an input or an initializer."""
        source = next(name for name, value in self.values.items() if value is x)
        made = Tensor(f"%converted{len(self._conversions)}", tuple(shape), element)
        self._conversions[f"{source} {made.name}"] = Conversion(made, source, x, convert)
        return made

    def present(self, i: int, like: Tensor, shape: Callable[[Feeds], tuple[int, ...]]) -> Tensor:
        """A cache for output `i`, with the heads of `like`."""
        cache = Tensor(
            f"%present{len(self.presents)}",
            (None, like.shape[1], None, like.shape[3]),
            like.element,
            cache=True,
        )
        self.presents[self.output(i) or f"present {len(self.presents)}"] = Present(cache, shape)
        return cache


def require_ranks(ranks: Sequence[int], **tensors: Tensor | None) -> None:
    for name, x in tensors.items():
        if x and len(x.shape) not in ranks:
            raise Error(f"{name} has {len(x.shape)} axes, expected {' or '.join(map(str, ranks))}")

"""One node of a model, as an importer sees it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import onnx

from raddle._native import Error
from raddle.onnx._writer import Size, Symbol, Tensor, Writer

Feeds = Mapping[str, npt.NDArray[np.generic]]


def size_in(feeds: Feeds, size: Size) -> int:
    if size is None:
        raise Error("a present's size must follow from the sizes of the model's inputs")
    return feeds[size.input].shape[size.axis] if isinstance(size, Symbol) else size


class Present(NamedTuple):
    """An output that the caller provides, as a cache, since no input has its length."""

    tensor: Tensor
    shape: Callable[[Feeds], tuple[int, ...]]


@dataclass
class Context:
    """What the nodes of one model share."""

    opset: int
    values: dict[str, Tensor]
    writer: Writer = field(default_factory=Writer)
    presents: dict[str, Present] = field(default_factory=dict)
    checks: list[Callable[[Feeds], None]] = field(default_factory=list)
    """Rules of ONNX that Raddle's ops do not have. They run on the host before each call."""


class Node:
    """`inputs` and `attributes` are those that the importer knows; any other is refused."""

    def __init__(self, proto: onnx.NodeProto, context: Context) -> None:
        self.proto, self.opset, self.writer = proto, context.opset, context.writer
        self.values, self.presents, self.checks = context.values, context.presents, context.checks

    def inputs(self, required: int, *names: str, refused: Sequence[str] = ()) -> list[Any]:
        """Gives a Tensor or None for each name. `refused` names the inputs after those."""
        given = [*self.proto.input, *[""] * len(names)]
        for i, name in enumerate(given):
            if name and i >= len(names):
                known = refused[i - len(names)] if i < len(names) + len(refused) else i
                raise Error(f"its input {known}, {name!r}, is not supported")
            if not name and i < required:
                raise Error(f"its input {names[i]} is missing")
            if name and name not in self.values:
                raise Error(
                    f"its input {name!r} is no array that an input or an earlier node gives"
                )
        return [self.values[name] if name else None for name in given[: len(names)]]

    def attributes(self, fixed: Mapping[str, object], **defaults: object) -> dict[str, Any]:
        """Those in `fixed` may be given, with that value alone.

        A default of None stands for a float, and True or False for a flag. A flag must be 0 or 1:
        ONNX Runtime takes any other number as off, and ONNX's reference code as on.
        """
        for attribute in self.proto.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            default = defaults.get(attribute.name)
            if attribute.name not in defaults and fixed.get(attribute.name, self) != value:
                raise Error(f"its attribute {attribute.name} = {value!r} is not supported")
            if isinstance(default, bool):
                if type(value) is not int or value not in (0, 1):
                    raise Error(f"its attribute {attribute.name} is {value!r}, expected 0 or 1")
                value = bool(value)
            if attribute.name in defaults and not isinstance(
                value, float if default is None else type(default)
            ):
                raise Error(f"its attribute {attribute.name} has the wrong type: {value!r}")
            defaults[attribute.name] = value
        return defaults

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

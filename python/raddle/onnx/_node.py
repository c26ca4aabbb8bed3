"""One node of a model, as an importer sees it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import onnx

from raddle._native import Error
from raddle.onnx._writer import Tensor, Writer

Feeds = Mapping[str, Any]


class Present(NamedTuple):
    """An output that the caller provides, as a cache, since no input has its length."""

    tensor: Tensor
    shape: Callable[[Feeds], tuple[int, ...]]


class Node:
    """`inputs` and `attributes` are those that the importer knows; any other is refused."""

    def __init__(
        self, proto: Any, values: dict[str, Tensor], presents: dict[str, Present], writer: Writer
    ) -> None:
        self.proto, self.values, self.presents, self.writer = proto, values, presents, writer

    def inputs(self, required: int, *names: str) -> list[Any]:
        """Gives a Tensor or None for each name."""
        given = [*self.proto.input, *[""] * len(names)]
        for i, name in enumerate(given):
            if name and (i >= len(names) or not names[i]):
                raise Error(f"its input {i}, {name!r}, is not supported")
            if not name and i < required:
                raise Error(f"its input {names[i]} is missing")
            if name and name not in self.values:
                raise Error(
                    f"its input {name!r} is no array that an input or an earlier node gives"
                )
        return [self.values[name] if name else None for name in given[: len(names)]]

    def attributes(self, fixed: Mapping[str, Any], **defaults: Any) -> dict[str, Any]:
        """Those in `fixed` may be given, with that value alone."""
        for attribute in self.proto.attribute:
            value = onnx.helper.get_attribute_value(attribute)
            value = value.decode(errors="replace") if isinstance(value, bytes) else value
            default = defaults.get(attribute.name)
            if attribute.name not in defaults and fixed.get(attribute.name, self) != value:
                raise Error(f"its attribute {attribute.name} = {value!r} is not supported")
            if attribute.name in defaults and not isinstance(
                value, float if default is None else type(default)
            ):
                raise Error(f"its attribute {attribute.name} has the wrong type: {value!r}")
            defaults[attribute.name] = value
        return defaults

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

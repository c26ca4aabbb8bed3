"""A whole model as one graph."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import onnx

from raddle._native import Error
from raddle.onnx import _attention, _experts
from raddle.onnx._node import Node, Present
from raddle.onnx._writer import NeedsSizeError, Size, Symbol, Tensor, Writer, quoted

_ELEMENTS = {
    onnx.TensorProto.FLOAT16: "f16",
    onnx.TensorProto.BFLOAT16: "bf16",
    onnx.TensorProto.FLOAT: "f32",
    onnx.TensorProto.DOUBLE: "f64",
    onnx.TensorProto.INT32: "i32",
    onnx.TensorProto.INT64: "i64",
    onnx.TensorProto.BOOL: "i1",
}
_IMPORTERS: dict[str, Callable[[Node], None]] = {
    "Attention": _attention.attention,
    "RotaryEmbedding": _attention.rotary_embedding,
    "com.microsoft.GroupQueryAttention": _attention.group_query_attention,
    "com.microsoft.MoE": _experts.moe,
}


class Imported(NamedTuple):
    """The function takes `inputs`, then `presents`, and returns `results`."""

    text: str
    inputs: list[str]
    presents: dict[str, Present]
    results: list[str]


def _op_of(node: Any) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def check_ops(graph: Any) -> None:
    for node in graph.node:
        if _op_of(node) not in _IMPORTERS:
            raise Error(
                f"node {node.name!r} is a {_op_of(node)}, but Raddle imports only "
                f"{', '.join(_IMPORTERS)}"
            )


def _declared(graph: Any, sizes: Mapping[Symbol, int]) -> dict[str, tuple[int, list[Size]]]:
    """The type and shape of each input and initializer."""
    arrays: dict[str, tuple[int, list[Size]]] = {}
    for given in graph.input:
        tensor = given.type.tensor_type
        if not tensor.HasField("shape"):
            raise Error(f"input {given.name!r} must be a tensor with a known number of axes")
        symbols = [Symbol(given.name, axis) for axis in range(len(tensor.shape.dim))]
        shape = [
            dim.dim_value
            if dim.HasField("dim_value") and dim.dim_value >= 0
            else sizes.get(symbol, symbol)
            for dim, symbol in zip(tensor.shape.dim, symbols, strict=True)
        ]
        arrays[given.name] = tensor.elem_type, shape
    for stored in graph.initializer:
        arrays.setdefault(stored.name, (stored.data_type, list(stored.dims)))
    return arrays


def import_graph(graph: Any, sizes: Mapping[Symbol, int]) -> Imported:
    """`sizes` gives numbers for some of the model's symbols."""
    check_ops(graph)
    values: dict[str, Tensor] = {}
    for name, (element, shape) in _declared(graph, sizes).items():
        if element not in _ELEMENTS:
            kinds = {number: name for name, number in onnx.TensorProto.DataType.items()}
            raise Error(f"{name!r} holds {kinds.get(element, element)}, which is not supported")
        values[name] = Tensor(f"%input{len(values)}", tuple(shape), _ELEMENTS[element])
    # A scalar is read on the host alone.
    arguments = {name: x for name, x in values.items() if x.shape}
    writer, presents = Writer(), dict[str, Present]()
    for node in graph.node:
        try:
            _IMPORTERS[_op_of(node)](Node(node, values, presents, writer))
        except NeedsSizeError:
            raise
        except Error as error:
            raise Error(f"{_op_of(node)} node {node.name!r}: {error}") from None
    results = [output.name for output in graph.output if output.name not in presents]
    for name in results:
        if name not in values:
            raise Error(f"output {name!r} is given by no node")

    def named(name: str, text: str) -> str:
        return f"{text} {{raddle.name = {quoted(name)}}}"

    every = arguments | {name: present.tensor for name, present in presents.items()}
    header = ",".join("\n    " + named(name, f"{x.name}: {x.type}") for name, x in every.items())
    types = ", ".join(named(name, values[name].type) for name in results)
    names = ", ".join(values[name].name for name in results)
    end = (
        f"return {names} : {', '.join(values[name].type for name in results)}"
        if results
        else "return"
    )
    body = "".join(f"  {line}\n" for line in (*writer.lines, end))
    return Imported(
        f"func.func @main({header})\n    -> ({types}) {{\n{body}}}\n",
        list(arguments),
        presents,
        results,
    )

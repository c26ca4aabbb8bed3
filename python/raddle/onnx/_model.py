"""A whole model as one graph."""

import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx

from raddle._ir.program import function_text
from raddle._native import Error
from raddle.onnx import _attention, _coded_experts, _experts, _group_query
from raddle.onnx._node import CODES, Context, Conversion, Feeds, Node, Present
from raddle.onnx._writer import NeedsSizeError, Size, Symbol, Tensor

ELEMENTS = {
    onnx.TensorProto.FLOAT16: "f16",
    onnx.TensorProto.BFLOAT16: "bf16",
    onnx.TensorProto.FLOAT: "f32",
    onnx.TensorProto.DOUBLE: "f64",
    onnx.TensorProto.INT32: "i32",
    onnx.TensorProto.INT64: "i64",
    onnx.TensorProto.BOOL: "i1",
    **CODES,
}
_IMPORTERS: dict[str, Callable[[Node], None]] = {
    "Attention": _attention.attention,
    "RotaryEmbedding": _attention.rotary_embedding,
    "com.microsoft.GroupQueryAttention": _group_query.group_query_attention,
    "com.microsoft.MoE": _experts.moe,
    "com.microsoft.QMoE": _coded_experts.quantized_moe,
}
# The opset of each op's latest definition that its importer follows.
_LATEST = {"Attention": 25, "RotaryEmbedding": 23}
LATEST_OPSET = max(_LATEST.values())


class Imported(NamedTuple):
    """The function takes `inputs`, `conversions`, then `presents`, and returns `results`."""

    text: str
    inputs: list[str]
    conversions: dict[str, Conversion]
    presents: dict[str, Present]
    results: list[str]
    checks: list[Callable[[Feeds], None]]


def op_of(node: onnx.NodeProto) -> str:
    return str(node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}")


def opset_of(model: onnx.ModelProto) -> int:
    given = [int(x.version) for x in model.opset_import if x.domain in ("", "ai.onnx")]
    return max(given, default=LATEST_OPSET)


def is_imported(node: onnx.NodeProto) -> bool:
    return op_of(node) in _IMPORTERS


def is_attention(node: onnx.NodeProto) -> bool:
    return bool(node.op_type.endswith("Attention"))


def check_ops(model: onnx.ModelProto) -> None:
    opset = opset_of(model)
    for node in model.graph.node:
        if op_of(node) not in _IMPORTERS:
            raise Error(
                f"node {node.name!r} is a {op_of(node)}, but Raddle imports only "
                f"{', '.join(_IMPORTERS)}"
            )
        latest = _LATEST.get(op_of(node), opset)
        if opset > latest and onnx.defs.get_schema(node.op_type, opset).since_version > latest:
            raise Error(f"Raddle knows {node.op_type} up to opset {latest}, but not {opset}'s")


def _declared(
    graph: onnx.GraphProto, sizes: Mapping[Symbol, int]
) -> dict[str, tuple[int, list[Size]]]:
    """The type and shape of each input and initializer."""
    arrays: dict[str, tuple[int, list[Size]]] = {}
    for given in graph.input:
        tensor = given.type.tensor_type
        if not tensor.HasField("shape"):
            raise Error(f"input {given.name!r} must be a tensor with a known number of axes")
        symbols = [Symbol(given.name, i, dim.dim_param) for i, dim in enumerate(tensor.shape.dim)]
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


def import_graph(graph: onnx.ModelProto | onnx.GraphProto, sizes: Mapping[Symbol, int]) -> Imported:
    """`sizes` gives numbers for some of the model's symbols. A graph alone has the latest opset."""
    model = graph if isinstance(graph, onnx.ModelProto) else onnx.ModelProto(graph=graph)
    check_ops(model)
    graph = model.graph
    values: dict[str, Tensor] = {}
    for name, (element, shape) in _declared(graph, sizes).items():
        if element not in ELEMENTS:
            kinds = {number: name for name, number in onnx.TensorProto.DataType.items()}
            raise Error(f"{name!r} holds {kinds.get(element, element)}, which is not supported")
        values[name] = Tensor(f"%input{len(values)}", tuple(shape), ELEMENTS[element])
    # A scalar is read on the host alone.
    arguments = {name: x for name, x in values.items() if x.shape}
    context = Context(opset_of(model), values)
    writer, presents = context.writer, context.presents
    for node in graph.node:
        try:
            _IMPORTERS[op_of(node)](Node(node, context))
        except NeedsSizeError:
            raise
        except Error as error:
            raise Error(f"{op_of(node)} node {node.name!r}: {error}") from None
    results = [output.name for output in graph.output if output.name not in presents]
    for name in results:
        if name not in values:
            raise Error(f"output {name!r} is given by no node")
    # An array that is only converted need not reach the device.
    conversions, used = context.conversions, set(re.findall(r"%input\d+", str(writer.ops)))
    for source in {x.source for x in conversions.values()} - set(results):
        if arguments[source].name not in used:
            del arguments[source]
    every = arguments | {name: x.tensor for name, x in conversions.items()}
    every |= {name: present.tensor for name, present in presents.items()}
    inputs = [x.value(name) for name, x in every.items()]
    text = function_text("main", inputs, writer.ops, [values[name].value(name) for name in results])
    return Imported(text, list(arguments), conversions, presents, results, context.checks)

"""Aligned copies of the arrays that a GPU would read slowly, and many times over."""

import math

from raddle._arguments.alignment import ROW_ALIGNMENT
from raddle._arguments.arrays import Array
from raddle._arguments.views import Concat, Quantized
from raddle._ir.graph import Graph, Operand
from raddle._ir.program import Op

LEAST_QUERIES = 128
"""With fewer, a head's keys are read about once, and a copy costs more than it saves."""


def bytes_to_align(graph: Graph, label: str, given: object) -> int:
    """The size of an array whose 16-bit rows are misaligned, and in a copy would not be; else 0."""
    array = None if isinstance(given, Quantized | Concat) else graph.stored(label, given)
    if not isinstance(array, Array) or array.element not in ("f16", "bf16"):
        return 0
    steps = [step for n, step in zip(array.shape, array.strides, strict=True) if n > 1]
    # A copy of an axis that only repeats could be far larger than the array.
    if array.strides[-1] != 1 or 0 in steps or 2 * array.shape[-1] % ROW_ALIGNMENT:
        return 0
    return 2 * math.prod(array.shape) if array.is_misaligned else 0


def contiguous_copy(graph: Graph, label: str, array: Operand) -> Operand:
    type = array.value.type
    whole = type._replace(strides=(None,) * len(type.strides))
    view = graph.result(label, whole).value._replace(type=whole)
    graph.add(Op("concat", (view,), (array.value,)))
    copy = graph.result(label, type, array.shape)
    graph.add(Op("dequantize", (copy.value,), (view,)))
    return copy

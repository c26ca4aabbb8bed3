"""`quantize` and `dequantize`."""

from collections.abc import Container, Sequence

from raddle._arguments.numbers import one_of
from raddle._arguments.protocols import ArrayLike, ArrayT, Out, Stream
from raddle._arguments.views import (
    FLOAT_NAMES,
    FORMATS,
    FOUR_BITS,
    Concat,
    Form,
    Quantized,
    Shape,
    View,
    blocks_in,
    checked_block,
    checked_numbers,
    extents_of,
    facts,
    float_name,
    parts_of,
)
from raddle._ir import views
from raddle._ir.graph import Graph, Operand, TracedGraph, graph_for, token_axes
from raddle._ir.program import Op
from raddle._ir.types import Type, tensor_type
from raddle._native import Error
from raddle._replay.recording import replayable

_BYTE_FORMATS = tuple(name for name in FORMATS if name not in FOUR_BITS)


def _free_axes(graph: Graph, rank: int, fixed: Container[int]) -> list[int]:
    """Under `jit` the result may go to attention, which needs its number of heads compiled in."""
    axes = token_axes(rank, False) if isinstance(graph, TracedGraph) else range(rank)
    return [axis for axis in axes if axis < rank - 1 and axis not in fixed]


def record_quantize(
    graph: Graph, x: Operand, format: str, block: Shape, scaling: str, scales: object = None
) -> list[Operand]:
    """Adds the op, and returns the codes. Without `scales`, those that it chooses come second."""
    type, extents = x.value.type, extents_of(block, len(x.shape))
    blocks, sizes = blocks_in(x.shape, block), type.sizes or ()
    if any(size is None and extent > 1 for size, extent in zip(sizes, extents, strict=True)):
        graph.limit = "x is the result of a call, and has blocks along an axis that may grow"
    codes = Type("i8" if format == "int8" else "ui8", sizes)
    results = [graph.result("codes", codes, x.shape)]
    if scales is None:
        chosen = tuple(None if size is None else n for size, n in zip(sizes, blocks, strict=True))
        results.append(graph.result("scales", Type("f32", chosen), blocks))
        given = []
    else:
        given = [views.numbers(graph, "scales", scales, type, blocks, views.Use())]
    graph.add(
        Op(
            f"quantize {format}",
            tuple(result.value for result in results),
            (x.value,),
            tuple(("scales", (value,)) for value in given),
            (views.block_word(extents, type, given), "" if given else f"scaling {scaling}"),
        )
    )
    return results


def quantized_rows(graph: Graph, x: Operand, extent: int, scaling: str) -> Operand:
    """A view of the rows in E4M3, with a scale for each `extent` of their channels."""
    codes, scales = record_quantize(graph, x, "e4m3", (extent,), scaling)
    view = graph.result("quantized", x.value.type, x.shape)
    words = (views.block_word((1, extent), x.value.type, ()),)
    groups = (("scales", (scales.value,)),)
    graph.add(Op("quantized e4m3", (view.value,), (codes.value,), groups, words))
    return view


@replayable()
def _quantize(
    x: ArrayT,
    format: str,
    block: Shape,
    scaling: str,
    scales: tuple[object],
    *,
    stream: Stream | None,
) -> tuple[ArrayT, ...] | ArrayT:
    """`scales` is in a tuple, so that an array without axes is not taken for a number."""
    graph = graph_for("quantize", stream)
    array = graph.stored("x", x)
    if not isinstance(array, Operand):
        extents = extents_of(block, len(array.shape))
        free = _free_axes(graph, len(extents), [axis for axis, n in enumerate(extents) if n > 1])
        array = graph.array("x", x, array, tensor_type(array, free))
    operands = record_quantize(graph, array, format, block, scaling, *scales)
    results: Sequence[ArrayT] = graph.finish(operands, None, "quantize")
    return tuple(results) if len(results) > 1 else results[0]


def checked_rule(
    x: object, format: str, block: object, scales: object, scaling: str
) -> tuple[Shape, object, str, str]:
    """The block, the scales, the scaling and the dtype of what `quantize` gives."""
    shape, dtype = facts("x", x)
    if dtype not in FLOAT_NAMES or not 1 <= len(shape) <= 5:
        raise Error(f"x has shape {list(shape)} and holds {dtype}, expected 1 to 5 axes of floats")
    one_of("the format of quantize", format, _BYTE_FORMATS)
    one_of("scaling", scaling, ("absmax", "pow2", "fixed"))
    if scales is None:
        if scaling == "fixed":
            raise Error("scaling is 'fixed', which needs scales")
        whole = (max(shape[-1], 1),)
        return whole if block is None else checked_block(block, len(shape)), None, scaling, dtype
    if scaling == "pow2":
        raise Error("scaling is 'pow2', which chooses the scales, but scales are given")
    extents = () if block is None else checked_block(block, len(shape))
    return extents, checked_numbers("scales", scales, shape, extents), "fixed", dtype


def quantize(
    x: ArrayT,
    format: str,
    *,
    block: Sequence[int] | None = None,
    scales: ArrayLike | float | None = None,
    scaling: str = "absmax",
    stream: Stream | None = None,
) -> Quantized[ArrayT]:
    """x in the `format` "e4m3", "e5m2" or "int8": the codes nearest to `x / s`.

    Each block, by default the whole last axis, gets `s = max(absmax, 1e-4) / M`, where M is the
    largest code. With `scaling="pow2"` that is rounded up to a power of two. If `scales` are given,
    s is read from them, and `block` defaults to `()`.
    """
    block, given, scaling, dtype = checked_rule(x, format, block, scales, scaling)
    made = _quantize(x, format, block, scaling, (given,), stream=stream)
    codes, used = made if isinstance(made, tuple) else (made, given)
    return Quantized._of(Form(format, block, scaling, dtype, False), (codes, used, None, None))


def check_is_view(a: object) -> None:
    if not isinstance(a, Quantized | Concat):
        raise Error(f"a must be a raddle.Quantized or a raddle.concat, got {type(a).__name__}")


@replayable()
def _dequantize(a: View[ArrayT], dtype: str, *, out: Out[ArrayT], stream: Stream | None) -> ArrayT:
    graph, rank = graph_for("dequantize", stream), a.ndim
    # The axis along which codes are packed is compiled in.
    swapped = any(isinstance(part, Quantized) and part.transposed for part in parts_of(a))
    free = _free_axes(graph, rank, (rank - 2,) if swapped else ())
    # Only as a cache can it be read after an earlier call of the graph has written it.
    view = views.record_view(graph, "a", a, "f32", views.Use(free, rank == 4 and graph.writes))
    result = graph.result("out", Type(views.element_of(dtype), view.value.type.sizes), view.shape)
    graph.add(Op("dequantize", (result.value,), (view.value,)))
    return graph.finish([result], out, "dequantize")[0]


def dequantize(
    a: View[ArrayT],
    dtype: object = "float32",
    *,
    out: Out[ArrayT] = None,
    stream: Stream | None = None,
) -> ArrayT:
    """The values of a Quantized or a concat, each rounded once to `dtype`."""
    check_is_view(a)
    return _dequantize(a, float_name(dtype), out=out, stream=stream)

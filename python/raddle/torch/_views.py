"""Custom ops whose operands may be views, which go to them as tensors, numbers and text.

A call of plain arrays keeps its op in `_ops.py`. Its twin here has the same further arguments.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias, cast

import torch
from torch import Tensor

import raddle
from raddle._arguments.views import (
    Concat,
    Form,
    Quantized,
    View,
    blocks_in,
    first_array,
    plain_type,
)
from raddle._native import Error
from raddle.torch import _ops

Operand: TypeAlias = Tensor | View[Tensor]
Flat: TypeAlias = tuple[str, list[Tensor], list[Tensor], list[int], list[float]]
"""Words, the tensors that are written, the other tensors, the extents of blocks, and numbers."""


def any_view(*operands: object) -> bool:
    return any(isinstance(x, Quantized | Concat) for x in operands)


def result_type(x: Operand) -> torch.dtype:
    """That of the results of a call whose q or x this is."""
    name = x.dtype if isinstance(x, Quantized) else plain_type("q", x) or "float32"
    return cast(torch.dtype, getattr(torch, name))


def flatten(
    operands: dict[str, object], written: tuple[str, ...] = (), moves: bool = False
) -> Flat:
    """`written` names those of `operands` that the op writes. One that `moves` codes also moves
    their scales and factors.
    """
    words: list[str] = []
    tensors: dict[str, list[Tensor]] = {"written": [], "read": []}
    extents: list[int] = []
    numbers: list[float] = []

    def add(name: str, x: object, writes: bool) -> None:
        if isinstance(x, Concat):
            words.extend(["concat", str(len(x.parts))])
            for part in x.parts:
                add(name, part, writes)
        elif isinstance(x, Quantized):
            order = "transposed" if x.transposed else "stored"
            words.extend(["quantized", x.format, x.scaling, x.dtype, order, str(len(x.block))])
            extents.extend(x.block)
            add(name, x.codes, writes)
            add(name, x.scales, writes and (moves or x.scaling != "fixed"))
            add(name, x.zeros, False)
            add(name, x.factor, writes and moves)
        elif isinstance(x, Tensor):
            words.append("written" if writes else "read")
            tensors[words[-1]].append(x)
        elif isinstance(x, float):
            words.append("number")
            numbers.append(x)
        elif x is None:
            words.append("none")
        else:
            raise Error(
                f"while PyTorch traces, {name} can hold only tensors, got {type(x).__name__}"
            )

    for name, x in operands.items():
        add(name, x, name in written)
    return " ".join(words), tensors["written"], tensors["read"], extents, numbers


def _unflatten(
    text: str,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    extents: Sequence[int],
    numbers: Sequence[float],
) -> list[Operand]:
    words, sizes = iter(text.split()), iter(extents)
    leaves = {"written": iter(written), "read": iter(read), "number": iter(numbers)}

    def take(word: str) -> object:
        if word == "concat":
            return Concat([take(next(words)) for _ in range(int(next(words)))])
        if word != "quantized":
            return None if word == "none" else next(leaves[word])
        format, scaling, dtype, order, count = [next(words) for _ in range(5)]
        block = tuple([next(sizes) for _ in range(int(count))])
        form = Form(format, block, scaling, dtype, order == "transposed")
        return Quantized._of(form, tuple([take(next(words)) for _ in range(4)]))

    return cast(list[Operand], [take(word) for word in words])


def _twin(
    name: str,
    operands: int,
    run: Callable[..., object],
    fake: Callable[..., object] | None = None,
) -> Callable[..., object]:
    """The op `name`, for views in the place of its first `operands` arguments.

    `run` and `fake` get those views. Without `fake`, the op has no results, and writes.
    """
    own, _, results = str(getattr(torch.ops.raddle, name).default._schema).partition(" -> ")
    rest = ", ".join(own.removesuffix(")").split(", ")[operands:])
    written = "Tensor[]" if fake else "Tensor(a!)[]"
    flat = f"str views, {written} written, Tensor[] read, SymInt[] extents, float[] numbers"

    def on_views(function: Callable[..., object]) -> Callable[..., object]:
        return lambda *given: function(*_unflatten(*given[:5]), *given[5:])

    op = torch.library.custom_op(
        f"raddle::{name}_on_views",
        on_views(run),
        mutates_args=() if fake else ("written",),
        schema=f"({flat}, {rest}) -> {results}",
    )

    @op.register_fake
    def results_of(*given: object) -> object:
        _ops.keep_slices_as_views(f"{name}_on_views")
        return (on_views(fake) if fake else _ops.fake_write)(*given)

    return op


def empty(like: Operand, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    return cast(Tensor, first_array(like)).new_empty(shape, dtype=dtype)


def _fake_attention(q: Operand, k: Operand, v: Operand, *_: object) -> tuple[Tensor, Tensor]:
    rows, dtype = q.shape[:-1], result_type(q)
    return empty(q, (*rows, v.shape[-1]), dtype), empty(q, rows, _ops.sums(dtype))


def _fake_matmul(x: Operand, w: Operand, *_: object) -> Tensor:
    return empty(x, (x.shape[0], w.shape[2]), result_type(x))


def _fake_moe(x: Operand, *_: object) -> Tensor:
    return empty(x, x.shape, result_type(x))


attention = _twin("attention", 3, _ops.run_attention, _fake_attention)
top_keys = _twin("top_keys", 2, _ops.run_top_keys, _ops.fake_top_keys)
append_kv = _twin("append_kv", 4, _ops.run_append_kv)
copy_kv = _twin("copy_kv", 2, raddle.copy_kv)
copy_slots = _twin("copy_slots", 1, _ops.run_copy_slots)
grouped_matmul = _twin("grouped_matmul", 2, _ops.run_grouped_matmul, _fake_matmul)
moe = _twin("moe", 3, _ops.run_moe, _fake_moe)


@torch.library.custom_op("raddle::dequantize", mutates_args=())
def dequantize(
    views: str,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    extents: Sequence[int],
    numbers: Sequence[float],
    dtype: str,
) -> Tensor:
    (view,) = _unflatten(views, written, read, extents, numbers)
    return raddle.dequantize(cast(View[Tensor], view), dtype)


@dequantize.register_fake
def _(
    views: str,
    written: Sequence[Tensor],
    read: Sequence[Tensor],
    extents: Sequence[int],
    numbers: Sequence[float],
    dtype: str,
) -> Tensor:
    (view,) = _unflatten(views, written, read, extents, numbers)
    return empty(view, view.shape, getattr(torch, dtype))


@torch.library.custom_op("raddle::quantize", mutates_args=())
def quantize(
    x: Tensor,
    format: str,
    block: Sequence[int],
    scaling: str,
    scales: Tensor | None,
    scale: float | None,
) -> list[Tensor]:
    """The codes, and then the scales unless those are given."""
    given = scale if scales is None else scales
    made = raddle.quantize(x, format, block=block, scales=given, scaling=scaling)
    return [made.codes, cast(Tensor, made.scales)] if given is None else [made.codes]


@quantize.register_fake
def _(x: Tensor, format: str, block: Sequence[int], scaling: str, *_: object) -> list[Tensor]:
    codes = x.new_empty(x.shape, dtype=torch.int8 if format == "int8" else torch.uint8)
    if scaling == "fixed":
        return [codes]
    return [codes, x.new_empty(blocks_in(tuple(x.shape), tuple(block)), dtype=torch.float32)]

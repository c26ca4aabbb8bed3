"""com.microsoft's Attention and MultiHeadAttention, which ONNX Runtime's optimiser writes."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np
import numpy.typing as npt
import onnx

from raddle import mask as masks
from raddle._calls.attention import Options
from raddle._calls.hidden_rows import HiddenRows
from raddle._native import Error
from raddle._raising.found import Library
from raddle.onnx._model import op_of
from raddle.onnx._prepared import OnHost
from raddle.onnx._sketching import attributes_of

ATTENTION, MULTI_HEAD = "com.microsoft.Attention", "com.microsoft.MultiHeadAttention"
_ATTRIBUTES = {"num_heads", "scale", "unidirectional", "mask_filter_value", "qkv_hidden_sizes"}
# The inputs and outputs that are known. The next ones are for a shared buffer, and for the scores.
_COUNTS = {ATTENTION: (6, 2), MULTI_HEAD: (8, 3)}
# ONNX Runtime hides the future with the lowest float, which such a filter value equals.
_ABSORBING = -1e30


def obstacle_to(node: onnx.NodeProto) -> str | None:
    for name, value in attributes_of(node).items():
        if value and name not in _ATTRIBUTES:
            return f"its attribute {name} is not supported"
    for kind, names, count in zip(
        ("input", "output"), (node.input, node.output), _COUNTS[op_of(node)], strict=True
    ):
        if others := [name for name in names[count:] if name]:
            return f"its {kind} {others[0]!r} is not supported"
    return None


def with_projection_apart(node: onnx.NodeProto, fresh: Iterator[str]) -> list[onnx.NodeProto]:
    """Attention's first input is then q, k and v side by side, and it has no weights."""
    projection = onnx.helper.make_node("MatMul", node.input[:2], [next(fresh)])
    rest = onnx.NodeProto()
    rest.CopyFrom(node)
    rest.input[:2] = projection.output[0], ""
    return [projection, rest]


def _hidden_by(given: OnHost, batch: int, queries: int, keys: int) -> npt.NDArray[np.bool_]:
    """Where a mask hides a key, as `[B,1,1 or Lq,Lk]`."""
    mask = cast(npt.NDArray[np.int32], given)
    if mask.shape in ((batch,), (2 * batch,)):
        ends, starts = mask[:batch, None], mask[batch:, None] if len(mask) > batch else 0
        hidden = (np.arange(keys) >= ends) | (np.arange(keys) < starts)
        return hidden[:, None, None]
    if mask.ndim == 2 and mask.shape[0] in (1, batch) and mask.shape[1] in (1, keys):
        return mask[:, None, None] <= 0
    if mask.shape == (batch, queries, keys):
        return mask[:, None] <= 0
    raise Error(f"its mask has the shape {list(mask.shape)}, which is not supported")


def _attend(
    node: onnx.NodeProto,
    library: Library[OnHost],
    arrays: Sequence[OnHost],
    pasts: Sequence[OnHost | None],
    mask: OnHost | None,
    bias: OnHost | None,
) -> list[OnHost]:
    """Gives the output, and the present keys and values."""
    given = attributes_of(node)
    heads = cast(int, given["num_heads"])
    q, k, v = (
        x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swapaxes(1, 2)
        for x in arrays
    )
    first = 0 if pasts[0] is None else pasts[0].shape[2]
    k, v = (
        x if past is None else np.concatenate((past, x), 2)
        for x, past in zip((k, v), pasts, strict=True)
    )
    batch, _, queries, _ = q.shape
    fill = cast(float, given.get("mask_filter_value", -10000.0))
    is_causal = bool(given.get("unidirectional")) and queries > 1
    seen = masks.causal() if is_causal else None
    hidden_rows: HiddenRows = "zero"
    if mask is not None:
        hidden = _hidden_by(mask, batch, queries, k.shape[2])
        if seen is not None and fill < _ABSORBING:
            seen, hidden_rows = seen & masks.array(cast(OnHost, library.table(~hidden))), "mean"
        else:
            added = np.where(hidden, fill, 0).astype(np.float32)
            bias = added if bias is None else np.add(added, bias)
    options: Options = {
        "mask": seen,
        "q_start": first,
        "scale": cast(float | None, given.get("scale")) or None,
        "bias": None if bias is None else cast(OnHost, library.table(bias)),
    }
    out = library.attend(
        library.operand(q), library.operand(k), library.operand(v), options, hidden_rows
    )
    return [out.swapaxes(1, 2).reshape(batch, queries, heads * v.shape[3]), k, v]


def run(
    node: onnx.NodeProto, library: Library[OnHost], inputs: Sequence[OnHost | None]
) -> list[OnHost]:
    inputs = [*inputs, *[None] * 8]
    if op_of(node) == ATTENTION:
        all_three, _, shift, mask, past, bias = inputs[:6]
        all_three = cast(OnHost, all_three if shift is None else all_three + shift)  # type: ignore[operator]
        sizes = cast(
            list[int], attributes_of(node).get("qkv_hidden_sizes", [all_three.shape[2] // 3] * 3)
        )
        arrays = np.split(all_three, np.cumsum(sizes[:2]), 2)
        out, *presents = _attend(
            node, library, arrays, (None, None) if past is None else [*past], mask, bias
        )
        return [out, np.stack(presents)] if any(node.output[1:]) else [out]
    q, k, v, shift, mask, bias, *pasts = inputs[:8]
    if q is None or k is None or v is None:
        raise Error("its queries, keys and values are packed, which is not supported")
    arrays = [q, k, v]
    if shift is not None:
        # Keys and values that come with four axes have had theirs added.
        shifts = np.split(shift, [q.shape[2], 2 * q.shape[2]])
        arrays = [
            x if x.ndim == 4 else np.add(x, own) for x, own in zip(arrays, shifts, strict=True)
        ]
    out, *presents = _attend(node, library, arrays, pasts, mask, bias)
    # Without a past, these would be views of the caller's arrays.
    return [out, *(np.copy(x) if pasts[0] is None else x for x in presents[: len(node.output) - 1])]

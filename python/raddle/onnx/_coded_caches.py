"""GroupQueryAttention's quantised past and present."""

import math
from typing import NamedTuple

from raddle._native import Error
from raddle.onnx._writer import Tensor, Writer, static

FORMATS = {"i8": "int8", "f8E4M3FN": "e4m3"}


class Attributes(NamedTuple):
    k_quant_type: str = "NONE"
    v_quant_type: str = "NONE"
    kv_cache_bit_width: int = 0


def scales_of(
    w: Writer, options: Attributes, which: str, past: Tensor | None, scales: Tensor | None
) -> Tensor | None:
    """The scales of "k" or "v" on the four axes of a cache, or None if it holds floats."""
    kind, bits = getattr(options, f"{which}_quant_type"), options.kv_cache_bit_width
    name, past_name = f"{which}_scale", "past_key" if which == "k" else "past_value"
    if kind not in ("NONE", "PER_TENSOR", "PER_CHANNEL"):
        raise Error(
            f"its attribute {which}_quant_type is {kind!r}, not NONE, PER_TENSOR or PER_CHANNEL"
        )
    if bits not in (0, 0 if kind == "NONE" else 8):
        raise Error(
            f"its attribute kv_cache_bit_width is {bits}, but a cache holds floats or, with "
            f"{which}_quant_type, codes of 8 bits"
        )
    if kind == "NONE":
        if scales:
            raise Error(f"its input {name} needs a {which}_quant_type")
        if past and past.element in (*FORMATS, "ui8"):
            raise Error(f"{past_name} holds codes, so it needs {which}_quant_type and {name}")
        return None
    if not scales or not past or past.element not in FORMATS:
        raise Error(f"{which}_quant_type needs {name}, and a {past_name} of int8 or float8e4m3fn")
    if scales.element != "f32" or not 1 <= len(scales.shape) <= 4:
        raise Error(f"{name} must hold f32, and have 1 to 4 axes")
    sizes = tuple(static(f"each size of {name}", n) for n in scales.shape)
    heads, dim = (static(f"{past_name}'s heads and head dim", past.shape[i]) for i in (1, 3))
    whole = (1, heads, 1, dim) if kind == "PER_CHANNEL" else (1, 1, 1, 1)
    shape = whole if sizes == (math.prod(whole),) else (1,) * (4 - len(sizes)) + sizes
    shape = whole if sizes == (heads, dim) and kind == "PER_CHANNEL" else shape
    if any(n not in (1, wanted) for n, wanted in zip(shape, whole, strict=True)):
        raise Error(f"{name} has shape {list(sizes)}, expected {list(whole)} for {kind}")
    return w.reshaped(scales, shape)

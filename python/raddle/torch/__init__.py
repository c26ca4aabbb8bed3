"""Raddle's calls in forms that `torch.compile` can trace, and stand-ins for other libraries'."""

from raddle.torch import _autograd  # noqa: F401  (it registers the gradients)
from raddle.torch._backend import Backend, backend, raise_attention
from raddle.torch._calls import (
    append_kv,
    attention,
    copy_kv,
    copy_slots,
    dequantize,
    grouped_matmul,
    merge,
    moe,
    moe_route,
    quantize,
    rope,
    top_keys,
    trace_activation,
    trace_score,
)
from raddle.torch._flash import (
    flash_attn_func,
    flash_attn_kvpacked_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
    flash_attn_varlen_kvpacked_func,
    flash_attn_varlen_qkvpacked_func,
    flash_attn_with_kvcache,
)
from raddle.torch._flex import flex_attention
from raddle.torch._sdpa import scaled_dot_product_attention

__all__ = [
    "Backend",
    "append_kv",
    "attention",
    "backend",
    "copy_kv",
    "copy_slots",
    "dequantize",
    "flash_attn_func",
    "flash_attn_kvpacked_func",
    "flash_attn_qkvpacked_func",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_attn_with_kvcache",
    "flex_attention",
    "grouped_matmul",
    "merge",
    "moe",
    "moe_route",
    "quantize",
    "raise_attention",
    "rope",
    "scaled_dot_product_attention",
    "top_keys",
    "trace_activation",
    "trace_score",
]

"""Raddle's calls in forms that `torch.compile` can trace, and two of other libraries'."""

from raddle.torch._calls import (
    append_kv,
    attention,
    copy_kv,
    grouped_matmul,
    merge,
    moe,
    moe_route,
    rope,
    trace_activation,
    trace_score,
)
from raddle.torch._drop_ins import flash_attn_with_kvcache, scaled_dot_product_attention

__all__ = [
    "append_kv",
    "attention",
    "copy_kv",
    "flash_attn_with_kvcache",
    "grouped_matmul",
    "merge",
    "moe",
    "moe_route",
    "rope",
    "scaled_dot_product_attention",
    "trace_activation",
    "trace_score",
]

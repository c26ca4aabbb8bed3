"""A stand-in for PyTorch's `scaled_dot_product_attention`."""

import math
from typing import TYPE_CHECKING

import torch
from torch import Tensor
from torch.compiler import is_compiling

import raddle
from raddle._arguments.tensors import is_causal_bias
from raddle._native import Error
from raddle.mask import Mask
from raddle.torch._calls import attention_like_q, autocast, needs_autograd

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

_CAUSAL = raddle.mask.causal()


def _with_four_axes(x: Tensor, batch: tuple[int, ...]) -> Tensor:
    """`[...,H,L,E]` as `[B,H,L,E]`, with the axes before the heads broadcast to `batch`."""
    x = x[(None,) * (len(batch) + 3 - x.ndim)]
    return x.expand(*batch, -1, -1, -1).reshape(math.prod(batch), *x.shape[-3:])


def _first_position(bias: "CausalBias", lq: int, lk: int) -> int:
    """The first query's position under `causal_upper_left` or `causal_lower_right`."""
    if (bias.seq_len_q, bias.seq_len_kv) != (lq, lk):
        raise Error(
            f"attn_mask is causal for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, but "
            f"there are {lq} and {lk}"
        )
    return lk - lq if bias.variant.name == "LOWER_RIGHT" else 0


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """As in PyTorch: `is_causal` aligns top left, and True in `attn_mask` keeps a key."""
    if is_causal and attn_mask is not None:
        raise Error("attn_mask must be None when is_causal is True")
    arrays = query, key, value = autocast(query, key, value)
    if min(x.ndim for x in arrays) < 2 or query.is_nested or key.is_nested or value.is_nested:
        raise Error("query, key and value must have at least 2 axes, and must not be nested")
    q_start = 0 if is_causal else None
    if attn_mask is not None and type(attn_mask) is not Tensor and is_causal_bias(attn_mask):
        q_start, attn_mask = _first_position(attn_mask, query.shape[-2], key.shape[-2]), None
    if (
        query.ndim == key.ndim == value.ndim == 4
        and query.shape[0] == key.shape[0] == value.shape[0]
    ):
        return _attend(query, key, value, attn_mask, q_start, scale, enable_gqa, dropout_p)

    given = [*arrays, *([] if attn_mask is None else [attn_mask])]
    rank = max(x.ndim for x in arrays)
    # The first of three axes is taken as the batch, whose size is not compiled in as the heads' is.
    leading = [x.shape[0] for x in given if x.ndim == 3]
    headless = max(x.ndim for x in given) == 3 and all(n in (1, max(leading)) for n in leading)
    if headless:
        given = [x.unsqueeze(-3) for x in given]
    shapes = [x.shape[:-3] for x in given]
    try:
        batch = tuple(torch.broadcast_shapes(*shapes))
    except RuntimeError:
        raise Error(
            f"the axes before the heads, {[*map(list, shapes)]}, do not broadcast"
        ) from None
    query, key, value = (_with_four_axes(x, batch) for x in given[:3])
    if attn_mask is not None:
        attn_mask = _with_four_axes(given[3], batch) if given[3].ndim > 3 else given[3]
    out = _attend(query, key, value, attn_mask, q_start, scale, enable_gqa, dropout_p)
    shape = (*batch, *out.shape[2:]) if headless else (*batch, *out.shape[1:])
    return out.reshape(shape[-rank:])


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None,
    q_start: int | None,
    scale: float | None,
    enable_gqa: bool,
    dropout: float,
) -> Tensor:
    """Attention on tensors with four axes. It is causal if there is a `q_start`."""
    heads = query.shape[1], key.shape[1], value.shape[1]
    if not enable_gqa and any(n not in (1, max(heads)) for n in heads):
        raise Error(f"query, key and value have {heads} heads, which needs enable_gqa=True")
    if heads[0] == 1 and max(heads) > 1:
        query = query.expand(-1, max(heads), -1, -1)
    if heads[1] != heads[2]:
        common = math.lcm(heads[1], heads[2])
        key, value = (x.repeat_interleave(common // x.shape[1], 1) for x in (key, value))
    mask: Mask | None = None if q_start is None else _CAUSAL
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        # Autograd saves no tensor that was made in inference mode, and PyTorch's call takes one.
        if not is_compiling() and needs_autograd(query, key, value) and attn_mask.is_inference():
            attn_mask = attn_mask.clone()
        mask, attn_mask = raddle.mask.array(attn_mask), None
    return attention_like_q(
        query, key, value, mask=mask, bias=attn_mask, scale=scale, q_start=q_start, dropout=dropout
    )

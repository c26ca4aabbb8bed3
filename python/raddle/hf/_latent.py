"""Latent attention in its absorbed form, which reads the cache as it is stored.

A layer's `kv_b_proj` would expand each cached token to a key and a value for every head. Its half
for keys multiplies the queries instead, and its half for values multiplies the result.
"""

from typing import cast

import torch
from torch import Tensor, nn

import raddle
from raddle._arguments.views import Concat
from raddle._calls.attention import Options
from raddle.torch._calls import attention, autocast


def can_absorb(layer: nn.Module) -> bool:
    """Whether `kv_b_proj` is only its weight: not adapted, quantised, sharded or offloaded."""
    expand = layer.kv_b_proj
    return (
        type(expand) is nn.Linear
        and type(expand.weight) is nn.Parameter
        and cast("Tensor | None", expand.bias) is None
        and not (expand._forward_pre_hooks or expand._forward_hooks)
        and "forward" not in expand.__dict__
    )


def attend(layer: nn.Module, query: Tensor, cache: Concat[Tensor], options: Options) -> Tensor:
    """`cache` joins the latent and the rotated channels, `[B,1,Lk,*]`. Gives `[B,Lq,Hq,Dv]`."""
    latent, rotated = autocast(*cast("tuple[Tensor, Tensor]", cache.parts))
    heads, plain = query.shape[1], query.shape[3] - rotated.shape[3]
    weight = cast(Tensor, layer.get_submodule("kv_b_proj").weight).view(heads, -1, latent.shape[3])
    absorbed = torch.einsum("bhid,hdc->bhic", query[..., :plain], weight[:, :plain])
    q = raddle.concat(autocast(absorbed, query[..., plain:]))
    # The default would count the latent's channels.
    options = {"scale": query.shape[3] ** -0.5, **options}
    out = attention(q, raddle.concat([latent, rotated]), latent, **options)
    return torch.einsum("bhic,hdc->bihd", out, weight[:, plain:])

"""FlashAttention-3's FP8 arrays and their descales, as `Quantized`.

A descale has an entry for each sequence and KV head. Where sequences share the memory of their
keys, as in a pool of pages, no scale of that memory can stand for it. The scores are linear in k
and the result in v, so such a `k_descale` joins the scale of q, and such a `v_descale` multiplies
the result.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from raddle._arguments.views import Quantized
from raddle._native import Error
from raddle.torch._views import Operand

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


class Descales(NamedTuple):
    """Each is `[B,Hkv]`, or `[1,Hkv]` if it is the same for every sequence."""

    q: Tensor | None
    k: Tensor | None
    v: Tensor | None


class Operands(NamedTuple):
    q: Operand
    k: Operand
    v: Operand
    after: Tensor | None = None
    """What multiplies the result: `[B,1,Hq,1]`, or `[total,Hq,1]`."""

    def finish(self, out: Tensor) -> Tensor:
        return out if self.after is None else out.mul_(self.after)


def checked(q: Tensor, k: Tensor, v: Tensor, batch: int, *given: Tensor | None) -> Descales | None:
    """The arrays have their heads on axis 1. Gives None if none holds FP8."""
    arrays, descales = {"q": q, "k": k, "v": v}, []
    for (name, x), descale in zip(arrays.items(), given, strict=True):
        if descale is not None:
            if x.dtype not in FP8:
                raise Error(f"{name}_descale is given, but {name} holds {x.dtype} and not FP8")
            wanted = [batch, k.shape[1]]
            if not isinstance(descale, Tensor) or descale.dtype != torch.float32:
                raise Error(f"{name}_descale must be a tensor of float32")
            if list(descale.shape) != wanted:
                raise Error(
                    f"{name}_descale has shape {list(descale.shape)}, expected [B,Hkv], {wanted}"
                )
            # Servers expand one scale to this shape.
            descale = descale[:1] if descale.stride(0) == 0 else descale
        descales.append(descale)
    coded = [name for name, x in arrays.items() if x.dtype in FP8]
    if not coded:
        return None
    if all(descale is None for descale in given):
        raise Error(f"{coded[0]} holds FP8, so give q_descale, k_descale or v_descale")
    if q.dtype == torch.float8_e5m2:
        raise Error("q holds float8_e5m2, but an FP8 q must hold float8_e4m3fn")
    if k.shape[1] == 0 or q.shape[1] % k.shape[1]:
        raise Error(f"q has {q.shape[1]} heads, which is no multiple of k's {k.shape[1]}")
    return Descales(*descales) if batch else Descales(None, None, None)


def _view(x: Tensor, descale: Tensor | None) -> Operand:
    """x has its heads on axis 1."""
    if x.dtype not in FP8:
        return x
    if descale is None:
        return Quantized(x)
    return Quantized(x, descale[:, :, None] if x.ndim == 3 else descale[:, :, None, None])


def _for_rows(descale: Tensor, q: Tensor, offsets: Tensor | None) -> Tensor:
    """An entry for each query head, and with `offsets` for each token."""
    if offsets is not None and descale.shape[0] != 1:
        tokens = torch.arange(q.shape[0], device=q.device)
        descale = descale[torch.bucketize(tokens, offsets[1:-1].contiguous(), right=True)]
    return descale[:, :, None].expand(-1, -1, q.shape[1] // descale.shape[1]).flatten(1)


def operands(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    descales: Descales | None,
    *,
    shared: bool = False,
    offsets: Tensor | None = None,
) -> Operands:
    """The arrays are as `attention` takes them, and `offsets` are those of a ragged q.

    `shared` says that the first axis of k and v is not the sequence.
    """
    if descales is None:
        return Operands(q, k, v)
    of_q, of_k, of_v = descales
    after = None
    if shared and of_k is not None and of_k.shape[0] != 1:
        if q.dtype not in FP8:
            raise Error(
                "k_descale has a row for each sequence and their keys share one array, which needs "
                "an FP8 q; if the rows are equal, expand one of them"
            )
        of_q, of_k = of_k if of_q is None else of_q * of_k, None
    if shared and of_v is not None and of_v.shape[0] != 1:
        after, of_v = _for_rows(of_v, q, offsets), None
        after = after[:, :, None] if q.ndim == 3 else after[:, None, :, None]
    of_q = None if of_q is None else _for_rows(of_q, q, offsets)
    return Operands(_view(q, of_q), _view(k, of_k), _view(v, of_v), after)


def written(cache: Tensor, new: Tensor, descale: Tensor | None) -> tuple[Operand, Tensor]:
    """The two sides of an append. New codes are stored as they are, and floats are quantised."""
    if cache.dtype not in FP8:
        return cache, new
    if new.dtype in FP8:
        if new.dtype != cache.dtype:
            raise Error(f"new keys or values hold {new.dtype}, but their cache {cache.dtype}")
        return Quantized(cache), new.bfloat16()
    if descale is None or descale.shape[0] == 1:
        return _view(cache, descale), new
    if new.shape[:2] != descale.shape:
        raise Error(f"new keys and values need the sequences and heads {list(descale.shape)}")
    return Quantized(cache), new.float() / descale[:, :, None, None]

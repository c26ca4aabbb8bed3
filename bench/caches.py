"""Copies keys and values into other forms of cache."""

from collections.abc import Sequence
from typing import TypedDict

import torch
from torch import Tensor


class Paged(TypedDict):
    k: Tensor
    v: Tensor
    kv_lengths: Tensor
    page_table: Tensor


def integers(values: Sequence[int] | Sequence[Sequence[int]] | Tensor) -> Tensor:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def paged(k: Tensor, v: Tensor, size: int) -> Paged:
    """The arguments of `attention` for k and v `[B,Hkv,L,D]`, in pages in a random order."""
    batch, heads, n, dim = k.shape
    order = torch.randperm(batch * n // size, device="cuda")
    k, v = (
        x.view(batch, heads, -1, size, dim).transpose(1, 2).reshape(-1, heads, size, dim)[order]
        for x in (k, v)
    )
    return {
        "k": k,
        "v": v,
        "kv_lengths": integers([n] * batch),
        "page_table": order.argsort().view(batch, -1).int(),
    }


def exact_decode(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """One query a sequence, in f64."""
    batch, kv_heads, _, dim = k.shape
    scores: Tensor = q.double().view(batch, kv_heads, -1, dim) @ k.double().mT * dim**-0.5
    return (scores.softmax(-1) @ v.double()).view(q.shape)

"""The same keys and values in other forms of cache."""

from typing import Any

import torch


def integers(values: Any) -> Any:
    return torch.as_tensor(values, dtype=torch.int32, device="cuda")


def paged(k: Any, v: Any, size: int) -> dict[str, Any]:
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


def exact_decode(q: Any, k: Any, v: Any) -> Any:
    """One query a sequence, in f64."""
    batch, kv_heads, _, dim = k.shape
    scores = q.double().view(batch, kv_heads, -1, dim) @ k.double().mT * dim**-0.5
    return (scores.softmax(-1) @ v.double()).view(q.shape)

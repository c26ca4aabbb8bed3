"""The forms of cache that the tables read, and decode from them in f64."""

import itertools
import random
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


def starts_of(lengths: Sequence[int]) -> Tensor:
    """Where each starts when they are laid end to end, and then where the last ends."""
    return integers([0, *itertools.accumulate(lengths)])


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


def lengths_up_to(batch: int, most: int) -> list[int]:
    """One sequence has `most` keys. Several have from an eighth of that up to it."""
    draw = random.Random(batch * most)
    return [most] if batch == 1 else [draw.randint(most // 8, most) for _ in range(batch)]


def exact_decode(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """One query a sequence, in f64."""
    batch, kv_heads, _, dim = k.shape
    scores: Tensor = q.double().view(batch, kv_heads, -1, dim) @ k.double().mT
    weights = (scores * (scale or dim**-0.5)).softmax(-1)
    return (weights @ v.double()).view(*q.shape[:-1], -1)


class Pages:
    """Deals out all the pages of a pool, in a random order, to sequences of these lengths."""

    def __init__(self, lengths: Sequence[int], size: int, capacity: int = 0) -> None:
        """A row of the table has room for `capacity` keys, or else for the longest sequence's."""
        self.lengths, self.kv_lengths = lengths, integers(lengths)
        self.counts = [-(-n // size) for n in lengths]
        self.total = sum(self.counts)
        self.order = torch.randperm(self.total, device="cuda").int()
        self.owned = self.order.split(self.counts)
        self.table = self.order.new_zeros(
            len(lengths), -(-max(*self.counts, capacity // size) // 8) * 8
        )
        for row, pages in zip(self.table, self.owned, strict=True):
            row[: len(pages)] = pages

    def sequence(self, pool: Tensor, b: int) -> Tensor:
        """Its tokens `[Hkv,L,D]`, from a pool `[pages,Hkv,size,D]`."""
        return pool[self.owned[b]].transpose(0, 1).flatten(1, 2)[:, : self.lengths[b]]

    def exact_decode(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
        rows = [
            exact_decode(row, self.sequence(k, b)[None], self.sequence(v, b)[None], scale)
            for b, row in enumerate(q.split(1))
        ]
        return torch.cat(rows)


def random_lists(choices: Tensor, n: int) -> Tensor:
    """For each entry of `choices`, `n` different numbers below it, in a random order."""
    numbers = torch.arange(int(choices.max()), device="cuda")
    ranks = torch.rand(*choices.shape, len(numbers), device="cuda")
    return ranks.masked_fill_(numbers >= choices[..., None], -1).topk(n).indices.int()

"""Latent attention over listed keys: prefill in bf16, and decode from FP8 pages with a cold L2.

The queries are the last of their sequence. Each lists keys that it may see, in a random order.
"""

import functools
from collections.abc import Callable, Container, Iterator
from types import ModuleType

import torch
from torch import Tensor

import raddle
from bench.caches import Pages, exact_decode, random_lists
from bench.codes import fill_normal, row_values
from bench.deepseek import (
    DIM,
    HEADS,
    LATENT,
    LISTED,
    OPERATIONS,
    PAGE,
    SCALE,
    flashmla_decode,
    keys_seen,
)
from bench.measure import Cell, compare, normal, relative_error
from bench.peers import Call, if_installed

KEYS = (16384, 131072)
# Sequences, and the queries of each.
PREFILL, DECODE = (1, 4096), (128, 2)
# A token in FlashMLA's cache: the latent's codes, an f32 scale for each 128, and the rope in bf16.
TOKEN_BYTES = [512, 16, 128]


def _exact(q: Tensor, lists: Tensor, tokens_at: Callable[[Tensor], Tensor]) -> Tensor:
    """In f64, with each row of q `[B,Lq,H,D]` as a sequence whose keys are those that it lists."""
    parts = []
    for rows, listed in zip(*(x.flatten(0, 1).split(64) for x in (q, lists)), strict=True):
        k = tokens_at(listed)[:, None]
        parts.append(exact_decode(rows, k, k[..., :LATENT], SCALE))
    return torch.cat(parts).view(*q.shape[:-1], LATENT).transpose(1, 2)


def _compare(
    phase: str,
    keys: int,
    attend: Callable[..., Tensor],
    lists: Tensor,
    peer: Callable[[ModuleType], Call],
    exact: Tensor,
    rounds: int,
    only: Container[str],
) -> Cell:
    batch, queries, _ = lists.shape
    shuffled, ascending = (raddle.mask.select(x[:, None]) for x in (lists, lists.sort().values))
    return compare(
        {"phase": phase, "batch": batch, "queries": queries, "keys": keys},
        OPERATIONS * HEADS * lists.numel(),
        {
            "raddle": lambda: attend(mask=shuffled, scale=SCALE),
            **if_installed("FlashMLA", peer, only),
            # As `top_keys` gives them.
            "raddle, ascending lists": lambda: attend(mask=ascending, scale=SCALE),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=phase == "decode",
        only=only,
    )


def prefill_cell(keys: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    q, tokens = normal(*PREFILL, HEADS, DIM), normal(keys, DIM)
    lists, k = random_lists(keys_seen(*PREFILL, keys), LISTED), tokens[None, None]
    attend = functools.partial(raddle.attention, q.transpose(1, 2), k, k[..., :LATENT])

    def peer(flashmla: ModuleType) -> Call:
        arguments = q[0], tokens[:, None], lists[0, :, None], SCALE, LATENT
        return lambda: flashmla.flash_mla_sparse_fwd(*arguments)[0].transpose(0, 1)[None]

    exact = _exact(q, lists, lambda positions: tokens[positions])
    return _compare("prefill", keys, attend, lists, peer, exact, rounds, only)


def _parts_of(tokens: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    codes, scales, rope = tokens.split(TOKEN_BYTES, -1)
    return codes, scales.view(torch.float32), rope.view(torch.bfloat16)


def decode_cell(keys: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    q, pages = normal(*DECODE, HEADS, DIM), Pages([keys] * DECODE[0], PAGE)
    pool = torch.empty(pages.total, PAGE, 1, sum(TOKEN_BYTES), dtype=torch.uint8, device="cuda")
    codes, scales, rope = _parts_of(pool.transpose(1, 2))
    fill_normal(codes, scales)
    rope.normal_()
    v = raddle.Quantized(codes, scales, format="e4m3", block=(128,))
    attend = functools.partial(
        raddle.attention,
        q.transpose(1, 2),
        raddle.concat([v, rope]),
        v,
        kv_lengths=pages.kv_lengths,
        page_table=pages.table,
    )
    lists = random_lists(keys_seen(*DECODE, keys), LISTED)
    # Raddle's time includes this look-up, and FlashMLA's does not.
    slots = pages.table.gather(1, lists.flatten(1).long() // PAGE).view_as(lists) * PAGE
    slots += lists % PAGE

    def tokens_at(slots: Tensor) -> Tensor:
        codes, scales, rope = _parts_of(pool.flatten(0, 2)[slots])
        return torch.cat([row_values(codes, scales), rope.double()], -1)

    peer = functools.partial(flashmla_decode, q=q, pool=pool, slots=slots)
    return _compare("decode", keys, attend, lists, peer, _exact(q, slots, tokens_at), rounds, only)


def cells(rounds: int) -> Iterator[Cell]:
    return (cell(keys, rounds) for cell in (prefill_cell, decode_cell) for keys in KEYS)

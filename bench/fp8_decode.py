"""Decode from pages of E4M3, with a cold L2. Every contender reads the same values.

Each peer plans ahead, and has its fastest setting. FlashAttention-3 takes q in FP8, and FlashInfer
in bf16.
"""

from collections.abc import Container, Iterator

import torch
from torch import Tensor

import raddle
from bench import flash_attention, flash_infer
from bench.caches import Pages, lengths_up_to
from bench.codes import E4M3, with_one_scale
from bench.measure import (
    FP8_ATTENTION_LIMIT,
    FP8_PEER_LIMIT,
    Cell,
    Check,
    compare,
    normal,
    relative_error,
)
from bench.peers import if_installed

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
# Sequences, and the most keys of one.
SHAPES = [(1, 8192), (1, 65536), (16, 8192), (64, 4096), (256, 2048)]


def cell(batch: int, most: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    pages = Pages(lengths_up_to(batch, most), PAGE)
    q = normal(batch, HEADS, 1, DIM)
    k, v = (normal(pages.total, PAGE, KV_HEADS, DIM).transpose(1, 2) for _ in range(2))
    q8, k8, v8 = map(with_one_scale, (q, k, v))
    each = [
        raddle.Quantized(x.codes, torch.as_tensor(x.scales).expand(*k.shape[:3], 1).contiguous())
        for x in (k8, v8)
    ]
    exact = pages.exact_decode(q, k, v)

    def attend(*arrays: Tensor | raddle.Quantized[Tensor]) -> Tensor:
        q, k, v = arrays
        return raddle.attention(q, k, v, kv_lengths=pages.kv_lengths, page_table=pages.table)

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    rows, (k1, v1) = q[:, :, 0], (x.transpose(1, 2).to(E4M3) for x in (k, v))
    peers = if_installed(
        "FlashAttention-3",
        lambda peer: flash_attention.decode(peer, rows.to(E4M3), k1, v1, pages, (0, 1, 8, 32)),
        only,
    ) | if_installed("FlashInfer", lambda peer: flash_infer.decode(peer, rows, k1, v1, pages), only)
    return compare(
        {"batch": batch, "keys": most if batch == 1 else f"up to {most}"},
        4 * DIM * HEADS * sum(pages.lengths),
        {
            "raddle": lambda: attend(q, k8, v8),
            "raddle, FP8 q": lambda: attend(q8, k8, v8),
            "raddle, a scale a token": lambda: attend(q, *each),
            "raddle, bf16": lambda: attend(q, k, v),
            **peers,
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        checks={
            "raddle, FP8 q": Check(error_of, FP8_ATTENTION_LIMIT),
            **dict.fromkeys(peers, Check(error_of, FP8_PEER_LIMIT)),
        },
        bytes_read=2 * KV_HEADS * DIM * sum(pages.lengths),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

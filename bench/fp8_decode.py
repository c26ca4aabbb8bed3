"""Decode from pages of E4M3, against bf16 on the same values, with a cold L2."""

import random
from collections.abc import Container, Iterator

import torch
from torch import Tensor

import raddle
from bench.caches import exact_decode, integers
from bench.codes import with_one_scale
from bench.measure import FP8_ATTENTION_LIMIT, Cell, Check, compare, normal, relative_error

HEADS, KV_HEADS, DIM, PAGE = 32, 8, 128, 16
# Sequences, and the most keys of one. Several have lengths from an eighth of that up to it.
SHAPES = [(1, 8192), (1, 65536), (16, 8192), (64, 4096), (256, 2048)]


def cell(batch: int, most: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    draw = random.Random(batch * most)
    lengths = [most] if batch == 1 else [draw.randint(most // 8, most) for _ in range(batch)]
    counts = [-(-n // PAGE) for n in lengths]
    q = normal(batch, HEADS, 1, DIM)
    k, v = (normal(sum(counts), PAGE, KV_HEADS, DIM).transpose(1, 2) for _ in range(2))
    q8, k8, v8 = map(with_one_scale, (q, k, v))
    each = [
        raddle.Quantized(x.codes, torch.as_tensor(x.scales).expand(*k.shape[:3], 1).contiguous())
        for x in (k8, v8)
    ]
    table, given = integers([[0] * (-(-max(counts) // 8) * 8)] * batch), integers(lengths)
    exact = torch.empty_like(q, dtype=torch.float64)
    for b, pages in enumerate(torch.randperm(sum(counts), device="cuda").split(counts)):
        table[b, : counts[b]] = pages
        own = (x[pages].transpose(0, 1).flatten(1, 2)[None, :, : lengths[b]] for x in (k, v))
        exact[b] = exact_decode(q[b : b + 1], *own)[0]

    def attend(*arrays: Tensor | raddle.Quantized[Tensor]) -> Tensor:
        q, k, v = arrays
        return raddle.attention(q, k, v, kv_lengths=given, page_table=table)

    def error_of(result: Tensor) -> float:
        return relative_error(result, exact)

    return compare(
        {"batch": batch, "keys": most if batch == 1 else f"up to {most}"},
        4 * DIM * HEADS * sum(lengths),
        {
            "raddle": lambda: attend(q, k8, v8),
            "raddle, FP8 q": lambda: attend(q8, k8, v8),
            "raddle, a scale a token": lambda: attend(q, *each),
            "bf16": lambda: attend(q, k, v),
        },
        error_of,
        rounds,
        cold=True,
        only=only,
        checks={"raddle, FP8 q": Check(error_of, FP8_ATTENTION_LIMIT)},
        bytes_read=2 * KV_HEADS * DIM * sum(lengths),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in SHAPES:
        yield cell(*shape, rounds)

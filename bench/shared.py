"""Decode on a share of the GPU: plans for that share, against plans for 132 multiprocessors."""

import os
from collections.abc import Iterator
from unittest import mock

import torch
from torch.cuda.green_contexts import GreenContext

import raddle
from bench.caches import exact_decode
from bench.decode import SHAPES
from bench.measure import Cell, compare, normal, relative_error

# An H100's green contexts have multiples of 8, so the driver rounds neither.
SHARES = (80, 112)
# PyTorch's allocator keeps memory for each stream, so their contexts must last as long as it does.
_contexts: list[GreenContext] = []


def cell(
    share: int,
    stream: torch.cuda.Stream,
    batch: int,
    heads: int,
    kv_heads: int,
    n: int,
    dim: int,
    rounds: int,
) -> Cell:
    q, (k, v) = normal(batch, heads, 1, dim), normal(2, batch, kv_heads, n, dim)
    exact = exact_decode(q, k, v)

    def planned_for(count: int) -> torch.Tensor:
        with mock.patch.dict(os.environ, RADDLE_MULTIPROCESSORS=str(count)):
            return raddle.attention(q, k, v)

    # A green context's stream does not wait for the default one.
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        return compare(
            {
                "multiprocessors": share,
                "batch": batch,
                "heads": f"{heads}/{kv_heads}",
                "keys": n,
                "D": dim,
            },
            4 * dim * n * batch * heads,
            {"raddle": lambda: planned_for(share), "plans for 132": lambda: planned_for(132)},
            lambda result: relative_error(result, exact),
            rounds,
            cold=True,
        )


def cells(rounds: int) -> Iterator[Cell]:
    torch.cuda.synchronize()
    for share in SHARES:
        context = GreenContext.create(num_sms=share, device_id=torch.cuda.current_device())
        _contexts.append(context)
        stream = context.Stream()
        for shape in SHAPES:
            yield cell(share, stream, *shape, rounds)

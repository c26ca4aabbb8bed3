"""Decode over the blocks that each KV head lists, with a cold L2.

The peer is Raddle's dense call on a copy of the listed keys, which is made ahead.
"""

import itertools
from collections.abc import Container, Iterator

import torch

import raddle
from bench.caches import exact_decode, paged, random_lists
from bench.measure import Cell, compare, normal, relative_error

HEADS, KV_HEADS, DIM, KEYS, PAGE = 32, 8, 128, 65536, 16
BATCHES, LISTED, BLOCKS = (1, 32), (2048, 8192), (64, 128)


def cell(batch: int, listed: int, block: int, rounds: int, *, only: Container[str] = ()) -> Cell:
    q, (k, v) = normal(batch, HEADS, 1, DIM), normal(2, batch, KV_HEADS, KEYS, DIM)
    blocks = torch.full((batch, KV_HEADS, 1), KEYS // block, device="cuda")
    lists = random_lists(blocks, listed // block)
    positions = (lists[..., None] * block + torch.arange(block, device="cuda")).flatten(2)
    copies = [x.gather(2, positions[..., None].expand(-1, -1, -1, DIM)) for x in (k, v)]
    exact, pages = exact_decode(q, copies[0], copies[1]), paged(k, v, PAGE)
    mask = raddle.mask.select(lists, block=block)
    return compare(
        {"batch": batch, "listed keys": listed, "block": block},
        4 * DIM * HEADS * batch * listed,
        {
            "raddle": lambda: raddle.attention(q, k, v, mask=mask),
            f"raddle, pages of {PAGE}": lambda: raddle.attention(q, mask=mask, **pages),
            "dense": lambda: raddle.attention(q, *copies),
        },
        lambda result: relative_error(result, exact),
        rounds,
        cold=True,
        only=only,
        bytes_read=sum(x.nbytes for x in copies),
    )


def cells(rounds: int) -> Iterator[Cell]:
    for shape in itertools.product(BATCHES, LISTED, BLOCKS):
        yield cell(*shape, rounds)

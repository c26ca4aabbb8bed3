"""Steps in which every sequence decodes one token."""

import random
from collections.abc import Iterator

from bench.caches import Pages, lengths_up_to
from bench.measure import Cell
from bench.paged import PAGE, cell


def _long_tailed(count: int) -> list[int]:
    draw = random.Random(count)
    return [min(32768, 16 + int(draw.lognormvariate(7, 1.1))) for _ in range(count)]


# Each sequence's keys, and how many a row of the page table has room for, if that is more.
BATCHES = {
    "1 of 1,024": ([1024], 0),
    "1 of 8,192": ([8192], 0),
    "1 of 65,536": ([65536], 0),
    "4 of up to 8,192": (lengths_up_to(4, 8192), 0),
    "16 of up to 8,192": (lengths_up_to(16, 8192), 0),
    "64 of up to 4,096": (lengths_up_to(64, 4096), 0),
    "128 with a long tail": (_long_tailed(128), 0),
    "256 of up to 2,048": (lengths_up_to(256, 2048), 0),
    "31 of 500, and 100,000": ([500] * 31 + [100000], 0),
    "8 of up to 2,048, with room for 131,072": (lengths_up_to(8, 2048), 131072),
}


def cells(rounds: int) -> Iterator[Cell]:
    for heads in (32, 64):
        for name, (keys, capacity) in BATCHES.items():
            yield cell(name, heads, Pages(keys, PAGE, capacity), None, rounds)

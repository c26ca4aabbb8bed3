"""Steps that mix decodes, drafts and prompts. Decodes come first, as vLLM orders them."""

from collections.abc import Iterator

from bench.caches import Pages, lengths_up_to
from bench.measure import Cell
from bench.paged import PAGE, cell

_PROMPTS = [300, 700, 1500, 5000]
# Each sequence's queries, and its keys.
BATCHES = {
    "63 decodes, and a prompt of 2,048": ([1] * 63 + [2048], [*lengths_up_to(63, 4096), 2048]),
    "127 decodes, and 512 of a prompt's 8,192": (
        [1] * 127 + [512],
        [*lengths_up_to(127, 2048), 8192],
    ),
    "32 decodes, and 4 prompts": ([1] * 32 + _PROMPTS, lengths_up_to(32, 8192) + _PROMPTS),
    "64 decodes, and 8 times 128 on up to 16,384": (
        [1] * 64 + [128] * 8,
        lengths_up_to(64, 4096) + lengths_up_to(8, 16384),
    ),
    "16 prompts of up to 1,024": (lengths_up_to(16, 1024), lengths_up_to(16, 1024)),
    "32 times 4 drafts on up to 8,192": ([4] * 32, lengths_up_to(32, 8192)),
}


def cells(rounds: int) -> Iterator[Cell]:
    for heads in (32, 64):
        for name, (queries, keys) in BATCHES.items():
            yield cell(name, heads, Pages(keys, PAGE), queries, rounds)

"""Runs each kernel over the edges of arrays that have their allocations to themselves."""

import itertools

import torch

import raddle

MASKS = [None, raddle.mask.causal(), raddle.mask.window(100)]
LENGTHS = [(1, 1), (129, 127), (70, 515), (1100, 81), (5, 0), (193, 16384), (16384, 3), (257, 257)]

calls = 0
for dim, mask, gap, (lq, lk) in itertools.product((64, 128, 256), MASKS, (0, 1), LENGTHS):
    q, k, v, out = (
        torch.randn(2, heads, n, dim + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for heads, n in ((2, lq), (1, lk), (1, lk), (2, lq))
    )
    raddle.attention(q, k, v, mask=mask, return_lse=True, out=out)
    calls += 1

# Lengths and page ids of every kind, most of them out of range.
for page, lq, gap in itertools.product((1, 16, 256), (1, 200), (0, 1)):
    q = torch.randn(9, 4, lq, 128, device="cuda", dtype=torch.bfloat16)
    pool = torch.randn(7, 2, page, 128 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
    table = torch.randint(-3, 10, (9, 1024 // page), device="cuda", dtype=torch.int32)
    starts, lengths = torch.randint(-300, 1500, (2, 9), device="cuda")
    raddle.attention(q, pool, pool, kv_lengths=lengths, kv_starts=starts // 4, page_table=table)
    calls += 1
torch.cuda.synchronize()
assert raddle.stats().launches >= calls
print("calls:", calls)

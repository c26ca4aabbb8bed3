"""Runs each kernel over the edges of arrays that have their allocations to themselves."""

import itertools

import torch

import raddle

MASKS = [None, raddle.mask.causal(), raddle.mask.window(100)]
LENGTHS = [(1, 1), (129, 127), (70, 515), (1100, 81), (5, 0), (193, 16384), (16384, 3), (257, 257)]

for dim, mask, gap, (lq, lk) in itertools.product((64, 128, 256), MASKS, (0, 1), LENGTHS):
    q, k, v, out = (
        torch.randn(2, heads, n, dim + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for heads, n in ((2, lq), (1, lk), (1, lk), (2, lq))
    )
    raddle.attention(q, k, v, mask=mask, return_lse=True, out=out)
torch.cuda.synchronize()
print("launches:", raddle.stats().launches)

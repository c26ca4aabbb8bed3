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
    # So few items take the small tiles, unless the route is forced.
    route = "tiled" if mask is MASKS[1] else None
    raddle.attention(q, k, v, mask=mask, route=route, return_lse=True, out=out)
    calls += 1

# Lengths and page ids of every kind, most of them out of range.
for page, lq, gap in itertools.product((1, 16, 256), (1, 200), (0, 1)):
    q = torch.randn(9, 4, lq, 128, device="cuda", dtype=torch.bfloat16)
    pool = torch.randn(7, 2, page, 128 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
    table = torch.randint(-3, 10, (9, 1024 // page), device="cuda", dtype=torch.int32)
    starts, lengths = torch.randint(-300, 1500, (2, 9), device="cuda")
    raddle.attention(q, pool, pool, kv_lengths=lengths, kv_starts=starts // 4, page_table=table)
    calls += 1


def junk(low, high, *shape):
    return torch.randint(low, high, shape, device="cuda")


# Bad offsets, slots and positions, with enough keys for the device to plan.
for rows, invariant, gap in itertools.product((5, 700), (False, True), (0, 1)):
    q, k, v, pool, other, flat, whole = (
        torch.randn(*shape, 128 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for shape in [(rows, 4), (rows, 2), (rows, 2), (7, 2, 16), (7, 2, 9), (9000, 2), (40, 4, 2)]
    )
    offsets, angles = (
        junk(-2, rows + 3, 41).sort()[0] - junk(0, 2, 41),
        torch.randn(9, 20, device="cuda"),
    )
    pages = {"page_table": junk(-3, 10, 40, 600), "kv_lengths": junk(-300, 10000, 40)}
    options = {"mask": MASKS[1], "invariant": invariant, "return_lse": True}
    parts = [
        raddle.attention(q, pool, pool, q_offsets=offsets, **pages, **options),
        raddle.attention(
            q, flat, flat, q_offsets=offsets, kv_offsets=junk(-9, 9100, 41), **options
        ),
    ]
    raddle.attention(whole, pool, pool, **pages, **options)
    raddle.merge(*zip(*parts, strict=True))
    raddle.rope(q, angles, angles, junk(-3, 12, rows), interleaved=invariant, out=q)
    raddle.append_kv(
        pool, None, k, None, junk(-3, 9700, 40), q_offsets=offsets, page_table=pages["page_table"]
    )
    raddle.append_kv(pool, None, v, None, slots=junk(-3, 130, rows))
    raddle.copy_kv(pool, other, junk(-3, 20, 7))
    calls += 8

# And for tables that are too small for their indices, or empty.
for lq, size, gap in itertools.product((3, 200), (0, 1, 50), (0, 1)):
    q, k = (
        torch.randn(3, 2, n, 128 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for n in (lq, 700)
    )
    table = raddle.table(torch.randn(size, device="cuda"))
    mask = raddle.mask.document(junk(0, 2, 2, size)) | raddle.mask.tree(
        junk(0, 2, size, 2, size) > 0
    )
    raddle.attention(
        q,
        k,
        k,
        mask=mask,
        score=lambda s, b, h, p, j, table=table: s + table[j - p],
        bias=torch.randn(lq, 90, device="cuda"),
        sinks=torch.randn(2, device="cuda"),
        kv_lengths=junk(-9, 800, 3),
    )
    raddle.build_mask(MASKS[2], lq, 129 + size, like=q)
    calls += 1

# Biases and mask arrays, with rows of every alignment, on long sequences and on many short ones.
for (batch, lq, lk), gap in itertools.product([(2, 130, 304), (2, 70, 515), (150, 49, 49)], (0, 1)):
    q, k = (
        torch.randn(batch, 2, n, 40 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for n in (lq, lk)
    )
    raddle.attention(q, k, k, bias=torch.randn(lq, lk, device="cuda").bfloat16(), route="tiled")
    raddle.attention(q, k, k, mask=raddle.mask.array(junk(0, 2, lq, lk) > 0), route="tiled")
    calls += 2

# Experts, with offsets and ids of every kind.
for tokens, gate, gap in itertools.product((1, 700), ("first", "interleaved"), (0, 1)):
    x, w_in, w_out = (
        torch.randn(*shape, last + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for *shape, last in [(tokens, 72), (5, 72, 80), (5, 72, 40)]
    )
    weights, _ = raddle.moe_route(x, 3, groups=(4, 2))
    raddle.moe(x, w_in, w_out.mT, weights, junk(-2, 8, tokens, 3), gate=gate, b_in=w_in[:, 0])
    raddle.grouped_matmul(x, w_in, junk(-9, tokens + 9, 6))
    calls += 3

# Wide types and heads, and scores in memory.
for dtype, dim, route, step in [
    (torch.float32, 33, "tiled", 1),
    (torch.float64, 130, "split", 1),
    (torch.float16, 328, "split", 1),
    (torch.bfloat16, 72, "composed", 1),
    (torch.bfloat16, 72, "tiled", 2),
]:
    for lq, lk in LENGTHS[:5]:
        q, k = (
            torch.randn(2, 2, n, dim * step, device="cuda", dtype=dtype)[..., ::step]
            for n in (lq, lk)
        )
        raddle.attention(
            q,
            k,
            k,
            mask=MASKS[2],
            route=route,
            max_scratch_bytes=99999,
            kv_lengths=junk(-9, lk + 9, 2),
        )
        calls += 1
torch.cuda.synchronize()
assert raddle.stats().launches >= calls
print("calls:", calls)

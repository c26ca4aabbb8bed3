"""Runs each kernel over the edges of arrays that have their allocations to themselves.

With the arguments PART and PARTS, it runs only that part of each loop.
"""

import itertools
import sys

import torch

import raddle

MASKS = [None, raddle.mask.causal(), raddle.mask.window(100)]
LENGTHS = [(1, 1), (129, 127), (70, 515), (1100, 81), (5, 0), (193, 16384), (16384, 3), (257, 257)]
PART, PARTS = map(int, sys.argv[1:] or (0, 1))
LOOPS = itertools.count()


def share(cases):
    """Neighbouring cases have the same kernels, so a part takes a run of them."""
    cases, turn = list(cases), (PART + next(LOOPS)) % PARTS
    return cases[len(cases) * turn // PARTS : len(cases) * (turn + 1) // PARTS]


calls = 0
for dim, mask, gap, (lq, lk) in share(itertools.product((64, 128, 256), MASKS, (0, 1), LENGTHS)):
    q, k, v, out = (
        torch.randn(2, heads, n, dim + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for heads, n in ((2, lq), (1, lk), (1, lk), (2, lq))
    )
    # So few items take the small tiles, unless the route is forced.
    route = "tiled" if mask is MASKS[1] else None
    raddle.attention(q, k, v, mask=mask, route=route, return_lse=True, out=out)
    calls += 1

# Lengths and page ids of every kind, most of them out of range.
for page, lq, gap in share(itertools.product((1, 16, 256), (1, 200), (0, 1))):
    q = torch.randn(9, 4, lq, 128, device="cuda", dtype=torch.bfloat16)
    pool = torch.randn(7, 2, page, 128 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
    table = torch.randint(-3, 10, (9, 1024 // page), device="cuda", dtype=torch.int32)
    starts, lengths = torch.randint(-300, 1500, (2, 9), device="cuda")
    raddle.attention(q, pool, pool, kv_lengths=lengths, kv_starts=starts // 4, page_table=table)
    calls += 1


def junk(low, high, *shape):
    return torch.randint(low, high, shape, device="cuda")


# Bad offsets, slots and positions, with enough keys for the device to plan.
for rows, invariant, gap in share(itertools.product((5, 700), (False, True), (0, 1))):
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
for lq, size, gap in share(itertools.product((3, 200), (0, 1, 50), (0, 1))):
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
for (batch, lq, lk), gap in share(
    itertools.product([(2, 130, 304), (2, 70, 515), (150, 49, 49)], (0, 1))
):
    q, k = (
        torch.randn(batch, 2, n, 40 + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for n in (lq, lk)
    )
    raddle.attention(q, k, k, bias=torch.randn(lq, lk, device="cuda").bfloat16(), route="tiled")
    raddle.attention(q, k, k, mask=raddle.mask.array(junk(0, 2, lq, lk) > 0), route="tiled")
    calls += 2

# Experts, with offsets and ids of every kind.
for tokens, gate, gap in share(itertools.product((1, 700), ("first", "interleaved"), (0, 1))):
    x, w_in, w_out = (
        torch.randn(*shape, last + gap, device="cuda", dtype=torch.bfloat16)[..., gap:]
        for *shape, last in [(tokens, 72), (5, 72, 80), (5, 72, 40)]
    )
    weights, _ = raddle.moe_route(x, 3, groups=(4, 2))
    raddle.moe(x, w_in, w_out.mT, weights, junk(-2, 8, tokens, 3), gate=gate, b_in=w_in[:, 0])
    raddle.grouped_matmul(x, w_in, junk(-9, tokens + 9, 6))
    calls += 3

# Wide types and heads, and scores in memory.
for dtype, dim, route, step in share(
    [
        (torch.float32, 33, "tiled", 1),
        (torch.float64, 130, "split", 1),
        (torch.float16, 328, "split", 1),
        (torch.bfloat16, 72, "composed", 1),
        (torch.bfloat16, 72, "tiled", 2),
    ]
):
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


def normal(*shape):
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16)


def coded(format, *shape, block=None, **options):
    """Finite codes, with an f32 scale for each `block` of a row, or else for the whole row."""
    codes = junk(0, 100, *shape).to(torch.int8 if format == "int8" else torch.uint8)
    block = block or shape[-1]
    scales = torch.rand(*shape[:-1], -(-shape[-1] // block), device="cuda") / 64
    return raddle.Quantized(codes, scales, format=format, block=(block,), **options)


def bad_pages(size):
    """For three sequences in a pool of seven pages. Only the first is sure to be in range."""
    table, lengths = junk(-3, 10, 3, 600 // size), junk(-9, 700, 3)
    table[0], lengths[0] = table[0] % 7, 515
    return {"page_table": table, "kv_lengths": lengths}


# Caches of eight bits: widened, and multiplied in FP8.
for format, fp8_q in share([("e4m3", False), ("int8", False), ("e4m3", True)]):
    few, many = (coded(format, 3, 4, n, 128) if fp8_q else normal(3, 4, n, 128) for n in (3, 131))
    k, v = (coded(format, 3, 2, 515, 128) for _ in range(2))
    raddle.attention(many, k, v, mask=MASKS[1], route="tiled")
    k, v = (coded(format, 7, 2, 16, 128) for _ in range(2))
    raddle.attention(few, k, v, **bad_pages(16))
    calls += 2

# Writes that read their scales or choose them, and a last block that is short.
for format, scaling in share([("e4m3", "fixed"), ("e4m3", "pow2"), ("int8", "absmax")]):
    k, v = (coded(format, 7, 2, 16, 72, block=32, scaling=scaling) for _ in range(2))
    raddle.append_kv(k, v, normal(37, 2, 72), normal(37, 2, 72), slots=junk(-3, 130, 37))
    calls += 1
for format, block in share([("e4m3", (128,)), ("e5m2", (16, 32)), ("int8", None)]):
    raddle.dequantize(raddle.quantize(normal(3, 37, 201), format, block=block), "bfloat16")
    calls += 2


def expert_weights(format, n, k):
    """Those of five experts, `[E,K,N]`, as checkpoints have FP8 in blocks, MXFP4 and INT4."""
    block = {"e4m3": (128, 128), "e2m1": (1, 32), "uint4": (1, 128)}[format]
    codes = junk(0, 100, 5, n, k if format == "e4m3" else k // 2).byte()
    scales = torch.rand(5, -(-n // block[0]), -(-k // block[1]), device="cuda") / 64
    if format != "e4m3":
        scales = junk(118, 124, *scales.shape).byte() if format == "e2m1" else scales.bfloat16()
    zeros = 8 if format == "uint4" else None
    return raddle.Quantized(codes, scales, format=format, block=block, zeros=zeros).mT


for format, quantize in share([("e4m3", None), ("e4m3", "e4m3"), ("e2m1", None), ("uint4", None)]):
    w_in, w_out = expert_weights(format, 320, 288), expert_weights(format, 288, 160)
    for tokens in (3, 333):
        weights, ids = torch.rand(tokens, 3, device="cuda"), junk(-2, 8, tokens, 3)
        raddle.moe(normal(tokens, 288), w_in, w_out, weights, ids, quantize=quantize)
    x = coded("e4m3", 333, 288, block=128) if quantize else normal(333, 288)
    raddle.grouped_matmul(x, w_in, junk(-9, 342, 6).sort()[0])
    calls += 3

# Latent caches: one pool, two pools, and tokens of 656 bytes. Each is written, read whole, and read
# through lists with repeats and with entries that name nothing.
one, latent = normal(7, 1, 64, 576), normal(7, 1, 64, 512)
raw = torch.zeros(7, 1, 64, 656, device="cuda", dtype=torch.uint8)
packed = raddle.Quantized(
    raw[..., :512],
    raw[..., 512:528].view(torch.float32),
    format="e4m3",
    block=(128,),
    scaling="pow2",
)
for k, v, heads in share(
    [
        (one, one[..., :512], 128),
        (raddle.concat([latent, normal(7, 1, 64, 64)]), latent, 17),
        (raddle.concat([packed, raw[..., 528:].view(torch.bfloat16)]), packed, 70),
    ]
):
    raddle.append_kv(k, None, normal(301, 1, 576), None, slots=junk(-3, 460, 301))
    for mask in (MASKS[1], raddle.mask.select(junk(-9, 700, 3, 1, 3, 77))):
        raddle.attention(normal(3, heads, 3, 576), k, v, mask=mask, **bad_pages(64))
    calls += 3
k = normal(1, 1, 515, 576)
for mask in share((MASKS[1], raddle.mask.select(junk(-9, 600, 1, 1, 5, 131).int()))):
    raddle.attention(normal(1, 70, 5, 576), k, k[..., :512], mask=mask)
    calls += 1

# Enough latent sequences, with room for enough keys, to be balanced and merged by many heads.
for heads in share([24]):
    k, pages = normal(7, 1, 64, 576), junk(-3, 10, 40, 140)
    q, lengths = normal(40, heads, 1, 576), junk(-900, 9900, 40)
    raddle.attention(q, k, k[..., :512], page_table=pages, kv_lengths=lengths, return_lse=True)
    calls += 1

# Listed keys and listed blocks, of which the last is short.
for (block, n), paged, lq in share(itertools.product([(1, 77), (64, 5)], (False, True), (1, 37))):
    k, v = (normal(7, 2, 16, 128) if paged else normal(3, 2, 515, 128) for _ in range(2))
    mask = raddle.mask.select(junk(-2, 700 // block, 3, 2, lq, n), block=block) & MASKS[1]
    raddle.attention(normal(3, 8, lq, 128), k, v, mask=mask, **(bad_pages(16) if paged else {}))
    calls += 1

# Lists that are shorter and longer than a row's keys.
for fp8, (lq, n, paged) in share(
    itertools.product((False, True), [(37, 77, False), (3, 601, True)])
):
    q, k = (
        coded("e4m3", *shape, 128) if fp8 else normal(*shape, 128)
        for shape in [(3, 64 if fp8 else 5, lq), (7, 1, 64) if paged else (3, 1, 515)]
    )
    weights = torch.randn(q.shape[:3], device="cuda")
    raddle.top_keys(q, k, weights, n, mask=MASKS[1], **(bad_pages(64) if paged else {}))
    calls += 1
torch.cuda.synchronize()
assert raddle.stats().launches >= calls
print("calls:", calls)

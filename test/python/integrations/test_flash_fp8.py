"""The stand-ins for FlashAttention on FP8 arrays, with FlashAttention-3's descales."""

import itertools

import numpy as np
import pytest
import torch

import raddle
from support import exact_attention, wide

E4M3 = torch.float8_e4m3fn
HEADS, KV_HEADS, DIM, PAGE = 4, 2, 64, 8
QUERIES, KEYS = [5, 0, 1, 9], [21, 3, 40, 9]
BATCH = len(KEYS)
# An FP8 q allows softmax weights of FP8.
FP8_LIMIT, LIMIT = 0.04, 8e-3


def codes(*shape):
    return (4 * torch.randn(shape)).to(E4M3)


def descales(uniform=False, names="qkv"):
    """Each sequence's differ by a factor of up to 4, unless they are `uniform`."""
    drawn = [2 ** (2 * torch.rand(1 if uniform else BATCH, KV_HEADS)) / 8 for _ in names]
    return {f"{x}_descale": s.expand(BATCH, -1) for x, s in zip(names, drawn, strict=True)}


def offsets(lengths):
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)


def exact(qs, ks, vs, scales):
    """Causal attention for each sequence's `[L,H,D]`, as rows `[total,H,D]`, and their lse."""
    outs, lses = [], []
    for b, arrays in enumerate(zip(qs, ks, vs, strict=True)):
        values = []
        for name, x in zip("qkv", arrays, strict=True):
            scale = scales.get(f"{name}_descale", torch.ones(BATCH, KV_HEADS))[b]
            scale = scale.repeat_interleave(x.shape[1] // KV_HEADS)
            values.append((x.double() * scale[:, None]).transpose(0, 1)[None])
        out, lse = exact_attention(*values, window=0)
        outs.append(out[0].swapaxes(0, 1))
        lses.append(lse[0].T)
    return np.concatenate(outs), np.concatenate(lses)


def check(out, expected, limit=FP8_LIMIT):
    assert out.dtype == torch.bfloat16
    error = wide(out).reshape(expected.shape) - expected
    assert np.linalg.norm(error) < limit * np.linalg.norm(expected)


def paged(sequences):
    """A pool with each sequence's rows, in pages in reverse order, and its table."""
    width = max(KEYS) // PAGE + 1
    pool = torch.zeros(BATCH, width * PAGE, KV_HEADS, DIM)
    for row, x in zip(pool, sequences, strict=True):
        row[: len(x)] = x.float()
    table = torch.arange(BATCH * width, dtype=torch.int32).flip(0).view(BATCH, width)
    return pool.view(-1, PAGE, KV_HEADS, DIM).flip(0).to(E4M3), table


@pytest.mark.parametrize("names", ["qkv", "kv"])
def test_dense(device, names):
    q, k, v = codes(BATCH, 7, HEADS, DIM), *codes(2, BATCH, 30, KV_HEADS, DIM)
    scales = descales(names=names)
    # Without its descale, q counts as it is.
    q = q if "q" in names else (q.float() / 4).to(E4M3)
    out, lse, _ = raddle.torch.flash_attn_func(
        q, k, v, causal=True, return_attn_probs=True, **scales
    )
    expected = exact(q, k, v, scales)
    check(out, expected[0])
    np.testing.assert_allclose(wide(lse.transpose(1, 2).flatten(0, 1)), expected[1], atol=0.05)


def test_packed(device):
    qkv, scales = codes(BATCH, 9, 3, KV_HEADS, DIM), descales()
    out = raddle.torch.flash_attn_qkvpacked_func(qkv, causal=True, **scales)
    check(out, exact(*qkv.unbind(2), scales)[0])


@pytest.mark.parametrize("uniform", [False, True])
@pytest.mark.parametrize("form", ["ragged", "seqused", "paged"])
def test_varlen(device, form, uniform):
    q, scales = codes(sum(QUERIES), HEADS, DIM), descales(uniform)
    k, v = codes(2, sum(KEYS), KV_HEADS, DIM)
    used = [n - (form == "seqused") * (n > 9) for n in KEYS]
    ks, vs = ([x[:n] for x, n in zip(y.split(KEYS), used, strict=True)] for y in (k, v))
    given = {"cu_seqlens_k": offsets(KEYS)}
    if form == "seqused":
        given["seqused_k"] = torch.tensor(used, dtype=torch.int32)
    elif form == "paged":
        (k, given["block_table"]), (v, _) = paged(ks), paged(vs)

    def call():
        return raddle.torch.flash_attn_varlen_func(q, k, v, starts, causal=True, **given, **scales)

    starts = offsets(QUERIES)
    out = call()
    check(out, exact(q.split(QUERIES), ks, vs, scales)[0])
    if form == "paged":
        assert torch.equal(torch.compile(call, fullgraph=True, backend="aot_eager")(), out)


@pytest.mark.parametrize(
    ("form", "fp8_q", "uniform"),
    [("rows", True, False), ("rows", False, False), ("pages", True, False), ("pages", False, True)],
)
def test_a_cache_is_appended_to(device, form, fp8_q, uniform):
    scales = descales(uniform, "qkv" if fp8_q else "kv")
    old = [[codes(n, KV_HEADS, DIM) for n in KEYS] for _ in "kv"]
    q, new = codes(BATCH, 2, HEADS, DIM), codes(2, BATCH, 2, KV_HEADS, DIM)
    stored = new
    if not fp8_q:
        q, new = (q.float() / 4).bfloat16(), (new.float() / 4).bfloat16()
        divisors = torch.stack([scales["k_descale"], scales["v_descale"]])[:, :, None, :, None]
        stored = (new / divisors).to(E4M3)
    whole = [
        [torch.cat([a.float(), b.float()]) for a, b in zip(*pair, strict=True)]
        for pair in zip(old, stored, strict=True)
    ]

    def caches(both):
        pools = [paged(sequences)[0] for sequences in both]
        rows = [x.float().flip(0).view(BATCH, -1, KV_HEADS, DIM).to(E4M3) for x in pools]
        return pools if form == "pages" else rows

    given, table = caches(old), paged(old[0])[1] if form == "pages" else None
    out = raddle.torch.flash_attn_with_kvcache(
        q,
        *given,
        *new,
        cache_seqlens=torch.tensor(KEYS, dtype=torch.int32),
        block_table=table,
        causal=True,
        **scales,
    )
    for cache, expected in zip(given, caches(whole), strict=True):
        assert torch.equal(cache.float(), expected.float())
    check(out, exact(q, *whole, scales)[0], FP8_LIMIT if fp8_q else LIMIT)


def test_a_16_bit_q_and_k_are_rotated_before_an_fp8_cache(device):
    q, k, v = torch.randn(3, BATCH, 1, KV_HEADS, DIM).bfloat16()
    cos, sin = torch.rand(2, 64, DIM // 2).bfloat16()
    cache, scales = codes(2, BATCH, 48, KV_HEADS, DIM), descales(names="kv")
    lengths, copy = torch.tensor(KEYS, dtype=torch.int32), cache.clone()
    call = raddle.torch.flash_attn_with_kvcache
    out = call(q, *cache, k, v, cos, sin, lengths, **scales)
    q, k = (
        raddle.rope(x.transpose(1, 2), cos, sin, lengths[:, None], interleaved=True).transpose(1, 2)
        for x in (q, k)
    )
    assert torch.equal(out, call(q, *copy, k, v, cache_seqlens=lengths, **scales))


ONES = torch.ones(BATCH, KV_HEADS)


@pytest.mark.parametrize(
    ("q", "given", "message"),
    [
        (E4M3, {}, "q holds FP8, so give q_descale"),
        (E4M3, {"q_descale": torch.ones(BATCH, HEADS)}, r"q_descale has shape \[4, 4\]"),
        (E4M3, {"k_descale": ONES.double()}, "k_descale must be a tensor of float32"),
        (E4M3, {"v_descale": 0.5}, "v_descale must be a tensor"),
        (torch.float8_e5m2, {"q_descale": ONES}, "must hold float8_e4m3fn"),
        (torch.bfloat16, {"q_descale": ONES}, "q_descale is given, but q holds torch.bfloat16"),
        (
            torch.bfloat16,
            {"k_descale": ONES, "cache_batch_idx": torch.arange(BATCH)},
            "which needs an FP8 q",
        ),
        (
            E4M3,
            {"k_descale": ONES, "rotary_cos": torch.ones(9, 8), "rotary_sin": torch.ones(9, 8)},
            "rotary_cos cannot turn",
        ),
    ],
)
def test_refusals_leave_the_cache_alone(q, given, message):
    caches, new = torch.zeros(2, BATCH, 8, KV_HEADS, DIM).to(E4M3), codes(BATCH, 1, KV_HEADS, DIM)
    q = torch.ones(BATCH, 1, HEADS, DIM).to(q)
    with pytest.raises(raddle.Error, match=message):
        raddle.torch.flash_attn_with_kvcache(q, *caches, new, new, cache_seqlens=3, **given)
    assert not caches.float().any()

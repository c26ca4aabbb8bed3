"""Values that are the first channels of their keys, and heads that two halves share."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS, Batch
from codes import Coded, CodedBatch, coded_like, exact_quantize, get, pick, put, rng_for, viewed
from support import assert_close, check_with_the_reference, exact_attention, wide
from variants import check_variant, masks, scores


def plan_of(batch, **options):
    return raddle.plan(batch.q, batch.k, batch.v, **batch.options, **options)


@pytest.mark.parametrize(
    ("heads", "lq", "page", "cuts"),
    [(16, 1, 64, ()), (128, 2, 16, ()), (8, [3, 1, 70], 1, ()), (16, 2, 64, (512,))],
)
def test_deepseeks_sizes(router, heads, lq, page, cuts):
    rng = np.random.default_rng(0)
    batch = Batch(router, rng, [700, 0, 129], lq=lq, heads=(heads, 1), dim=576, page=page)
    batch.share(512, cuts)
    assert plan_of(batch).shares_kv
    if router.plans == "sm_90a":
        assert "one tile for k and v, the values in two halves" in str(plan_of(batch))
    check_variant(batch, masks(router, rng, 3, heads, 70, 700)["causal"], scale=0.07)


@pytest.mark.parametrize(
    ("heads", "lq", "options"),
    [((24, 1), 5, {}), ((40, 2), [9, 1, 0, 7], {}), ((24, 1), 5, {"partitions": 6})],
)
def test_the_parts_of_many_queries_are_merged(backend, heads, lq, options):
    rng = np.random.default_rng(0)
    batch = Batch(
        backend, rng, [1300, 0, 70, 400], lq=lq, heads=heads, dim=328, page=16, spare=7000
    )
    sinks = rng.standard_normal(heads[0]).astype(np.float32)
    check_variant(batch.share(264, ()), None, sinks=sinks, route="split", **options)


@pytest.mark.parametrize("seed", range(12))
def test_any_shared_values(backend, seed):
    rng = rng_for(backend, seed)
    dim, channels, cuts = pick(
        rng,
        [
            (576, 512, ()),
            (576, 512, (512,)),
            (512, 512, ()),
            (400, 300, (128, 320)),
            (360, 264, (320,)),
            (320, 256, ()),
            (96, 64, (64,)),
            (72, 40, (48,)),
            (64, 64, ()),
        ],
    )
    layout = pick(rng, [*LAYOUTS, "ragged"])
    heads, lengths = pick(rng, [(8, 1), (6, 2), (72, 1)]), rng.integers(0, 500, 2).tolist()
    lq = pick(rng, [1, 4, 70, [2, 66]])
    batch = Batch(
        backend,
        rng,
        lengths,
        pick(rng, [None, [n // 5 for n in lengths]]),
        lq=lq,
        heads=heads,
        dim=dim,
        page=None if layout == "ragged" else pick(rng, [None, 1, 24, 64]),
        layout=layout,
        dtype=pick(rng, [bfloat16, bfloat16, np.float16, np.float32]),
    ).share(channels, cuts)
    assert plan_of(batch).shares_kv
    check_variant(
        batch,
        pick(rng, [None, *masks(backend, rng, 2, heads[0], np.max(lq), 500).values()]),
        pick(rng, [None, None, *scores(backend, rng, heads[0]).values()]),
        softcap=pick(rng, [None, 2.5]),
        bias=pick(rng, [None, None, rng.standard_normal((1, 500), np.float32)]),
        sinks=pick(rng, [None, rng.standard_normal(heads[0]).astype(np.float32)]),
        **pick(rng, [{}, {"route": "tiled"}, {"invariant": True}, {"partitions": 3}]),
    )


def token_parts(rng, latent):
    """FlashMLA's FP8 token: 512 codes, their 4 scales and 64 bf16, in 656 bytes."""
    coded = coded_like(rng, latent[..., :512], "e4m3", (128,), (*latent.shape[:-1], 4))
    fields = coded.codes, coded.scales, latent[..., 512:]
    raw = np.concatenate([np.ascontiguousarray(x).view(np.uint8) for x in fields], axis=-1)
    scales = raw[..., 512:528].view(np.float32)
    return [Coded(raw[..., :512], scales, "e4m3", (128,)), raw[..., 528:].view(bfloat16)]


CODES = {
    "656 bytes": token_parts,
    "one scale": lambda rng, x: [coded_like(rng, x, "e4m3", sizes=None)],
    "a scale for each token": lambda rng, x: [coded_like(rng, x, "int8", sizes=(*x.shape[:-1], 1))],
    "codes and rope": lambda rng, x: [
        coded_like(rng, x[..., :512], "e5m2", sizes=(*x.shape[:-1], 1)),
        x[..., 512:],
    ],
}


@pytest.mark.parametrize("name", CODES)
def test_quantised_latents(backend, name):
    rng = np.random.default_rng(0)
    batch = CodedBatch(
        backend,
        rng,
        [300, 70],
        lq=2,
        heads=(40, 1),
        dim=576,
        page=64,
        code=lambda x: CODES[name](rng, x),
        q_cut=512 if name == "codes and rope" else 0,
    ).share(512)
    assert plan_of(batch).shares_kv
    if backend.plans == "sm_90a":
        assert "element by element" not in str(plan_of(batch))
    check_variant(batch, masks(backend, rng, 2, 40, 2, 300)["causal"], lse_error=2e-2)


def test_a_token_of_656_bytes_is_written_and_read(backend):
    rng = np.random.default_rng(0)
    raw = put(backend, np.full((2, 1, 64, 656), 0xFF, np.uint8))
    scales, rope = viewed(raw[..., 512:528], np.float32), viewed(raw[..., 528:], bfloat16)
    codes = raddle.Quantized(raw[..., :512], scales, format="e4m3", block=(128,), scaling="pow2")
    cache = raddle.concat([codes, rope])
    q, new = (backend.normal(rng, (2, heads, n, 576), bfloat16) for heads, n in ((8, 1), (1, 50)))
    raddle.append_kv(cache, None, new, None, 0)
    lengths = backend.put(np.int32([50, 50]))
    out = raddle.attention(q, cache, cache[..., :512], kv_lengths=lengths)
    latent = exact_quantize(get(new)[..., :512], "e4m3", (128,), "pow2").values()
    keys = np.concatenate([latent, wide(new)[..., 512:]], axis=-1)
    assert_close(out, exact_attention(q, keys, latent)[0])


@pytest.mark.parametrize(("dim", "channels"), [(512, 512), (576, 512), (300, 384)])
def test_wide_heads_with_values_of_their_own(backend, dim, channels):
    rng = np.random.default_rng(0)
    for lq in (150, 2):
        q, k, v = (
            backend.normal(rng, (1, heads, rows, size), bfloat16)
            for heads, rows, size in ((4, lq, dim), (2, 400, dim), (2, 400, channels))
        )
        plan = raddle.plan(q, k, v)
        assert not plan.shares_kv
        assert ("share their scores" in str(plan)) == (backend.plans == "sm_90a")
        out = raddle.attention(q, k, v, mask=raddle.mask.causal())
        assert_close(out, exact_attention(q, k, v, window=0)[0])


@pytest.mark.parametrize("form", ["one pool", "two pools", *CODES])
def test_invariant_bits_are_those_of_a_copy(router, form):
    rng = np.random.default_rng(0)
    q, latent = (
        rng.standard_normal((2, heads, rows, 576), np.float32).astype(bfloat16)
        for heads, rows in ((16, 2), (1, 1100))
    )
    plain = {"one pool": [latent], "two pools": [latent[..., :512], latent[..., 512:]]}
    parts = plain.get(form) or CODES[form](rng, latent)

    def stored():
        copy = lambda _, x: router.put(x.copy()) if isinstance(x, np.ndarray) else x  # noqa: E731
        given = [x.on(router, move=copy) if isinstance(x, Coded) else copy(0, x) for x in parts]
        return raddle.concat(given) if len(given) > 1 else given[0]

    q, k = router.put(q), stored()
    values = k[..., :512], stored()[..., :512]
    assert [raddle.plan(q, k, v).shares_kv for v in values] == [True, False]
    shared, apart = (raddle.attention(q, k, v, invariant=True, return_lse=True) for v in values)
    for ours, theirs in zip(shared, apart, strict=True):
        np.testing.assert_array_equal(wide(ours), wide(theirs))


@pytest.mark.parametrize("channels", [32, 48])
@pytest.mark.parametrize("under_jit", [False, True])
@pytest.mark.parametrize("shared_first", [False, True])
def test_values_that_only_look_like_the_last_calls_view(backend, channels, under_jit, shared_first):
    rng = np.random.default_rng(0)
    # Each case has shapes of its own, so that its first call is the first with its key.
    rows = 40 + 2 * under_jit + shared_first
    q, k, other = (backend.normal(rng, (1, 2, rows, 48), np.float16) for _ in range(3))
    attend = raddle.jit(raddle.attention) if under_jit else raddle.attention
    for source in [k, k, other, other, k, other][0 if shared_first else 2 :]:
        v = source[..., :channels]
        assert_close(attend(q, k, v), exact_attention(q, k, v)[0])


def test_a_repeated_latent_call_takes_its_shortcut(monkeypatch):
    q, cache = np.ones((1, 4, 1, 48), np.float32), np.ones((1, 1, 9, 48), np.float32)
    raddle.attention(q, cache, cache[..., :32])
    monkeypatch.setattr(raddle._native, "prepare", None)
    other = 2 * cache
    assert (raddle.attention(q, other, other[..., :32]) == 2).all()


def test_what_is_no_view_of_the_first_channels():
    rng = np.random.default_rng(0)
    q, pool = (rng.standard_normal((1, 1, n, 256), np.float32) for n in (2, 20))
    k, codes = pool[:, :, :10], rng.integers(-9, 9, (1, 1, 10, 256), np.int8)
    scales = rng.uniform(0.01, 0.1, (1, 1, 10, 4)).astype(np.float32)

    def coded(channels, scales, block=(64,)):
        return raddle.Quantized(codes[..., :channels], scales, block=block)

    cases = [
        (k, k[..., 8:]),
        (k, k[..., ::2]),
        (k, pool[:, :, ::2]),
        (coded(256, 0.1), coded(128, 0.2)),
        (coded(256, scales), coded(128, scales[..., :1])),
        (coded(256, scales), coded(128, scales[..., 2:])),
        (coded(256, scales), coded(128, scales, block=(32,))),
        (raddle.concat([k[..., :64], k[..., 64:]]), raddle.concat([k[..., :32], k[..., 64:]])),
    ]
    for keys, values in cases:
        assert not raddle.plan(q, keys, values).shares_kv
        plain = (x if isinstance(x, np.ndarray) else raddle.dequantize(x) for x in (keys, values))
        assert_close(raddle.attention(q, keys, values), exact_attention(q, *plain)[0])


def test_meta_tensors_share_by_their_storage():
    import torch

    q, k, other = torch.empty(3, 1, 1, 4, 576, device="meta")
    shares = [raddle.plan(q, k, x[..., :512], target="sm_90a").shares_kv for x in (k, other)]
    assert shares == [True, False]


def test_the_op_against_the_reference(backend, tmp_path):
    q, pool = "tensor<2x16x3x576xbf16>", "!raddle.cache<2x1x200x{}xbf16, bnsh>"
    latent, rope, keys = (pool.format(n) for n in (512, 64, 576))
    out = "tensor<2x16x3x512xbf16>"
    text = f"""func.func @f(%q: {q}, %latent: {latent}, %rope: {rope}) -> {out} {{
      %k = raddle.concat %latent, %rope : {latent}, {rope} -> {keys}
      %v = raddle.channels %k : {keys} -> {latent}
      %out = raddle.attention %q, %k, %v : {q}, {keys}, {latent} -> {out}
      return %out : {out}
    }}"""
    check_with_the_reference(backend, tmp_path, text, [], "--random")

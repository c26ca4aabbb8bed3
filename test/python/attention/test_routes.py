"""Every valid call on every route, every type and head dim, and the cap on scratch."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS, STRIDED, Batch
from support import HALVES, assert_close, check_attention, exact_attention, launches_of, wide
from variants import check_variant, combine, masks, scores

TYPES = [*HALVES, np.float32, np.float64]
ROUTES = ["tiled", "split", "composed"]


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


def least_scratch(error):
    return int(re.fullmatch(r"max_scratch_bytes is \d+, but .* at least (\d+)", str(error))[1])


def random_call(backend, rng, dtype):
    """A Batch, and the rest of a call: as `check_variant` takes it, and as `plan` does."""
    dims = [int(pick(rng, rng.integers(1, 577), rng.integers(1, 130), 64, 128)) for _ in range(2)]
    dims = pick(rng, dims, dims, dims[:1] * 2)
    heads = pick(rng, (1, 1), (2, 2), (3, 1), (8, 2))
    lengths = [int(n) for n in rng.integers(0, pick(rng, 90, 700), rng.integers(1, 4))]
    queries = [int(n) for n in rng.integers(1, pick(rng, 3, 20, 170), len(lengths))]
    layout = pick(rng, "ragged", *LAYOUTS, *STRIDED, *STRIDED)
    batch = Batch(
        backend,
        rng,
        lengths,
        pick(rng, None, [n // 3 for n in lengths]),
        lq=pick(rng, queries, max(queries), max(queries)),
        heads=heads,
        dim=max(dims),
        page=None if layout == "ragged" else pick(rng, None, None, 1, 16, 24),
        layout=layout,
        dtype=dtype,
    )
    batch.q, batch.k = batch.q[..., : dims[0]], batch.k[..., : dims[0]]
    batch.v = batch.v[..., : dims[1]]
    kinds = masks(backend, rng, len(lengths), heads[0], max(queries), max(lengths) + 30)
    bands = [kinds[name] for name in ("causal", "window", "band", "chunked")]
    variant = {
        "seen": pick(rng, None, pick(rng, *bands), combine(rng, list(kinds.values()), 1)),
        "score": pick(rng, None, None, None, scores(backend, rng, heads[0])["smooth"]),
        "softcap": pick(rng, None, None, 1.7),
        "sinks": pick(rng, None, None, rng.standard_normal(heads[0])),
    }
    return (
        batch,
        variant,
        {
            "mask": variant["seen"] and variant["seen"].ours,
            "score": variant["score"] and variant["score"].ours,
            "softcap": variant["softcap"],
            **batch.options,
        },
    )


@pytest.mark.parametrize("seed", range(16))
def test_any_call_on_each_route_within_the_planned_scratch(router, scratch_taken, seed):
    rng = np.random.default_rng([seed, len(router.plans), router.on_gpu])
    batch, variant, same = random_call(router, rng, TYPES[seed % 4])
    for route in ROUTES:
        arrays, options = (batch.q, batch.k, batch.v), {"route": route}
        free = raddle.plan(*arrays, **same, **options)
        cap = pick(rng, None, 1 + int(free.scratch_bytes * rng.random()))
        try:
            plan = raddle.plan(*arrays, **same, **options, max_scratch_bytes=cap)
        except raddle.Error as error:
            assert least_scratch(error) > cap
            cap = least_scratch(error)
            plan = raddle.plan(*arrays, **same, **options, max_scratch_bytes=cap)
        check_variant(batch, **variant, **options, max_scratch_bytes=cap)
        assert plan.route == route
        assert plan.max_intermediate <= plan.scratch_bytes == scratch_taken[-1] <= (cap or 1 << 40)
        assert plan.scratch_bytes == free.scratch_bytes or plan.capped


def arrays(backend, lq, lk, dims=(64, 64), dtype=bfloat16, heads=(4, 2), batch=2):
    rng = np.random.default_rng(0)
    shapes = [(heads[0], lq, dims[0]), (heads[1], lk, dims[0]), (heads[1], lk, dims[1])]
    return [backend.normal(rng, (batch, *shape), dtype) for shape in shapes]


@pytest.mark.parametrize("dims", [(72, 72), (96, 64), (192, 128), (64, 320), (512, 512)], ids=str)
def test_unusual_head_dims_are_fused(router, dims):
    for lq in (1, 300):
        q, k, v = arrays(router, lq, 333, dims, batch=1)
        check_attention(q, k, v, 0, route="split" if lq == 1 else "tiled")
        assert raddle.plan(q, k, v).route != "composed"


def test_values_that_are_a_view_of_the_keys(router):
    q, k, _ = arrays(router, 2, 700, (576, 1), heads=(128, 1), batch=1)
    check_attention(q, k, k[..., :512], 0, scale=0.04)


def test_the_widest_heads_are_composed(router):
    q, k, v = arrays(router, 70, 90, (1100, 1030), batch=1)
    check_attention(q, k, v, 0)
    assert raddle.plan(q, k, v).route == "composed"
    for option in ({"route": "tiled"}, {"invariant": True}, {"partitions": 2}):
        with pytest.raises(raddle.Error, match=r"q has head dim 1100, .* only the composed route"):
            raddle.attention(q, k, v, **option)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("dim", [64, 128])
def test_wide_types_keep_their_precision(router, dtype, dim):
    for lq, lk in [(1, 3000), (300, 300)]:
        q, k, v = arrays(router, lq, lk, (dim, dim), dtype)
        _, lse = check_attention(q / 3, k / 3, v / 3, 0, scale=1 / 3)
        assert_close(lse, exact_attention(q / 3, k / 3, v, 0, 1 / 3)[1])


def test_f64_through_rope_append_and_merge(backend):
    q, k, v = (x / 3 for x in arrays(backend, 5, 40, dtype=np.float64))
    caches = [backend.nans(k.shape, np.float64) for _ in range(2)]
    turns = np.random.default_rng(0).random((9, 32))
    cos, sin, at = (backend.put(x) for x in (np.cos(turns), np.sin(turns), np.arange(5)))
    back = raddle.rope(raddle.rope(q, cos, sin, at), cos, -sin, at)
    assert_close(back, wide(q))
    raddle.append_kv(*caches, k, v, backend.put(np.zeros(2, np.int32)))
    parts = [
        raddle.attention(q, *(x[:, :, half] for x in caches), return_lse=True)
        for half in (slice(17), slice(17, None))
    ]
    for ours, exact in zip(
        raddle.merge(*zip(*parts, strict=True)), exact_attention(q, k, v), strict=True
    ):
        assert_close(ours, exact)


@pytest.mark.parametrize("lq", [1, 300])
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_strided_and_repeated_channels(backend, dtype, lq):
    q, k, v = arrays(backend, lq, 200, (128, 1), dtype)
    q, k, v = q[..., ::2], k[..., 1::2], backend.broadcast(abs(v[:1, :1]), (2, 2, 200, 64))
    whole = backend.nans((2, 4, lq, 192), dtype)
    check_attention(q, k, v, 0, out=whole[..., 1::3])
    assert np.isnan(wide(whole)).sum() == 2 * 4 * lq * 128
    assert "strided: q, k, v must be read element by element" in str(raddle.plan(q, k, v))


def test_a_cap_makes_the_composed_blocks_even_and_as_large_as_fit(router, scratch_taken):
    q, k, v = arrays(router, 320, 500, heads=(1, 1), batch=1)
    free = raddle.plan(q, k, v, route="composed")
    assert (free.scratch_bytes, free.max_intermediate, free.capped) == (640_000, 640_000, False)
    expected = exact_attention(q, k, v)[0]
    # Four fifths would fit, but two blocks are needed either way.
    for cap, blocks, most in [(640_000, 1, 640_000), (512_000, 2, 384_000), (128_000, 5, 128_000)]:
        options = {"route": "composed", "max_scratch_bytes": cap}
        plan = raddle.plan(q, k, v, **options)
        out, launches = launches_of(lambda options=options: raddle.attention(q, k, v, **options))
        assert_close(out, expected)
        assert (launches, plan.capped) == (2 * blocks, blocks > 1)
        assert scratch_taken[-1] == plan.scratch_bytes <= most


def test_a_window_narrows_the_composed_keys(router):
    q, k, v = arrays(router, 100, 5000)
    check_attention(q, k, v, 30, route="composed")
    whole, narrow = (
        raddle.plan(q, k, v, route="composed", mask=mask).scratch_bytes
        for mask in (None, raddle.mask.window(30))
    )
    assert narrow < whole / 50


def test_a_cap_takes_fewer_partitions(router, scratch_taken):
    q, k, v = arrays(router, 1, 5000, batch=1)
    free = raddle.plan(q, k, v)
    each = free.scratch_bytes // free.partitions
    for cap, partitions in [(free.scratch_bytes, free.partitions), (4 * each - 1, 3), (1, 1)]:
        plan = raddle.plan(q, k, v, max_scratch_bytes=cap)
        assert (plan.partitions, plan.capped) == (partitions, partitions < free.partitions)
        check_attention(q, k, v, max_scratch_bytes=cap)
        assert scratch_taken[-1] == plan.scratch_bytes <= cap


@pytest.mark.parametrize(
    "options", [{"route": "composed"}, {"partitions": 3}, {"invariant": True}], ids=str
)
def test_a_cap_that_nothing_fits_names_the_bytes_that_would(backend, options):
    q, k, v = arrays(backend, 2, 3000)
    named = []
    for call in (raddle.plan, raddle.attention):
        with pytest.raises(raddle.Error) as refusal:
            call(q, k, v, max_scratch_bytes=100, **options)
        named.append(least_scratch(refusal.value))
    assert named[0] == named[1]
    check_attention(q, k, v, max_scratch_bytes=named[0], **options)
    with pytest.raises(raddle.Error, match=f"at least {named[0]}$"):
        raddle.attention(q, k, v, max_scratch_bytes=named[0] - 1, **options)


@pytest.mark.parametrize("name", ["by head", "document"])
def test_a_cap_makes_a_block_map_coarser_and_then_drops_it(backend, scratch_taken, name):
    rng = np.random.default_rng(0)
    batch = Batch(backend, rng, [3000, 700], lq=[260, 2], heads=(4, 2), page=16)
    seen = masks(backend, rng, 2, 4, 260, 3000)[name]
    arrays, options = (batch.q, batch.k, batch.v), {"mask": seen.ours, **batch.options}
    with pytest.raises(raddle.Error) as refusal:
        raddle.plan(*arrays, **options, max_scratch_bytes=1, partitions=1)
    least, most = (
        least_scratch(refusal.value),
        raddle.plan(*arrays, **options, partitions=1).scratch_bytes,
    )
    for cap in (least, (2 * least + most) // 3):
        check_variant(batch, seen, max_scratch_bytes=cap, partitions=1)
    assert least == scratch_taken[0] < scratch_taken[1] <= cap < most


def test_the_block_map_of_a_million_tokens_obeys_the_cap():
    q = np.broadcast_to(np.zeros(128, np.float16), (1, 32, 1 << 20, 128))
    by_head = raddle.mask.where(lambda b, h, p, j: (p - j) // 4096 % 32 == h)
    assert raddle.plan(q, q, q, mask=by_head, target="sm_90a").scratch_bytes > 8 << 30
    for cap in (64 << 20, 1 << 20):
        plan = raddle.plan(q, q, q, mask=by_head, target="sm_90a", max_scratch_bytes=cap)
        assert plan.capped and plan.scratch_bytes <= cap


@pytest.mark.parametrize(("dim", "most"), [(64, 1024), (128, 256)])
def test_a_narrow_window_takes_small_tiles(backend, dim, most):
    rng = np.random.default_rng(0)
    q, k, v = (backend.normal(rng, (1, heads, 2200, dim), np.float16) for heads in (2, 1, 1))
    for window, rows in ((most, 64), (most + 1, 192 if dim == 64 else 128)):
        plan = raddle.plan(q, k, v, mask=raddle.mask.window(window), route="tiled", target="sm_90a")
        assert f"tiled: {rows} rows" in str(plan)
        check_attention(q, k, v, window, route="tiled")

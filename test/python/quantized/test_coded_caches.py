"""Attention over quantised and joined keys and values, and the writes of such caches."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS
from codes import (
    E4M3,
    E8M0,
    ON_GPU_PLANS,
    SCALE_TYPES,
    TYPES,
    Coded,
    CodedBatch,
    as_scales,
    assert_holds,
    assert_same,
    blocks_in,
    coded_like,
    cuts,
    encode,
    exact_quantize,
    get,
    joined,
    meaning,
    pick,
    put,
    random_coded,
    rng_for,
    scattered,
    spread,
    values_of,
    viewed,
)
from raddle import Quantized
from support import LIMITS, assert_close, exact_attention, wide
from variants import Variant, check_variant, masks, scores

CAUSAL = Variant(raddle.mask.causal(), lambda at: at.j <= at.p)
SIZES = {
    "number": lambda shape: None,
    "tensor": lambda shape: (),
    "head": lambda shape: (shape[1], *[1] * (len(shape) - 2)),
    "token": lambda shape: (*shape[:-1], 1),
}


def check(batch, *arguments, **options):
    # A kernel may round the keys to the type of q, which moves their scores.
    slack = max(1e-3, 4 * LIMITS[np.dtype(batch.dtype).name])
    check_variant(batch, *arguments, lse_error=slack, **options)


def scaled_by(rng, format, each):
    return lambda x: [coded_like(rng, x, format, sizes=SIZES[each](x.shape))]


@pytest.mark.parametrize("route", ["tiled", "split", "composed"])
@pytest.mark.parametrize("form", ["dense", "paged", "ragged"])
def test_no_route_ignores_the_scales(backend, route, form):
    shape, options = {
        "dense": ((1, 1, 2, 1), {}),
        "paged": ((2, 1, 1, 1), {"page_table": [[0, 1]], "kv_lengths": [2]}),
        "ragged": ((2, 1, 1), {"kv_offsets": [0, 2]}),
    }[form]
    k, v = (
        Quantized(put(backend, np.array(codes, E4M3).reshape(shape)), scale)
        for codes, scale in (([0, 4], 0.25), ([2, 6], 0.5))
    )
    q = backend.put(np.ones((1, 1, 1, 1), np.float32))
    options = {name: backend.put(np.int32(x)) for name, x in options.items()}
    out, lse = raddle.attention(q, k, v, scale=1.0, route=route, return_lse=True, **options)
    assert (out.item(), lse.item()) == pytest.approx((2.462117, 1.313262), rel=2e-6)


@pytest.mark.parametrize(("dim", "rows"), [(1, 1), (128, 1), (128, 130)])
def test_fp8_sums_stay_right_over_many_keys(backend, dim, rows):
    def filled(length, value):
        return Quantized(put(backend, np.full((1, 1, length, dim), value, E4M3)), dtype="float32")

    v = filled(131072, 1.125)
    out = raddle.attention(filled(rows, 0), v, v, scale=1.0, route="tiled" if rows > 1 else None)
    assert (wide(out) == 1.125).all()


@ON_GPU_PLANS
@pytest.mark.parametrize(
    ("format", "each", "dim", "page", "dtype"),
    [
        ("e4m3", "number", 128, None, bfloat16),
        ("e4m3", "tensor", 64, 16, np.float16),
        ("e4m3", "head", 128, 64, bfloat16),
        ("e4m3", "token", 128, 16, bfloat16),
        ("e4m3", "token", 256, None, np.float16),
        ("e4m3", "head", 192, None, bfloat16),
        ("e5m2", "head", 256, 128, bfloat16),
        ("int8", "token", 64, None, bfloat16),
        ("int8", "head", 128, 1, np.float16),
    ],
)
def test_the_usual_caches_in_decode_and_prefill(backend, format, each, dim, page, dtype):
    rng = np.random.default_rng(0)
    given = {"code": scaled_by(rng, format, each), "dim": dim, "page": page, "dtype": dtype}
    for lq, lengths in [(1, [2500, 1, 0, 700]), (3, [130, 64]), (300, [300, 555])]:
        check(CodedBatch(backend, rng, lengths, lq=lq, **given), CAUSAL)


@pytest.mark.parametrize("seed", range(6))
def test_random_caches(router, seed):
    rng = rng_for(router, seed)
    count, dtype = rng.integers(1, 4), pick(rng, [bfloat16, bfloat16, np.float16, np.float32])
    lengths = [int(pick(rng, [0, 1, 17, 129, 300, 1100])) for _ in range(count)]
    rows = [int(pick(rng, [1, 1, 4, 33, 150])) for _ in range(count)]
    layout, heads = pick(rng, [*LAYOUTS, "ragged"]), pick(rng, [(1, 1), (4, 4), (6, 2), (8, 1)])
    ragged = layout == "ragged"

    def code(x):
        slices = cuts(rng, x.shape[-1], pick(rng, [1, 1, 2, 4]), pick(rng, [1, 16, 16]))
        plain = len(slices) > 1 or rng.random() < 0.2
        return [
            x[..., cut] if plain and rng.random() < 0.4 else random_coded(rng, x[..., cut])
            for cut in slices
        ]

    batch = CodedBatch(
        router,
        rng,
        lengths,
        [int(rng.integers(n + 1)) for n in lengths] if rng.random() < 0.3 else None,
        code=code,
        q_cut=pick(rng, [0, 0, 0, 5]),
        lq=rows if rng.random() < 0.3 else rows[0],
        heads=heads,
        dim=pick(rng, [7, 40, 64, 128, 136]),
        page=None if ragged else pick(rng, [None, None, 1, 5, 16, 64]),
        layout=layout,
        dtype=dtype,
    )
    most = rows[0] if batch.q_offsets is None else max(rows)
    each = masks(router, rng, count, heads[0], most, batch.clean.shape[3])
    check(
        batch,
        pick(rng, [None, each["causal"], each[pick(rng, list(each))]]),
        pick(rng, [None, None, scores(router, rng, heads[0])["alibi"]]),
        softcap=pick(rng, [None, None, 20.0]),
        sinks=pick(rng, [None, None, rng.standard_normal(heads[0], np.float32)]),
        route=pick(rng, [None, None, "tiled", "split", "composed"]),
    )


@ON_GPU_PLANS
def test_slots_before_a_window_may_hold_garbage(backend):
    rng = np.random.default_rng(0)
    window = Variant(raddle.mask.window(100), lambda at: (at.j <= at.p) & (at.p - at.j < 100))
    for lq in (1, 70):
        code = scaled_by(rng, "e4m3", "token")
        check(CodedBatch(backend, rng, [777, 90], lq=lq, page=16, window=100, code=code), window)


def test_an_invariant_row_has_the_same_bits_in_any_batch(backend):
    rng = np.random.default_rng(0)
    k = coded_like(rng, rng.standard_normal((3, 2, 2100, 64)), "e4m3", sizes=(3, 2, 2100, 1))
    k, q = k.on(backend), backend.normal(rng, (3, 8, 4, 64), bfloat16)
    whole = raddle.attention(q, k, k, invariant=True)
    one = raddle.attention(q[1:2, :, 3:], k[1:2], k[1:2], invariant=True)
    assert_same(one, get(whole)[1:2, :, 3:])


@ON_GPU_PLANS
@pytest.mark.parametrize(
    ("dim", "each", "lq", "lk"),
    [
        (128, "number", 300, 300),
        (128, "number", 2, 131072),
        (64, "head", 200, 1000),
        (256, "token", 130, 500),
        (256, "token", 1, 3000),
        (256, "block", 70, 200),
    ],
)
def test_a_q_in_fp8(backend, dim, each, lq, lk):
    rng = np.random.default_rng(0)

    def draw(heads, length):
        x = rng.standard_normal((1, heads, length, dim), np.float32)
        if each == "block":
            return exact_quantize(x, "e4m3", (128,))
        return coded_like(rng, x, "e4m3", sizes=SIZES[each](x.shape))

    heads = 1 if lk > 100000 else 2
    coded = draw(2 * heads, lq), draw(heads, lk), draw(heads, lk)
    out = backend.nans((1, 2 * heads, lq, dim), np.float16)
    given = (x.on(backend, "float16") for x in coded)
    _, lse = raddle.attention(*given, mask=raddle.mask.causal(), return_lse=True, out=out)
    exact, exact_lse = exact_attention(*(x.values() for x in coded), window=0)
    assert_close(out, exact, 0.04)
    np.testing.assert_allclose(wide(lse), exact_lse, atol=0.05)


@pytest.mark.parametrize("lq", [1, 130])
@pytest.mark.parametrize("coded", [False, True])
def test_queries_in_registers_last_through_every_step(backend, coded, lq):
    """A tile of q is as large as one of weights here, and ptxas 13.0 gave both one place."""
    rng = np.random.default_rng(0)

    def draw(length, format):
        x = rng.standard_normal((1, 2, length, 64), np.float32)
        return coded_like(rng, x, format, sizes=SIZES["head"](x.shape))

    q, k, v = draw(lq, "e4m3"), draw(500, "e5m2"), draw(500, "e5m2")
    values = q.values().astype(bfloat16)
    given = q.on(backend, "bfloat16") if coded else backend.put(values)
    out = raddle.attention(given, *(x.on(backend, "bfloat16") for x in (k, v)), partitions=1)
    assert_close(out, exact_attention(q.values() if coded else values, k.values(), v.values())[0])


@pytest.mark.parametrize("route", ["tiled", "split"])
@pytest.mark.parametrize("power", [-80, 0, 80])
def test_a_bf16_q_may_lie_outside_f16(backend, power, route):
    rng = np.random.default_rng(0)
    k, v = (
        coded_like(rng, x, "e4m3", sizes=SIZES["head"](x.shape))
        for x in rng.standard_normal((2, 1, 2, 300, 128), np.float32)
    )
    # Each row has a size of its own, and one is all zeros.
    q = rng.standard_normal((1, 2, 70, 128)) * 2.0 ** rng.integers(-30, 2, (70, 1))
    q[:, :, 5] = 0
    q = q.astype(bfloat16)
    caches = (x.on(backend, "bfloat16") for x in (k, v))
    given = backend.put(q * bfloat16(2.0**power))
    out = raddle.attention(given, *caches, scale=2.0**-power / 16, route=route)
    assert_close(out, exact_attention(wide(q) * 128**0.5 / 16, k.values(), v.values())[0])


@ON_GPU_PLANS
@pytest.mark.parametrize("each", ["head", "token"])
@pytest.mark.parametrize(("place", "lead"), [(0, 13), (70000, 13), (0, 90), (131071, 90)])
def test_many_small_weights_count_beside_a_large_one(backend, each, place, lead):
    """After a lead of 13, the other weights are too small for E4M3, yet a fifth of the sum."""
    rng = np.random.default_rng(0)
    k, v = rng.standard_normal((2, 1, 1, 131072, 64), np.float32) / 4
    k[..., place, 0], v[..., 1] = lead, 4
    v[..., place, 1] = 0
    ones = np.ones(SIZES[each](k.shape), np.float32)
    k, v = (Coded(encode(x, "e4m3"), ones, "e4m3", ()) for x in (k, v))
    q = rng.standard_normal((1, 4, 1, 64)).astype(bfloat16)
    q[..., 0] = 8
    caches = (x.on(backend, "bfloat16") for x in (k, v))
    out, lse = raddle.attention(backend.put(q), *caches, partitions=1, return_lse=True)
    exact, exact_lse = exact_attention(q, k.values(), v.values())
    assert_close(out, exact)
    # That is as if the keys were rounded to bf16.
    np.testing.assert_allclose(wide(lse), exact_lse, rtol=2**-9)


@pytest.mark.parametrize(
    ("dtype", "format", "options", "paired"),
    [
        (bfloat16, E4M3, {}, True),
        (bfloat16, E4M3, {"invariant": True}, False),
        (bfloat16, np.int8, {}, False),
        (np.float16, E4M3, {}, False),
    ],
)
def test_which_decodes_take_pairs_of_codes(dtype, format, options, paired):
    k, q = Quantized(np.zeros((4, 2, 8192, 128), format)), np.zeros((4, 8, 1, 128), dtype)
    assert ("pairs of FP8" in str(raddle.plan(q, k, k, target="sm_90a", **options))) == paired


@pytest.mark.parametrize(
    ("dim", "rows", "paired"),
    [
        (64, 12288, False),
        (112, 12288, False),
        (128, 1024, False),
        (128, 12288, True),
        (144, 8192, False),
        (160, 8192, True),
        (256, 8192, True),
    ],
)
def test_which_prefills_take_pairs_of_codes(dim, rows, paired):
    """Up to 128 channels, only tall tiles do."""
    k, q = Quantized(np.zeros((1, 2, rows, dim), E4M3)), np.zeros((1, 8, rows, dim), bfloat16)
    assert ("pairs of FP8" in str(raddle.plan(q, k, k, target="sm_90a"))) == paired


@pytest.mark.parametrize("format", ["e4m3", "int8"])
def test_a_q_in_fp8_over_pages_with_garbage(backend, format):
    rng = np.random.default_rng(0)
    code = scaled_by(rng, format, "head")
    batch = CodedBatch(backend, rng, [400, 31, 900], lq=[200, 1, 4], dim=128, page=16, code=code)
    q = coded_like(rng, get(batch.q), "e4m3", sizes=(*batch.q.shape[:-1], 1))
    out = raddle.attention(q.on(backend), batch.k, batch.v, **batch.options)
    for b, (_, end) in enumerate(batch.spans):
        keys = batch.clean[:, b : b + 1, :, :end]
        exact = exact_attention(batch.sequence(q.values(), b), *keys)[0]
        assert_close(batch.sequence(out, b), exact, 0.04)


def test_a_plan_takes_views():
    k = Quantized(np.zeros((4, 2, 8192, 128), E4M3), np.ones((2, 1, 1), np.float32))
    for lq, route in [(1, "split"), (8192, "tiled")]:
        q = np.zeros((4, 8, lq, 128), bfloat16)
        plan = raddle.plan(q, k, raddle.concat([k[..., :64], k[..., 64:]]), target="sm_90a")
        assert plan.route == route
        assert plan.scratch_bytes < k.codes.nbytes / 4


def test_new_sizes_and_scales_compile_nothing():
    def attend(batch, length, scale):
        codes = np.full((4, 2, 50, 16), 2, np.int8)[:batch, :, :length]
        k = Quantized(codes, scale)
        v = Quantized(codes, np.full((batch, 2, length, 1), scale, np.float32))
        assert np.allclose(
            raddle.attention(np.ones((batch, 2, 1, 16), np.float32), k, v), 2 * scale
        )

    attend(3, 20, 0.5)
    before = raddle.stats()
    attend(1, 1, 0.25)
    attend(4, 50, 3.0)
    assert (
        raddle.stats().compiles + raddle.stats().cache_hits == before.compiles + before.cache_hits
    )


def empty_cache(rng, shape, format, scaling, block, each="token", dtype=np.float32):
    """It holds garbage, and with a fixed scaling has scales that suit values of size 1."""
    sizes = (*shape[:-1], blocks_in(shape, block)[-1]) if block else SIZES[each](shape)
    scales = 0.013 if sizes is None else as_scales(rng.uniform(0.01, 0.05, sizes), dtype)
    codes = rng.integers(0, 0x7B, shape, np.uint8)
    return Coded(codes, scales, format, block, scaling=scaling)


def random_cache(rng, shape):
    scaling, block = pick(rng, ["fixed", "absmax", "pow2"]), pick(rng, [(), (), (5,), (32,)])
    types = {"fixed": SCALE_TYPES, "absmax": [np.float32], "pow2": [np.float32, E8M0, np.uint8]}
    each = pick(rng, list(SIZES)) if scaling == "fixed" else "token"
    format = pick(rng, list(TYPES))
    cache = empty_cache(rng, shape, format, scaling, block, each, pick(rng, types[scaling]))
    cache.codes = scattered(rng, cache.codes.view(pick(rng, [np.uint8, TYPES[format]])), False)
    if not isinstance(cache.scales, float):
        cache.scales = scattered(rng, cache.scales)
    return cache


def after_writing(cache, places, rows):
    """A copy of a part, with the `rows` `[n,H,D]` at the `places`: n pages and n slots."""
    at = places[0], slice(None), places[1]
    if not isinstance(cache, Coded):
        written = cache.copy()
        written[at] = rows
        return written
    codes, scales = cache.codes.view(np.uint8).copy(), cache.scales
    if cache.scaling == "fixed":
        divisors = spread(meaning(scales), codes.shape, cache.block)[at]
        codes[at] = encode(rows.astype(np.float32) / divisors, cache.format)
    else:
        made = exact_quantize(rows, cache.format, cache.block or rows.shape[-1:], cache.scaling)
        codes[at], scales = made.codes, scales.copy()
        scales[at] = as_scales(made.scales, scales.dtype)
    return Coded(codes, scales, cache.format, cache.block)


def expected_parts(parts, places, rows):
    edges = np.cumsum([(x.codes if isinstance(x, Coded) else x).shape[-1] for x in parts])
    pieces = np.split(rows, edges[:-1], axis=-1)
    return [after_writing(x, places, piece) for x, piece in zip(parts, pieces, strict=True)]


def assert_written(view, parts):
    for actual, expected in zip(getattr(view, "parts", [view]), parts, strict=True):
        (assert_holds if isinstance(expected, Coded) else assert_same)(actual, expected)


def random_parts(rng, shape, dtype):
    slices = cuts(rng, shape[-1], pick(rng, [1, 1, 2, 4]), pick(rng, [1, 16]))
    shapes = [(*shape[:-1], cut.stop - cut.start) for cut in slices]
    return [
        np.full(each, 7, dtype) if rng.random() < 0.25 else random_cache(rng, each)
        for each in shapes
    ]


def check_append(backend, rng, caches, dtype, how, split=False):
    """The caches are `[6,H,16,D]`. Sequence 1 is skipped."""
    heads = values_of(caches[0]).shape[1]
    new = [rng.standard_normal((3, heads, 7, values_of(x).shape[-1])).astype(dtype) for x in caches]
    starts, table = np.int32([12, -1, 0]), np.int32([[4, 1], [-1, -1], [5, -1]])
    slots = starts[:, None] + np.arange(7)
    slots = np.take_along_axis(table, slots.clip(0) // 16, 1) * 16 + slots % 16
    slots[1] = -1
    rows = [x.swapaxes(1, 2).reshape(21, heads, -1) for x in new]
    live = slots.ravel() >= 0
    places = np.divmod(slots.ravel()[live], 16)
    expected = [expected_parts(x, places, r[live]) for x, r in zip(caches, rows, strict=True)]
    options = {
        "pages": {"starts": starts, "page_table": table},
        "slots": {"slots": slots},
        "ragged": {"starts": starts, "page_table": table, "q_offsets": np.int32([0, 7, 14, 21])},
    }[how]
    given = [backend.put(x) for x in (rows if how == "ragged" else new)]
    if split:
        given[0] = raddle.concat([given[0][..., :3], given[0][..., 3:]])
    views = [joined(backend, x) for x in caches]
    raddle.append_kv(*views, *given, **{name: backend.put(x) for name, x in options.items()})
    raddle.check()
    for view, parts in zip(views, expected, strict=True):
        assert_written(view, parts)


@pytest.mark.parametrize(
    ("format", "scaling", "each", "dim"),
    [
        ("e4m3", "fixed", "number", 128),
        ("e5m2", "fixed", "head", 256),
        ("e4m3", "absmax", "token", 128),
        ("int8", "pow2", "token", 64),
    ],
)
def test_the_usual_appends(backend, format, scaling, each, dim):
    rng = np.random.default_rng(0)
    caches = [[empty_cache(rng, (6, 8, 16, dim), format, scaling, (), each)] for _ in "kv"]
    check_append(backend, rng, caches, bfloat16, "pages")


@pytest.mark.parametrize("seed", range(8))
def test_random_appends(backend, seed):
    rng = rng_for(backend, seed)
    heads, dtype = pick(rng, [1, 3, 20]), pick(rng, [bfloat16, np.float16, np.float32])
    caches = [random_parts(rng, (6, heads, 16, pick(rng, [9, 64, 200])), dtype) for _ in "kv"]
    how = pick(rng, ["pages", "slots", "ragged"])
    check_append(backend, rng, caches, dtype, how, split=rng.random() < 0.3)


def test_an_append_saturates_and_rounds_ties_to_even(backend):
    x = np.float32([1000, -np.inf, 256, 17, 19, 2**-10, 1.5 * 2**-9, np.nan]).reshape(1, 1, 1, 8)
    codes = backend.put(np.zeros((1, 1, 1, 8), np.uint8))
    raddle.append_kv(Quantized(codes, format="e4m3"), None, backend.put(x), None, 0)
    assert get(codes).tobytes().hex(" ")[:-3] == "7e fe 78 58 5a 00 02"
    assert get(codes)[0, 0, 0, 7] & 0x7F == 0x7F


@pytest.mark.parametrize("seed", range(6))
def test_random_copies(backend, seed):
    rng = rng_for(backend, seed)
    heads, dim, lengths = pick(rng, [1, 3]), pick(rng, [9, 64, 200]), np.int32([70, 0, 3])
    x = rng.standard_normal((3, heads, 75, dim), np.float32)
    x[(np.arange(75) >= lengths[:, None])[:, None].repeat(heads, 1)] = np.nan
    past = [x if seed == 0 else random_coded(rng, x)]
    present = random_parts(rng, (3, heads, 90, dim), np.float32)
    places = np.nonzero(np.arange(75) < lengths[:, None])
    expected = expected_parts(present, places, values_of(past)[places[0], :, places[1]])
    view = joined(backend, present)
    raddle.copy_kv(joined(backend, past), view, backend.put(lengths))
    assert_written(view, expected)


def test_flashmlas_cache_of_656_bytes(backend):
    rng = np.random.default_rng(0)
    raw = backend.put(np.full((4, 1, 64, 656), 0xFF, np.uint8))
    scales = viewed(raw[..., 512:528], np.float32)
    latent = Quantized(raw[..., :512], scales, format="e4m3", block=(128,), scaling="pow2")
    cache = raddle.concat([latent, viewed(raw[..., 528:], bfloat16)])
    k, table = rng.standard_normal((1, 1, 100, 576)).astype(bfloat16), np.int32([[3, 1]])
    raddle.append_kv(cache, None, backend.put(k), None, 0, page_table=backend.put(table))

    coded = exact_quantize(k[..., :512], "e4m3", (128,), "pow2")
    fields = coded.codes, coded.scales, k[..., 512:]
    expected = np.concatenate([x.view(np.uint8) for x in fields], axis=-1)[0, 0]
    stored = get(raw)[[3, 1, 0, 2]].reshape(-1, 656)
    assert (stored[:100] == expected).all() and (stored[100:] == 0xFF).all()

    q, values = backend.normal(rng, (1, 16, 2, 576), bfloat16), values_of([coded, k[..., 512:]])
    where = {"page_table": backend.put(table), "kv_lengths": backend.put(np.int32([100]))}
    out = raddle.attention(q, cache, cache[..., :512], **where)
    assert_close(out, exact_attention(q, values, values[..., :512])[0])


def test_two_pools_of_plain_parts(backend):
    rng = np.random.default_rng(0)
    q, k = (rng.standard_normal((2, h, n, 576)).astype(bfloat16) for h, n in ((16, 1), (1, 200)))
    given = [joined(backend, [x[..., :512].copy(), x[..., 512:].copy()]) for x in (q, k)]
    assert_close(
        raddle.attention(*given, given[1].parts[0]), exact_attention(q, k, k[..., :512])[0]
    )

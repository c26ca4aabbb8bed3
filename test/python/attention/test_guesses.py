"""Plans with `guess` compute a step's weights from the old maximum, and again if it must move."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import (
    HALVES,
    assert_close,
    check_attention,
    check_with_the_reference,
    exact_attention,
    mask_of,
    wide,
)

KEYS = 900


def with_rises(rng, dtype, dim, rises, rows=200):
    """In channel 0 of k, the scores rise twice by as much as that channel of a row of q says."""
    q, k, v = (rng.standard_normal((1, 2, n, dim), np.float32) for n in (rows, KEYS, KEYS))
    q[..., 0] = np.resize(rises, rows) * dim**0.5 / 16
    k[..., 0] = 16 * np.searchsorted([300, 641], np.arange(KEYS), "right") - 16
    return [x.astype(dtype) for x in (q, k, v)]


# Weights grow by e^9 within f16, by e^21 within the limit of the others, and by e^90 past f32.
RISES = [0, 3, 9, 10.5, 12, 21, 23, 90, 700, -5, -90]


@pytest.mark.parametrize("window", [None, 0, 333])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", HALVES)
def test_scores_may_rise_by_any_amount(router, dtype, dim, window):
    arrays = with_rises(np.random.default_rng(dim), dtype, dim, RISES)
    check_attention(*map(router.put, arrays), window, route="tiled")


@pytest.mark.parametrize("dtype", HALVES)
def test_a_rows_bits_do_not_depend_on_the_guesses_of_others(router, dtype):
    rises = np.resize([0, 3, 9, 12, 21], 200)
    others = np.arange(200) % 7 == 0

    def rows_beside(theirs):
        arrays = with_rises(np.random.default_rng(0), dtype, 128, np.where(others, theirs, rises))
        results = raddle.attention(*map(router.put, arrays), route="tiled", return_lse=True)
        return [wide(x)[:, :, ~others] for x in results]

    for calm, spoiled in zip(rows_beside(0), rows_beside(90), strict=True):
        np.testing.assert_array_equal(calm, spoiled)


@pytest.mark.parametrize(("dim", "rises"), [(128, [0, 3, 7, 8, 12, 90, -5]), (256, [0, 3, 5, 8])])
def test_scores_may_rise_beside_codes(backend, dim, rises):
    """A rise of 8 spoils a guess. Wide heads sum scores in FP8, which large ones would blur."""
    q, k, v = with_rises(np.random.default_rng(1), bfloat16, dim, rises)
    k, v = (raddle.quantize(backend.put(x), "e4m3", scales=1.0) for x in (k, v))
    out = raddle.attention(backend.put(q), k, v, route="tiled")
    assert_close(out, exact_attention(q, raddle.dequantize(k), raddle.dequantize(v))[0])


def test_values_have_a_range_of_2_to_the_70(backend):
    q, k, v = with_rises(np.random.default_rng(2), bfloat16, 128, [9, 10.5, 19])
    check_attention(*map(backend.put, (q, k, v * bfloat16(2.0**70))), route="tiled")


SCALED = """
  %codes, %scales = raddle.quantize e4m3 %v block([1, 1, 1, 64]) scaling absmax
      : !k -> tensor<1x2x900x64xui8>, tensor<1x2x900x1xf32>
  %w = raddle.quantized e4m3 %codes scales(%scales : tensor<1x2x900x1xf32>) block([1, 1, 1, 64])
      : tensor<1x2x900x64xui8> -> !k"""


@pytest.mark.parametrize(
    ("dim", "fields", "before", "more"),
    [
        (64, "", "", ""),
        (64, "overlap = true, hold = true,", "", ""),
        (512, "stages = 1, halves = true,", "", ""),
        (64, "overlap = true, ahead = 1,", SCALED, ""),
        (
            64,
            "overlap = true,",
            "%p = arith.constant 0.25 : f32",
            "dropout(%p, %seed : f32, tensor<1xi64>)",
        ),
    ],
    ids=["plain", "hold", "halves", "a scale for each value", "dropout"],
)
def test_guesses_that_the_router_does_not_choose(router, tmp_path, dim, fields, before, more):
    if router.plans == "sm_80":
        # It has no halves, so each half of the values has an item.
        fields = fields.replace("halves = true", "depth = 64, width = 256")
    text = f"""!q = tensor<1x2x200x{dim}xbf16>
!k = tensor<1x2x{KEYS}x{dim}xbf16>
func.func @f(%q: !q, %k: !k, %v: !k, %seed: tensor<1xi64>) -> !q {{
  {before}
  %out = raddle.attention %q, %k, {"%w" if before == SCALED else "%v"} {more}
      plan(#raddle.plan<rows = 64, keys = 64, {fields} guess = true>) : !q, !k, !k -> !q
  return %out : !q
}}"""
    arrays = with_rises(np.random.default_rng(3), bfloat16, dim, RISES)
    check_with_the_reference(router, tmp_path, text, [*arrays, np.int64([5])])


def plan_of(batch, heads, queries, **options):
    q = np.broadcast_to(bfloat16(0), (batch, heads, queries, 128))
    return str(raddle.plan(q, q, q, target="sm_90a", **options))


@pytest.mark.parametrize(
    ("options", "guesses"),
    [
        ({}, True),
        ({"softcap": 30}, True),
        ({"score": lambda s, b, h, p, j: s + (j - p) / 4}, False),
        ({"invariant": True}, False),
    ],
)
def test_which_calls_guess(options, guesses):
    assert ("guessed" in plan_of(1, 8, 2048, **options)) == guesses


@pytest.mark.parametrize(
    ("options", "turns"),
    [
        ({}, True),
        ({"mask": raddle.mask.where(lambda b, h, p, j: (p + j) % 5 == 0)}, True),
        ({"score": lambda s, b, h, p, j: s + (j - p) / 4}, True),
        ({"bias": np.zeros((1, 1, 2048, 2048), bfloat16)}, False),
    ],
)
def test_two_consumers_take_turns(options, turns):
    """Left alone, they can stay in step for a whole item, which then takes 40% longer."""
    assert ("in turns" in plan_of(1, 8, 2048, **options)) == turns


def test_narrow_heads_are_only_staggered_under_a_predicate():
    q = np.broadcast_to(bfloat16(0), (1, 8, 4096, 64))
    near = raddle.mask.where(lambda b, h, p, j: abs(p % 64 - j % 64) < 7)
    plans = (str(raddle.plan(q, q, q, target="sm_90a", mask=mask)) for mask in (None, near))
    schedules = [("dots in turns" in plan, "first steps in turn" in plan) for plan in plans]
    assert schedules == [(True, False), (False, True)]


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "tall"),
    [(1, 32, 16384, True), (16, 32, 768, True), (16, 32, 1024, False), (1, 16, 1024, False)],
)
def test_tall_tiles_need_the_rows_and_the_waves(batch, heads, queries, tall):
    assert ("192 rows" in plan_of(batch, heads, queries)) == tall


@pytest.mark.parametrize(("window", "tall"), [(1024, False), (2048, False), (4096, True)])
def test_tall_tiles_need_a_wide_window(window, tall):
    assert ("192 rows" in plan_of(1, 32, 16384, mask=raddle.mask.window(window))) == tall


def test_tall_tiles_in_a_window(backend, monkeypatch):
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", "2")
    rng = np.random.default_rng(4)
    arrays = [rng.standard_normal((1, 2, n, 128)).astype(bfloat16) for n in (763, 2600, 2600)]
    plan = raddle.plan(*arrays, mask=mask_of(2100), target="sm_90a", route="tiled")
    assert "192 rows" in str(plan)
    check_attention(*map(backend.put, arrays), 2100, route="tiled")


@pytest.mark.parametrize("window", [None, 0, 700])
@pytest.mark.parametrize("dtype", HALVES)
def test_tall_tiles(backend, monkeypatch, dtype, window):
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", "2")
    arrays = with_rises(np.random.default_rng(4), dtype, 128, RISES, rows=763)
    assert "192 rows" in str(raddle.plan(*arrays, target="sm_90a", route="tiled"))
    check_attention(*map(backend.put, arrays), window, route="tiled")


@pytest.mark.parametrize(("dim", "window"), [(128, None), (128, 0), (96, 700)])
def test_tall_tiles_beside_codes(backend, monkeypatch, dim, window):
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", "2")
    q, k, v = with_rises(np.random.default_rng(5), bfloat16, dim, [0, 3, 5, 8], rows=763)
    q, (k, v) = (
        backend.put(q),
        (raddle.quantize(backend.put(x), "e4m3", scales=0.5) for x in (k, v)),
    )
    assert "192 rows" in str(raddle.plan(q, k, v, target="sm_90a", route="tiled"))
    out = backend.nans(q.shape, bfloat16)
    raddle.attention(q, k, v, mask=mask_of(window), route="tiled", out=out)
    assert_close(out, exact_attention(q, raddle.dequantize(k), raddle.dequantize(v), window)[0])

"""Biases and mask arrays as tiles: each way to load them, and the blocks that they hide."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import assert_close, nans_like, wide

LOWEST = -3e38


def exact(q, k, v, bias):
    scores = wide(q) @ wide(k).swapaxes(2, 3) * q.shape[3] ** -0.5 + bias
    weights = np.exp(scores - scores.max(axis=3, keepdims=True, initial=-1e300))
    return weights @ wide(v) / np.maximum(weights.sum(axis=3, keepdims=True), 1e-300)


def inputs(backend, batch, heads, lq, lk, dim=64, dtype=bfloat16):
    rng = np.random.default_rng(lq + lk)
    return rng, [backend.normal(rng, (batch, heads, n, dim), dtype) for n in (lq, lk, lk)]


def attend(q, k, v, **options):
    return raddle.attention(q, k, v, out=nans_like(q, tuple(q.shape)), route="tiled", **options)


def as_bias(seen):
    return np.where(seen, 0, -np.inf)


@pytest.mark.parametrize(
    ("element", "dim"), [(bfloat16, 64), (np.float32, 64), (np.float32, 128), (bool, 128)]
)
def test_each_way_to_load_an_array(router, element, dim):
    rng, (q, k, v) = inputs(router, 2, 2, 200, 304, dim)
    stored = rng.standard_normal((2, 2, 200, 320))
    stored = stored > 0 if element is bool else stored.astype(element)
    whole = router.put(stored)
    for cut in (
        np.s_[..., :304],  # It suits TMA.
        np.s_[..., 1:305],  # Its address is misaligned.
        np.s_[:1, :, :, :304],  # All sequences share it.
        np.s_[..., :1],  # Each row has one element.
    ):
        if element is bool:
            out, bias = attend(q, k, v, mask=raddle.mask.array(whole[cut])), as_bias(stored[cut])
        else:
            out, bias = attend(q, k, v, bias=whole[cut]), wide(stored[cut])
        assert_close(out, exact(q, k, v, bias))


@pytest.mark.parametrize("lk", [197, 256])
def test_a_bias_and_a_mask_array_under_a_window(router, lk):
    rng, (q, k, v) = inputs(router, 2, 2, 197, lk)
    bias, seen = rng.standard_normal((2, 197, lk)).astype(bfloat16), rng.random((197, lk)) < 0.7
    expanded = router.broadcast(router.put(bias), (2, 2, 197, lk))
    mask = raddle.mask.window(50) & raddle.mask.array(router.put(seen))
    behind = np.arange(lk - 197, lk)[:, None] - np.arange(lk)
    hidden = as_bias(seen & (behind >= 0) & (behind < 50))
    assert_close(attend(q, k, v, mask=mask, bias=expanded), exact(q, k, v, wide(bias) + hidden))


@pytest.mark.parametrize("lq", [1, 300])
@pytest.mark.parametrize("form", ["bias", "array", "blocks"])
def test_keys_before_the_window_may_hold_anything(backend, form, lq):
    _, (q, k, v) = inputs(backend, 1, 2, lq, 504)
    behind = np.arange(504 - lq, 504)[:, None] - np.arange(504)
    expected = exact(q, k, v, as_bias((behind >= 0) & (behind < 50)))
    k[:, :, : 504 - lq - 49] = v[:, :, : 504 - lq - 49] = np.nan
    window, blocks = raddle.mask.window(50), raddle.table(backend.put(np.ones((4, 4), bool)))
    options = {
        "bias": {"mask": window, "bias": backend.put(np.zeros((lq, 504), bfloat16))},
        "array": {"mask": window & raddle.mask.array(backend.put(np.ones((lq, 504), bool)))},
        "blocks": {
            "mask": window & raddle.mask.where(lambda b, h, p, j: blocks[p // 128, j // 128])
        },
    }
    assert_close(raddle.attention(q, k, v, **options[form]), expected)


@pytest.mark.parametrize("q_start", [0, 40, 41, -3])
def test_a_score_functions_matrix_is_read_at_positions(backend, q_start):
    rng, (q, k, v) = inputs(backend, 1, 2, 150, 160)
    table = rng.standard_normal((2, 190, 160)).astype(bfloat16)
    ours = raddle.table(backend.put(table))
    out = attend(q, k, v, score=lambda s, b, h, p, j: s + ours[h, p, j], q_start=q_start)
    rows = np.clip(np.arange(150) + q_start, 0, 189)
    assert_close(out, exact(q, k, v, wide(table)[:, rows]))


@pytest.mark.parametrize("form", ["booleans", "infinite", "lowest"])
@pytest.mark.parametrize("rows", [1, 300])
def test_blocks_of_padding_are_never_read(backend, form, rows):
    _, (q, k, v) = inputs(backend, 2, 2, 300, 700)
    seen = np.broadcast_to(np.arange(700) < np.reshape([100, 250], (2, 1, 1, 1)), (2, 1, rows, 700))
    expected = exact(q, k, v, as_bias(seen))
    v[0, :, 128:] = v[1, :, 256:] = np.nan
    if form == "booleans":
        options = {"mask": raddle.mask.array(backend.put(seen.copy()))}
    else:
        low = LOWEST if form == "lowest" else -np.inf
        options = {"bias": backend.put(np.where(seen, 0, low).astype(bfloat16))}
    assert_close(attend(q, k, v, **options), expected)


@pytest.mark.parametrize("causal", [False, True])
def test_a_row_of_the_lowest_bias_still_has_the_mean_of_all_its_keys(backend, causal):
    _, (q, k, v) = inputs(backend, 1, 2, 600, 600)
    i, j = np.ogrid[:600, :600]
    # Left padding hides every key from the first rows, and a whole block from the others.
    seen = (j <= i) & (j >= 140)
    bias = np.where(seen, 0, LOWEST).astype(bfloat16)
    mask = raddle.mask.causal() if causal else None
    out = attend(q, k, v, bias=backend.put(bias), mask=mask)
    assert_close(out, exact(q, k, v, wide(bias) + (as_bias(j <= i) if causal else 0)))


def test_one_element_keeps_its_block(backend):
    _, (q, k, v) = inputs(backend, 1, 2, 130, 1100)
    bias = np.full((2, 130, 1100), -np.inf, np.float32)
    bias[..., 0] = 0
    bias[0, 77, 700], bias[1, 3, 1099], bias[1, 100, 300] = 9, 9, np.nan
    out, expected = attend(q, k, v, bias=backend.put(bias)), exact(q, k, v, bias)
    assert np.isnan(wide(out)[0, 1, 100]).all()
    out[0, 1, 100] = expected[0, 1, 100] = 0
    assert_close(out, expected)


@pytest.mark.parametrize(("length", "dim"), [(16, 64), (49, 32), (197, 48), (40, 96)])
@pytest.mark.parametrize("form", ["plain", "causal", "padding", "bias", "lengths"])
def test_many_short_sequences(router, scratch_taken, form, length, dim):
    rng, (q, k, v) = inputs(router, 90 if length < 64 else 24, 3, length, length, dim)
    lengths = rng.integers(1, length + 1, len(q))
    padded = np.arange(length) < lengths[:, None, None, None]
    bias = rng.standard_normal((3, length, length)).astype(bfloat16)
    options, expected = {
        "plain": ({}, 0),
        "causal": ({"mask": raddle.mask.causal()}, as_bias(np.tri(length, dtype=bool))),
        "padding": ({"mask": raddle.mask.array(router.put(padded))}, as_bias(padded)),
        "bias": ({"bias": router.put(bias)}, wide(bias)),
        "lengths": ({"kv_lengths": router.put(lengths)}, as_bias(padded)),
    }[form]
    assert_close(attend(q, k, v, **options), exact(q, k, v, expected))
    plan = raddle.plan(q, k, v, route="tiled", **options)
    assert ("short, for up to" in str(plan)) == (router.plans == "sm_90a")
    assert scratch_taken[-1] == plan.scratch_bytes
    # That plan needs neither a block map nor a counter.
    assert router.plans != "sm_90a" or plan.scratch_bytes == 0


@pytest.mark.parametrize("dim", [64, 128])
def test_few_items_take_small_tiles_up_to_a_length(router, scratch_taken, dim):
    mask = raddle.mask.where(lambda b, h, p, j: j % 3 > 0)
    for lk, route, short in ((256, None, True), (257, None, False), (256, "tiled", False)):
        _, (q, k, v) = inputs(router, 1, 8, 1000, lk, dim)
        out = raddle.attention(q, k, v, mask=mask, route=route, out=nans_like(q, tuple(q.shape)))
        assert_close(out, exact(q, k, v, as_bias(np.arange(lk) % 3 > 0)))
        # Only the large tiles need scratch, for their block map.
        assert router.plans != "sm_90a" or (scratch_taken[-1] == 0) == short


@pytest.mark.parametrize(("dim", "value_dim"), [(8, 24), (40, 72), (88, 112), (136, 200)])
@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_head_dims_are_padded_to_16(router, dtype, dim, value_dim):
    rng, (q, k, _) = inputs(router, 1, 2, 150, 300, dim, dtype)
    v = router.normal(rng, (1, 2, 300, value_dim), dtype)
    for queries in (q, q[:, :, :2]):
        out = raddle.attention(queries, k, v, out=nans_like(q, (*queries.shape[:3], value_dim)))
        assert_close(out, exact(queries, k, v, 0))
    # The CPU's own plans need only a multiple of 8.
    padded = f"head dim {dim}: padded with zeros to {dim + 8}\n" in f"{raddle.plan(q, k, v)}\n"
    assert padded == (router.plans != "cpu")


@pytest.mark.gpu
@pytest.mark.parametrize("element", ["bfloat16", "float32", "bool"])
def test_a_stage_is_not_refilled_while_its_fetch_is_in_flight(element):
    """With one stage and one consumer, TMA starts the next copy just after the release."""
    import torch

    q, k, v = torch.randn(3, 64, 16, 256, 64, device="cuda", dtype=torch.bfloat16)
    array = torch.randn(16, 256, 256, device="cuda")
    array = array > 0 if element == "bool" else array.to(getattr(torch, element))

    tensor = "tensor<?x16x?x64xbf16>"
    stored = f"tensor<16x?x?x{ {'bfloat16': 'bf16', 'float32': 'f32', 'bool': 'i1'}[element] }>"
    mask = f"%m = raddle.mask.array %a : {stored}" if element == "bool" else ""

    def planned(ahead):
        return raddle.compile(
            f"""func.func @f(%q: {tensor}, %k: {tensor}, %v: {tensor}, %a: {stored}) -> {tensor} {{
              {mask}
              %out = raddle.attention %q, %k, %v {"mask(%m)" if mask else f"bias(%a : {stored})"}
                  plan(#raddle.plan<rows = 64, keys = 128, overlap = true, ahead = {ahead},
                                    resident = 2>)
                  : {tensor}, {tensor}, {tensor} -> {tensor}
              return %out : {tensor}
            }}""",
            "sm_90a",
        )["f"]

    direct, ahead = planned(0)(q, k, v, array), planned(1)
    assert all(torch.equal(ahead(q, k, v, array), direct) for _ in range(20))

"""Random attention against the f64 oracle, on every backend."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import (
    HALVES,
    Backend,
    assert_close,
    attention_program,
    check_attention,
    exact_attention,
    mask_of,
    wide,
)

EDGES = [(1, 1), (1, 300), (63, 65), (128, 128), (129, 127), (193, 81), (200, 515), (390, 390)]


def inputs(backend, seed, lq, lk, dim=64, dtype=bfloat16, heads=(2, 1), batch=2, boost=1, dv=None):
    rng = np.random.default_rng(seed)
    return (
        backend.normal(rng, (batch, heads[0], lq, dim), dtype, boost),
        backend.normal(rng, (batch, heads[1], lk, dim), dtype),
        backend.normal(rng, (batch, heads[1], lk, dv or dim), dtype),
    )


@pytest.mark.parametrize("window", [None, 0, 100])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", HALVES)
def test_ragged_edges(backend, dtype, dim, window):
    for seed, (lq, lk) in enumerate(EDGES):
        for boost in (1, 8):
            check_attention(*inputs(backend, seed, lq, lk, dim, dtype, boost=boost), window)


@pytest.mark.parametrize("window", [None, 0, 100])
@pytest.mark.parametrize("dim", [1, 80, 576])
def test_f32_on_the_cpu(dim, window):
    for seed, (lq, lk) in enumerate(EDGES):
        check_attention(*inputs(Backend(on_gpu=False), seed, lq, lk, dim, np.float32), window)


@pytest.mark.parametrize(("dim", "dv"), [(8, 8), (33, 33), (96, 64), (192, 128), (64, 200)])
def test_other_head_dims(backend, dim, dv):
    check_attention(*inputs(backend, 0, 150, 210, dim, dv=dv), 0)


@pytest.mark.parametrize("heads", [(1, 1), (6, 2), (7, 1), (9, 3)])
def test_grouped_heads(backend, heads):
    check_attention(*inputs(backend, 0, 140, 140, heads=heads, batch=3), 0)


@pytest.mark.parametrize("window", [0, 1, 70, 2**40])
def test_any_start(backend, window):
    q, k, v = inputs(backend, 0, 200, 300)
    for start in (0, 37, -5, -199, -200, 299, 360, 2**31, 2**40 + 100, -(2**40), 2**63 - 1):
        check_attention(q, k, v, window, q_start=start)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_start_for_each_sequence(backend, dtype):
    starts = backend.put(np.array([0, 131, -20, np.iinfo(dtype).max, np.iinfo(dtype).min], dtype))
    for window in (0, 70):
        check_attention(*inputs(backend, 0, 200, 300, batch=5), window, q_start=starts)


@pytest.mark.parametrize("scale", [0.0, -0.25, 1e-35, 1.0])
def test_any_scale(backend, scale):
    for window in (None, 0):
        check_attention(*inputs(backend, 0, 140, 270), window, scale=scale)


@pytest.mark.parametrize("boost", [1e3, 1e4])
@pytest.mark.parametrize("dtype", HALVES)
def test_huge_scores_pick_the_best_key(backend, dtype, boost):
    q, k, v = inputs(backend, 1, 70, 300, dtype=dtype, boost=boost)
    for scale in (300.0, 1e9):
        check_attention(q, k, v, 0, scale=scale)


@pytest.mark.parametrize("seed", range(6))
def test_random_shapes_and_strides(backend, seed):
    rng = np.random.default_rng(seed)
    dim, window = [64, 128, 256][seed % 3], [0, 100][seed % 2]

    def scattered(shape, make):
        """A view with its outer axes in any order, and with or without odd gaps."""
        order = [*rng.permutation(3), 3]
        gaps = rng.integers(0, 4, 4) * rng.integers(0, 2)
        whole = make([shape[axis] + gap for axis, gap in zip(order, gaps, strict=True)])
        view = whole[tuple(slice(gap, None) for gap in gaps)]
        back = np.argsort(order).tolist()
        return whole, view.permute(back) if backend.on_gpu else view.transpose(back)

    for _ in range(8):
        batch, lq, lk = rng.integers(1, 4), rng.integers(1, 450), rng.integers(1, 450)
        q, k, v = (
            scattered((batch, heads, n, dim), lambda s: backend.normal(rng, s, bfloat16))[1]
            for heads, n in ((2, lq), (1, lk), (1, lk))
        )
        whole, out = scattered(q.shape, lambda shape: backend.nans(shape, bfloat16))
        check_attention(q, k, v, window, out=out)
        assert np.isfinite(wide(whole)).sum() == np.prod(out.shape)


def test_broadcast_inputs(backend):
    q, k, v = inputs(backend, 0, 150, 150, heads=(1, 1), batch=1)
    q, k = backend.broadcast(q, (2, 2, 150, 64)), backend.broadcast(k, (2, 1, 150, 64))
    check_attention(q, k, backend.broadcast(v, k.shape), 0)
    check_attention(q, k, backend.broadcast(v[:, :, :1], k.shape), 0)


def test_negative_strides():
    q, k, v = inputs(Backend(on_gpu=False), 0, 90, 150)
    check_attention(q[::-1], k[:, :, ::-1], v[:, :, ::-1], 0)


def test_slices_of_one_packed_buffer(backend):
    packed = backend.normal(np.random.default_rng(0), (2, 150, 6, 64), bfloat16).swapaxes(1, 2)
    check_attention(packed[:, :2], packed[:, 2:3], packed[:, 3:4], 0, out=packed[:, 4:])


@pytest.mark.parametrize(("batch", "lq", "lk"), [(0, 5, 5), (2, 0, 5), (2, 200, 0), (0, 0, 0)])
@pytest.mark.parametrize("window", [None, 0])
def test_empty_axes(backend, batch, lq, lk, window):
    check_attention(*inputs(backend, 0, lq, lk, batch=batch), window)


def test_no_heads(backend):
    check_attention(*inputs(backend, 0, 5, 5, heads=(0, 0)), 0)


def test_nan_in_a_query_stays_in_its_row(backend):
    q, k, v = inputs(backend, 0, 150, 150)
    clean = wide(raddle.attention(q, k, v, mask=mask_of(0)))
    q[1, 0, 77, 3] = float("nan")
    clean[1, 0, 77] = np.nan
    np.testing.assert_array_equal(wide(raddle.attention(q, k, v, mask=mask_of(0))), clean)


def test_the_same_call_gives_the_same_bits(backend):
    q, k, v = inputs(backend, 0, 700, 700, batch=40 if backend.on_gpu else 2)
    first, *others = (wide(raddle.attention(q, k, v, mask=mask_of(0))) for _ in range(4))
    assert all(np.array_equal(first, other) for other in others)


@pytest.mark.parametrize(
    "plan",
    [
        "rows=64, keys=16, stages=1, overlap=false, turns=false, claim=false",
        "rows=64, keys=256, stages=2, overlap=false, turns=true, claim=true",
        "rows=128, keys=48, stages=1, overlap=true, turns=true, claim=true",
        "rows=192, keys=64, stages=5, overlap=true, turns=false, claim=false",
        "rows=192, keys=64, stages=1, overlap=true, stagger=true, claim=true",
    ],
)
def test_a_plan_written_by_hand(backend, plan):
    q, k, v = inputs(backend, 0, 300, 333, heads=(2, 2), batch=50 if backend.on_gpu else 1)
    if backend.plans == "sm_80":
        plan = plan.replace("stages=2", "stages=1").replace("stages=5", "stages=3")
    out, _ = backend.compile(attention_program(64, mask="window 150", plan=plan)).f(q, k, v)
    assert_close(out, exact_attention(q, k, v, 150)[0])

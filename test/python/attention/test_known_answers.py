"""Inputs of the kinds that break attention kernels, with answers worked out by hand.

Queries and keys are 0 and `v[j] = j + 1`, so out is the mean of `j + 1` over the keys seen.
"""

import numpy as np
import pytest

import raddle
from support import mask_of, wide


def flat(lq, lk, batch=1, heads=(1, 1), dim=64):
    q = np.zeros((batch, heads[0], lq, dim), np.float16)
    k = np.zeros((batch, heads[1], lk, dim), np.float16)
    return q, k, k + np.arange(1, lk + 1, dtype=np.float16)[:, None]


def attend(backend, q, k, v, window=None, **options):
    out = backend.nans(q.shape, q.dtype), backend.nans(q.shape[:3], np.float32)
    arrays = map(backend.put, (q, k, v))
    raddle.attention(*arrays, mask=mask_of(window), return_lse=True, out=out, **options)
    return map(wide, out)


def expect(out, values):
    np.testing.assert_allclose(out, np.broadcast_to(values, out.shape), rtol=1e-3)


@pytest.mark.parametrize(
    ("lq", "lk", "window", "start", "means", "counts"),
    [
        pytest.param(
            5, 2, 0, None, [0, 0, 0, 1, 1.5], [0, 0, 0, 1, 2], id="more queries than keys"
        ),
        pytest.param(2, 4, 0, None, [2, 2.5], [3, 4], id="bottom right corner"),
        pytest.param(2, 4, 0, 0, [1, 1.5], [1, 2], id="top left corner"),
        pytest.param(6, 6, 3, None, [1, 1.5, 2, 3, 4, 5], [1, 2, 3, 3, 3, 3], id="window's edge"),
        pytest.param(4, 2, 2, 1, [1.5, 2, 0, 0], [2, 1, 0, 0], id="rows past every key"),
        pytest.param(2, 3, 10**30, None, [1.5, 2], [2, 3], id="huge window"),
    ],
)
def test_masks(backend, lq, lk, window, start, means, counts):
    out, lse = attend(backend, *flat(lq, lk), window, q_start=start)
    expect(out, np.array(means)[:, None])
    with np.errstate(divide="ignore"):
        np.testing.assert_allclose(lse[0, 0], np.log(counts), atol=1e-6)


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_before_the_window(backend, garbage):
    q, k, v = flat(1, 40)
    k[:, :, :36] = v[:, :, :36] = garbage
    out, lse = attend(backend, q, k, v, 4)
    expect(out, 38.5)
    expect(lse, np.log(4))


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_around_a_slice(backend, garbage):
    q, k, v = flat(1, 3, dim=40)
    padded = (
        np.pad(x, [(1, 1), (0, 0), (2, 9), (8, 16)], constant_values=garbage) for x in (q, k, v)
    )
    views = [backend.put(x)[1:2, :, 2:-9, 8:48] for x in padded]
    expect(wide(raddle.attention(*views)), 2)


@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536), (2049, 32)])
def test_more_work_than_a_grid_axis_holds(backend, batch, heads):
    q, k, v = (backend.put(x) for x in flat(1, 2))
    q, k, v = (backend.broadcast(x, (batch, heads, *x.shape[2:])) for x in (q, k, v))
    expect(wide(raddle.attention(q, k, v, out=backend.nans(q.shape, np.float16))), 1.5)


@pytest.mark.parametrize("dim", [33, 72, 80, 96])
def test_the_last_channel_of_an_odd_head_dim(backend, dim):
    q, k, v = flat(1, 2, dim=dim)
    q[..., -1] = k[:, :, 1, -1] = 1
    out, _ = attend(backend, q, k, v, scale=1)
    expect(out, 1.7311)


@pytest.mark.parametrize("heads", [14, 10])
def test_odd_head_ratios(backend, heads):
    q, k, v = flat(1, 3, heads=(heads, 2))
    v[:, 0], v[:, 1] = 1, 2
    out, _ = attend(backend, q, k, v)
    expect(out, np.repeat([1, 2], heads // 2)[:, None, None])


def test_offsets_past_32_bits(backend):
    # Pages that are never touched take no memory on the CPU.
    shape = (2, 2**32 // 64 + 64, 64)
    if backend.on_gpu:
        pool = backend.put(np.zeros(1, np.float16)).new_empty(shape)
    else:
        pool = np.zeros(shape, np.float16)
    q, k, v = (backend.put(x) for x in flat(1, 16, batch=2))
    v[1] += 100
    views = [pool[:, None, rows] for rows in (slice(0, 1), slice(1, 17), slice(17, 33))]
    for view, contents in zip(views, (q, k, v), strict=True):
        view[...] = contents
    out = raddle.attention(*views, out=pool[:, None, 33:34])
    expect(wide(out), np.array([8.5, 108.5])[:, None, None, None])

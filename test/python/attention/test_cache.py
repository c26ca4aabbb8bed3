"""Lengths on the device, left padding, page tables and the split route, on every backend."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from support import check_attention, mask_of, wide


@pytest.mark.parametrize(
    ("page", "dim", "window", "padded", "index"),
    [
        (None, 128, None, False, np.int32),
        (None, 64, 0, True, np.int64),
        (None, 256, 70, True, np.int32),
        (16, 128, 0, False, np.int32),
        (16, 64, None, True, np.int64),
        (1, 128, 70, False, np.int32),
        (5, 80, 0, True, np.int32),
        (24, 33, 70, False, np.int32),
        (256, 256, 70, True, np.int64),
    ],
)
def test_random_caches(backend, page, dim, window, padded, index):
    rng = np.random.default_rng([page or 0, dim])
    for lq in (1, 1, 3, 16, 17, 150):
        for batch in (1, 5):
            lengths = rng.choice([0, 1, 128, *rng.integers(0, 1500, 9)], batch).tolist()
            starts = [int(rng.integers(0, n + 2)) for n in lengths] if padded else None
            cache = Batch(
                backend,
                rng,
                lengths,
                starts,
                lq=lq,
                dim=dim,
                page=page,
                window=window,
                layout="token-major" if padded else "head-major",
                index=index,
            )
            cache.attend()
            cache.compare()


@pytest.mark.parametrize(("page", "dim"), [(1, 64), (3, 32)])
def test_narrow_heads_gather_long_steps(backend, page, dim):
    lengths, starts = [1, 191, 192, 200, 2500], [0, 0, 0, 7, 100]
    batch = Batch(backend, np.random.default_rng(1), lengths, starts, page=page, dim=dim)
    plan = raddle.plan(batch.q, batch.k, batch.v, target="sm_90a", **batch.options)
    assert "192 keys" in str(plan)
    batch.check()


def test_positions_count_from_the_first_slot(backend):
    for lq in (2, 70):
        cache = Batch(backend, np.random.default_rng(0), [300, 90], [41, 0], lq=lq, window=0)
        cache.attend(q_start=7)
        cache.compare(q_start=7)


@pytest.mark.parametrize("ratio", [1, 3, 5, 7, 32, 128])
def test_any_ratio_of_heads(backend, ratio):
    rng = np.random.default_rng(ratio)
    for lq, lk in [(1, 900), (3, 100), (16, 700)]:
        q, k = (
            backend.normal(rng, (2, h, n, 64), np.float16) for h, n in ((2 * ratio, lq), (2, lk))
        )
        assert raddle.plan(q, k, k).route == "split"
        check_attention(q, k, k, 0)


@pytest.mark.parametrize("heads", [(8, 2), (8, 8)], ids=str)
@pytest.mark.parametrize("partitions", [1, 2, 8, 70])
def test_forced_partitions(backend, partitions, heads):
    rng = np.random.default_rng(0)
    cache = Batch(backend, rng, [5000, 0, 130], lq=40, heads=heads, window=0, dim=96)
    before = raddle.stats().launches
    cache.attend(route="split", partitions=partitions)
    cache.compare()
    assert raddle.stats().launches - before == (1 if partitions == 1 else 2)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"mask": mask_of(600)},
        {"kv_lengths": 3},
        {"kv_lengths": 3, "q_offsets": 4},
        {"invariant": True},
    ],
    ids=str,
)
def test_the_plan_names_the_scratch_that_a_call_takes(backend, options, scratch_taken):
    options = {
        name: backend.put(np.zeros(x, np.int32)) if type(x) is int else x
        for name, x in options.items()
    }
    for lq, lk in [(1, 10), (1, 700), (2, 9000), (100, 3000)]:
        q = backend.nans((3 * lq, 3, 64) if "q_offsets" in options else (3, 3, lq, 64), bfloat16)
        k = backend.nans((3, 1, lk, 64), bfloat16)
        raddle.attention(q, k, k, **options)
        plan = raddle.plan(q, k, k, **options)
        assert plan.scratch_bytes == scratch_taken[-1]
        assert plan.partitions > 1 or lk < 9000


def counting(pages, size, dim=64):
    """Keys of 0, and values that count the slots of the given pages; all else is NaN."""
    k = np.full((max(pages) + 2, 1, size, dim), np.nan, np.float16)
    v = k.copy()
    k[pages], v[pages] = 0, np.arange(1, len(pages) * size + 1).reshape(-1, 1, size, 1)
    return k, v


@pytest.mark.parametrize(
    ("size", "table", "length", "mean"), [(16, [3, 1, -1, -1], 20, 10.5), (1, [5, 0, 2], 3, 2)]
)
def test_nothing_past_the_length_is_looked_up(backend, size, table, length, mean):
    k, v = counting([page for page in table if page >= 0], size)
    q, lengths, table = np.zeros((1, 1, 1, 64), np.float16), np.int32([length]), np.int32([table])
    q, k, v, lengths, table = map(backend.put, (q, k, v, lengths, table))
    out = raddle.attention(q, k, v, kv_lengths=lengths, page_table=table)
    raddle.check()
    np.testing.assert_allclose(wide(out), mean, rtol=1e-3)


@pytest.mark.parametrize("page", [131072, 262144])
def test_a_pool_past_32_bits(backend, page):
    shape, q = (262145, 8, 16, 128), backend.put(np.zeros((1, 8, 1, 128), np.float16))
    pool = q.new_empty(shape) if backend.on_gpu else np.zeros(shape, np.float16)
    pool[page] = backend.put(counting([0], 16, 128)[1][0])
    lengths, table = backend.put(np.int32([16])), backend.put(np.int32([[page]]))
    out = raddle.attention(q, pool, pool, kv_lengths=lengths, page_table=table)
    np.testing.assert_allclose(wide(out), 8.5, rtol=1e-3)


@pytest.mark.parametrize("lq", [1, 100])
@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("kv_lengths", 1, 2**40, "kv_lengths is negative or past the capacity"),
        ("kv_lengths", 1, -1, "kv_lengths is negative"),
        ("kv_starts", 1, -(2**40), "kv_starts is negative"),
        ("page_table", (1, 2), -1, "page_table names a page that the cache lacks"),
        ("page_table", (1, 18), 2**32, "page_table names a page that the cache lacks"),
    ],
)
def test_bad_data_is_reported_and_harms_no_other_sequence(backend, name, at, value, message, lq):
    cache = Batch(
        backend, np.random.default_rng(0), [300] * 3, [0] * 3, lq=lq, page=16, index=np.int64
    )
    cache.options[name][at] = value
    with pytest.raises(raddle.Error, match=f"{message}.*, for sequence 1"):
        cache.attend()
    cache.compare([0, 2])
    raddle.check()


@pytest.mark.parametrize("garbage", [np.nan, np.inf])
def test_garbage_past_the_length(backend, garbage):
    k = np.full((2, 1, 16, 64), garbage, np.float16)
    v = k.copy()
    for b, n in enumerate([1, 3]):
        k[b, :, :n], v[b, :, :n] = 0, np.arange(1, n + 1)[:, None]
    q, k, v, lengths = map(
        backend.put, (np.zeros((2, 1, 1, 64), np.float16), k, v, np.int32([1, 3]))
    )
    np.testing.assert_allclose(
        wide(raddle.attention(q, k, v, kv_lengths=lengths)).T,
        np.broadcast_to([1, 2], (64, 1, 1, 2)),
        rtol=1e-3,
    )


def test_garbage_in_the_pages_before_the_window(backend):
    k, v = counting([0, 1, 2], 16)
    k[:2] = v[:2] = k[2, :, :4] = v[2, :, :4] = np.nan
    q, k, v, lengths, table = map(
        backend.put,
        (np.zeros((1, 1, 1, 64), np.float16), k, v, np.int32([40]), np.int32([[0, 1, 2]])),
    )
    out, lse = raddle.attention(
        q, k, v, mask=mask_of(4), kv_lengths=lengths, page_table=table, return_lse=True
    )
    np.testing.assert_allclose(wide(out), 38.5, rtol=1e-3)
    np.testing.assert_allclose(wide(lse), np.log(4), rtol=1e-5)


def test_the_cpu_prefetches_past_freed_pages_that_the_mask_skips():
    k, v = counting([0, 1, 2], 64)
    table = np.int32([[0, -7, 2**31 - 1, 2]])
    ends = raddle.mask.where(lambda b, h, p, j: (j < 64) | (j >= 192))
    q = np.zeros((1, 1, 1, 64), np.float16)
    out = raddle.attention(q, k, v, mask=ends, kv_lengths=np.int32([256]), page_table=table)
    np.testing.assert_allclose(wide(out), wide(v[[0, 2]]).mean(), rtol=1e-3)

"""Lengths on the device, left padding, page tables and the split route, on every backend."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import assert_close, check_attention, exact_attention, mask_of, wide


class Cache:
    """Random sequences in a cache that has NaN, or page -1, wherever nothing may be read."""

    def __init__(
        self,
        backend,
        rng,
        lengths,
        starts=None,
        *,
        lq=1,
        heads=(8, 2),
        dim=64,
        page=None,
        window=None,
        token_major=False,
        index=np.int32,
        dtype=bfloat16,
    ):
        batch, self.window = len(lengths), window
        capacity = -(-(max(lengths) + 3) // (page or 1)) * (page or 1)
        self.q = backend.normal(rng, (batch, heads[0], lq, dim), dtype)
        self.spans = list(zip(starts or [0] * batch, lengths, strict=True))
        self.clean = rng.standard_normal((2, batch, heads[1], capacity, dim), np.float32).astype(
            dtype
        )
        slots = np.arange(capacity)
        live = np.array(
            [
                (slots >= max(a, z - lq - window + 1 if window else 0)) & (slots < z)
                for a, z in self.spans
            ]
        )
        stored = np.where(live[:, None, :, None], self.clean, dtype(np.nan))
        self.options = {"kv_lengths": np.array(lengths, index)}
        if starts:
            self.options["kv_starts"] = np.array(starts, index)
        if page:
            order = rng.permutation(batch * capacity // page)
            pages = stored.reshape(2, batch, heads[1], -1, page, dim).swapaxes(2, 3)
            stored = pages.reshape(2, -1, heads[1], page, dim)[:, np.argsort(order)]
            used = live.reshape(batch, -1, page).any(axis=2)
            self.options["page_table"] = np.where(used, order.reshape(batch, -1), -1).astype(index)
        self.options = {name: backend.put(array) for name, array in self.options.items()}
        stored = np.ascontiguousarray(stored.swapaxes(2, 3) if token_major else stored)
        self.k, self.v = (x.swapaxes(1, 2) if token_major else x for x in backend.put(stored))
        self.out = (
            backend.nans(tuple(self.q.shape), dtype),
            backend.nans(tuple(self.q.shape[:3]), np.float32),
        )

    def attend(self, **options):
        raddle.attention(
            self.q,
            self.k,
            self.v,
            mask=mask_of(self.window),
            return_lse=True,
            out=self.out,
            **self.options,
            **options,
        )
        raddle.check()

    def compare(self, sequences=None, q_start=None):
        for b in range(len(self.spans)) if sequences is None else sequences:
            k, v = self.clean[:, b : b + 1, :, slice(*self.spans[b])]
            out, lse = exact_attention(self.q[b : b + 1], k, v, self.window, q_start=q_start)
            assert_close(self.out[0][b : b + 1], out)
            np.testing.assert_allclose(wide(self.out[1][b : b + 1]), lse, rtol=2e-5, atol=1e-4)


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
            cache = Cache(
                backend,
                rng,
                lengths,
                starts,
                lq=lq,
                dim=dim,
                page=page,
                window=window,
                token_major=rng.random() < 0.5,
                index=index,
            )
            cache.attend()
            cache.compare()


def test_positions_count_from_the_first_slot(backend):
    for lq in (2, 70):
        cache = Cache(backend, np.random.default_rng(0), [300, 90], [41, 0], lq=lq, window=0)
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


@pytest.mark.parametrize("partitions", [1, 2, 8, 70])
def test_forced_partitions(backend, partitions):
    cache = Cache(backend, np.random.default_rng(0), [5000, 0, 130], lq=40, window=0, dim=96)
    before = raddle.stats().launches
    cache.attend(route="split", partitions=partitions)
    cache.compare()
    assert raddle.stats().launches - before == (1 if partitions == 1 else 2)


@pytest.mark.parametrize(("lq", "lk"), [(1, 10), (1, 700), (2, 9000), (300, 9000)])
@pytest.mark.parametrize("window", [None, 600])
def test_the_plan_names_the_scratch_that_a_call_takes(backend, lq, lk, window):
    q, k = backend.nans((1, 6, lq, 64), bfloat16), backend.nans((1, 2, lk, 64), bfloat16)
    call = raddle._attention._Call(q, k, k, mask=mask_of(window))
    function = raddle._attention._function_for(call.variant(dynamic=True), call.target())
    taken, _ = raddle._native.prepare(function._address, call.inputs())
    plan = raddle.plan(q, k, k, mask=mask_of(window))
    assert plan.scratch_bytes == taken
    assert (plan.partitions > 1) == (lq < 300 and lk > 10)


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
    cache = Cache(
        backend, np.random.default_rng(0), [300] * 3, [0] * 3, lq=lq, page=16, index=np.int64
    )
    cache.options[name][at] = value
    with pytest.raises(raddle.Error, match=f"{message}.*, for sequence 1"):
        cache.attend()
    cache.compare([0, 2])
    raddle.check()


def test_slices_of_a_cache_compile_once():
    q, cache = np.zeros((4, 5, 1, 24), np.float32), np.ones((4, 1, 900, 24), np.float32)
    before = raddle.stats().compiles
    for b, n in [(1, 1), (4, 900), (2, 899), (1, 900), (0, 3)]:
        raddle.attention(q[:b], cache[:b, :, :n], cache[:b, :, :n], kv_lengths=np.full(b, n))
    assert raddle.stats().compiles == before + 1

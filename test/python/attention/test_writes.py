"""`rope`, `append_kv` and `copy_kv`, on every backend."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS, empty_caches, offsets_of
from support import angles, assert_close, exact_attention, exact_rope, mask_of, wide


def assert_same(actual, expected):
    np.testing.assert_array_equal(wide(actual), wide(expected))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dim", "pairs", "heads", "dtype", "table"),
    [
        (128, 64, 32, bfloat16, np.float32),
        (80, 10, 3, np.float16, np.float16),
        (301, 150, 17, np.float32, np.float32),
    ],
)
def test_rope(backend, dim, pairs, heads, dtype, table, interleaved):
    rng = np.random.default_rng(dim)
    cos, sin = (backend.put(x.astype(table)) for x in angles(50, pairs))
    dense = backend.normal(rng, (2, 7, heads, dim), dtype).swapaxes(1, 2)
    for x, shape in [
        (dense, (2, 7)),
        (dense, (1, 7)),
        (dense, (7,)),
        (backend.normal(rng, (9, heads, dim), dtype), (9,)),
    ]:
        positions = backend.put(rng.integers(0, 50, shape))
        exact = exact_rope(x, cos, sin, positions, interleaved)
        out = raddle.rope(
            x, cos, sin, positions, interleaved=interleaved, out=backend.nans(tuple(x.shape), dtype)
        )
        assert_close(out, exact)
        assert_same(out[..., 2 * pairs :], x[..., 2 * pairs :])
        assert raddle.rope(x, cos, sin, positions, interleaved=interleaved, out=x) is x
        assert_same(x, out)


@pytest.mark.parametrize("position", [-1, 50, 2**32])
def test_a_bad_position_harms_no_other_token(backend, position):
    x, (cos, sin) = (
        backend.normal(np.random.default_rng(0), (3, 2, 64), np.float16),
        map(backend.put, angles(50, 32)),
    )
    out = backend.nans((3, 2, 64), np.float16)
    with pytest.raises(raddle.Error, match=r"positions is negative or past .*, for token 1"):
        raddle.rope(x, cos, sin, backend.put(np.int64([4, position, 49])), out=out), raddle.check()
    assert_close(out[::2], exact_rope(x[::2], cos, sin, np.int64([4, 49])))


@pytest.mark.parametrize("page", [None, 16])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_append_then_prefill_then_decode(backend, layout, page):
    rng, prompt, capacity = np.random.default_rng(0), 150, 160
    q, k, v = (backend.normal(rng, (2, heads, prompt + 2, 64), bfloat16) for heads in (6, 3, 3))
    shape = (2 * capacity // page + 1, 3, page, 64) if page else (2, 3, capacity, 64)
    (buffer, *caches), (expected, *models) = (
        empty_caches(backend, layout, shape, bfloat16) for _ in range(2)
    )
    table = rng.permutation(shape[0])[1:].reshape(2, -1).astype(np.int32) if page else None
    options = {"page_table": backend.put(table)} if page else {}
    for begin, end in [(0, prompt), (prompt, prompt + 1), (prompt + 1, prompt + 2)]:
        new = slice(begin, end)
        raddle.append_kv(
            *caches, k[:, :, new], v[:, :, new], backend.put(np.int32([begin] * 2)), **options
        )
        for model, source in zip(models, (k, v), strict=True):
            for b, slot in np.ndindex(2, end - begin):
                slot += begin
                model[
                    (int(table[b, slot // page]), ..., slot % page, slice(None))
                    if page
                    else (b, ..., slot, slice(None))
                ] = source[b, :, slot]
        assert_same(buffer, expected)
        out = raddle.attention(
            q[:, :, new],
            *caches,
            mask=mask_of(0),
            kv_lengths=backend.put(np.int32([end] * 2)),
            out=backend.nans((2, 6, end - begin, 64), bfloat16),
            **options,
        )
        assert_close(out, exact_attention(q[:, :, new], k[:, :, :end], v[:, :, :end], 0)[0])
    raddle.check()


@pytest.mark.parametrize("page", [None, 1, 5])
def test_ragged_tokens_and_padded_sequences(backend, page):
    rng, capacity = np.random.default_rng(0), 20
    counts, starts = rng.integers(0, 9, 70), rng.integers(-3, 12, 70)
    offsets = offsets_of(counts, 2)
    k, v = (backend.normal(rng, (offsets[-1] + 3, 17, dim), np.float16) for dim in (72, 40))
    shape = (70 * capacity // page, 17, page) if page else (70, 17, capacity)
    table = rng.permutation(shape[0]).reshape(70, -1)
    caches = [backend.nans((*shape, dim), np.float16) for dim in (72, 40)]
    options = {"page_table": backend.put(table)} if page else {}
    raddle.append_kv(*caches, k, v, backend.put(starts), q_offsets=backend.put(offsets), **options)
    raddle.check()
    for cache, source in zip(caches, map(wide, (k, v)), strict=True):
        expected = np.full(tuple(cache.shape), np.nan)
        for b in np.flatnonzero(starts >= 0):
            for i, slot in enumerate(range(starts[b], starts[b] + counts[b])):
                expected[
                    (table[b, slot // page], ..., slot % page, slice(None))
                    if page
                    else (b, ..., slot, slice(None))
                ] = source[offsets[b] + i]
        assert_same(cache, expected)


@pytest.mark.parametrize(
    ("shape", "slots"), [((6, 2, 64), (6,)), ((2, 2, 3, 64), (2, 3)), ((2, 2, 3, 64), (6,))]
)
def test_slots(backend, shape, slots):
    k, chosen = (
        backend.normal(np.random.default_rng(0), shape, bfloat16),
        np.int64([47, -1, 0, 16, -(2**40), 15]),
    )
    cache = backend.nans((3, 2, 16, 64), bfloat16)
    raddle.append_kv(cache, None, k, None, slots=backend.put(chosen.reshape(slots)))
    raddle.check()
    expected, tokens = (
        np.full((48, 2, 64), np.nan),
        wide(k if len(shape) == 3 else k.swapaxes(1, 2)).reshape(6, 2, 64),
    )
    expected[chosen[chosen >= 0]] = tokens[chosen >= 0]
    assert_same(cache, expected.reshape(3, 16, 2, 64).swapaxes(1, 2))


def test_a_pool_past_32_bits_is_written(backend):
    shape, k = (
        (262145, 8, 16, 128),
        backend.normal(np.random.default_rng(0), (2, 8, 128), np.float16),
    )
    pool = k.new_empty(shape) if backend.on_gpu else np.zeros(shape, np.float16)
    raddle.append_kv(
        pool, None, k, None, slots=backend.put(np.int32([131072 * 16, 262144 * 16 + 15]))
    )
    assert_same(pool[131072, :, 0], k[0])
    assert_same(pool[262144, :, 15], k[1])


@pytest.mark.parametrize(
    ("name", "at", "value", "message"),
    [
        ("starts", 1, 8, "slot past the cache's capacity, for token [23]"),
        ("starts", 1, 2**63 - 1, "slot past the cache's capacity"),
        ("page_table", (1, 0), -1, "page that the cache lacks, for sequence 1"),
        ("page_table", (1, 0), 2**32, "page that the cache lacks, for sequence 1"),
        ("q_offsets", 2, 0, "q_offsets runs backwards .*, for sequence [12]"),
        ("q_offsets", 2, 2**40, "q_offsets runs backwards .*, for sequence [12]"),
    ],
)
def test_a_bad_place_is_reported_and_not_written(backend, name, at, value, message):
    k, cache = (
        backend.normal(np.random.default_rng(0), (6, 1, 64), np.float16),
        backend.nans((8, 1, 4, 64), np.float16),
    )
    places = {
        "starts": np.zeros(4, np.int64),
        "page_table": np.arange(8).reshape(4, 2),
        "q_offsets": np.int64([0, 2, 4, 4, 6]),
    }
    places[name][at] = value
    with pytest.raises(raddle.Error, match=message):
        (
            raddle.append_kv(
                cache, None, k, None, **{n: backend.put(x) for n, x in places.items()}
            ),
            raddle.check(),
        )
    expected = np.full((8, 1, 4, 64), np.nan)
    expected[0, 0, :2], expected[6, 0, :2] = wide(k[:2, 0]), wide(k[4:, 0])
    assert_same(cache, expected)


@pytest.mark.parametrize(
    ("source", "target"),
    [
        ("head-major", "token-major"),
        ("one layer", "odd base offset"),
        ("slots outermost", "head-major"),
    ],
)
@pytest.mark.parametrize("capacity", [130, 300])
def test_copy(backend, source, target, capacity):
    lengths, rng = [130, 0, 65], np.random.default_rng(0)
    _, past, _ = empty_caches(backend, source, (3, 2, 200, 72), np.float16)
    past[...] = backend.normal(rng, (3, 2, 200, 72), np.float16)
    (buffer, present, _), (expected, model, _) = (
        empty_caches(backend, target, (3, 2, capacity, 72), np.float16) for _ in range(2)
    )
    raddle.copy_kv(past, present, backend.put(np.int32(lengths)))
    for b, n in enumerate(lengths):
        model[b, :, :n] = past[b, :, :n]
    assert_same(buffer, expected)
    raddle.copy_kv(present, present, backend.put(np.int32(lengths)))
    with pytest.raises(
        raddle.Error, match="lengths is negative or past a capacity, for sequence 1"
    ):
        (
            raddle.copy_kv(past, present, backend.put(np.int32([130, min(capacity, 200) + 1, 65]))),
            raddle.check(),
        )
    assert_same(buffer, expected)


CACHE, NEW, STARTS = (
    np.zeros((2, 2, 8, 32), np.float32),
    np.ones((2, 2, 3, 32), np.float32),
    np.int32([0, 1]),
)
OTHER = CACHE.copy()
TABLE = np.ones((9, 16), np.float32)


def strided(*strides):
    return np.lib.stride_tricks.as_strided(CACHE, strides=[4 * stride for stride in strides])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (
            {"k_cache": strided(512, 256, 1, 8)},
            "k_cache is written and has a stride of 8 along its last axis",
        ),
        (
            {"k_cache": strided(0, 256, 32, 1)},
            "k_cache is written, so its elements must not overlap",
        ),
        (
            {"k_cache": strided(512, 32, 32, 1)},
            "k_cache is written, so its elements must not overlap",
        ),
        ({"k_cache": np.broadcast_to(CACHE, CACHE.shape)}, "k_cache is read-only"),
        ({"k_cache": CACHE[0]}, r"k_cache has shape \[2, 8, 32\]"),
        ({"v_cache": CACHE}, "v_cache is written, so it must not overlap k_cache"),
        ({"k": CACHE[:, :, 4:7]}, "k_cache is written, so it must not overlap k"),
        ({"v": None}, "v_cache and v must both be given"),
        ({"k": NEW.astype(np.float16)}, "k must have .* the heads, head dim and type of k_cache"),
        ({"v": NEW[:, :, :2]}, "v has length 2, but k has 3"),
        ({"v_cache": OTHER[:, :, :7]}, "v_cache has 7 slots in each, but k_cache has 8"),
        ({"starts": None}, "needs either starts or slots"),
        ({"starts": STARTS[:1]}, "starts has 1 entries, but k has batch size 2"),
        ({"starts": None, "slots": np.arange(5)}, "slots has 5 entries, but k has 6 tokens"),
        ({"k": NEW[:1], "v": NEW[:1], "starts": 0}, "k_cache has 2 sequences, but k has 1"),
        ({"q_offsets": np.int32([0, 1, 2])}, "k must have 3 axes and q_offsets"),
    ],
)
def test_a_wrong_append_names_its_fault_and_writes_nothing(changes, message):
    with pytest.raises(raddle.Error, match=message):
        raddle.append_kv(
            **{"k_cache": CACHE, "v_cache": OTHER, "k": NEW, "v": NEW, "starts": STARTS, **changes}
        )
    assert not CACHE.any()
    assert not OTHER.any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: raddle.rope(NEW, TABLE, TABLE, np.arange(4)),
            "positions has length 4, but x has 3",
        ),
        (
            lambda: raddle.rope(NEW, TABLE, TABLE, np.zeros((3, 3), int)),
            "positions has 3 rows, but x has batch size 2",
        ),
        (lambda: raddle.rope(NEW, TABLE, TABLE[:8], np.arange(3)), "sin has 8 rows, but cos has 9"),
        (
            lambda: raddle.rope(NEW[..., :30], TABLE, TABLE, np.arange(3)),
            "at most 15 for x's head dim",
        ),
        (
            lambda: raddle.rope(NEW[:, :, :2], TABLE, TABLE, np.arange(2), out=NEW[:, :, 1:]),
            "out is written, so it must not overlap x",
        ),
        (
            lambda: raddle.copy_kv(CACHE[:, :, 1:], CACHE, STARTS),
            "present is written, so it must not overlap past",
        ),
        (
            lambda: raddle.copy_kv(CACHE[:1], OTHER, STARTS),
            "present has batch size 2, but past has 1",
        ),
        (lambda: raddle.copy_kv(CACHE, OTHER, STARTS[:1]), "lengths has 1 entries"),
        (lambda: raddle.merge([], []), "1 to 256 outs"),
        (lambda: raddle.merge(NEW, NEW[..., 0]), "outs must be a list"),
        (
            lambda: raddle.merge([NEW, CACHE], [NEW[..., 0].copy()] * 2),
            r"outs\[1\] has length 8, but outs\[0\] has 3",
        ),
    ],
)
def test_other_wrong_calls(call, message):
    with pytest.raises(raddle.Error, match=message):
        call()

"""Ragged and mixed batches, work that the device balances, invariance and merges."""

import itertools

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import LAYOUTS, Batch, offsets_of
from codes import pick, rng_for
from support import assert_close, exact_attention, mask_of, wide


@pytest.mark.parametrize(
    ("layout", "page", "window", "heads"),
    [
        ("ragged", None, 0, (4, 2)),
        ("ragged", None, None, (2, 2)),
        ("token-major", 16, 0, (6, 2)),
        ("head-major", None, 90, (7, 1)),
    ],
)
def test_chunks_drafts_and_decodes_in_one_call(backend, layout, page, window, heads):
    rng = np.random.default_rng(0)
    for lq, lengths in [
        ([1, 300, 0, 5, 1, 17, 16, 640], [2500, 300, 40, 900, 0, 10, 130, 700]),
        ([1] * 40, rng.integers(0, 300, 40).tolist()),
        ([0], [7]),
        ([129], [129]),
    ]:
        Batch(
            backend, rng, lengths, lq=lq, layout=layout, page=page, window=window, heads=heads
        ).check()


@pytest.mark.parametrize(
    "options", [{"route": "tiled"}, {"route": "split"}, {"partitions": 3}], ids=str
)
def test_a_forced_route_takes_every_ragged_sequence(backend, options):
    Batch(backend, np.random.default_rng(0), [900, 200, 0], lq=[1, 150, 3], window=0).check(
        **options
    )


def test_ragged_queries_on_whole_keys(backend):
    rng = np.random.default_rng(0)
    batch = Batch(backend, rng, [700] * 3, lq=[2, 0, 90], window=0, spare=0)
    del batch.options["kv_lengths"]
    batch.check()


def test_ragged_keys_for_dense_queries(backend):
    for lq in (1, 70):
        Batch(
            backend, np.random.default_rng(0), [3000, 0, 129], lq=lq, layout="ragged", window=0
        ).check()


def counting(lengths, heads):
    k = np.zeros((sum(lengths), heads, 64), np.float16)
    return k, k + np.concatenate([np.arange(1, n + 1) for n in lengths]).astype(np.float16)[
        :, None, None
    ]


def attend_ragged(backend, rows, heads, k, v, lq, lengths):
    q = np.zeros((rows, heads, 64), np.float16)
    out = backend.nans(q.shape, np.float16), backend.nans(q.shape[:2], np.float32)
    q, k, v, q_offsets, kv_offsets = map(
        backend.put, (q, k, v, offsets_of(lq), offsets_of(lengths))
    )
    raddle.attention(q, k, v, q_offsets=q_offsets, kv_offsets=kv_offsets, return_lse=True, out=out)
    raddle.check()
    return map(wide, out)


def test_empty_sequences(backend):
    lengths = [0, 3, 0, 5]
    out, lse = attend_ragged(backend, 3, 6, *counting(lengths, 2), [0, 1, 1, 1], lengths)
    np.testing.assert_allclose(out, np.broadcast_to([[[2]], [[0]], [[3]]], out.shape), rtol=1e-3)
    np.testing.assert_allclose(lse.T, [[np.log(3), -np.inf, np.log(5)]] * 6, rtol=1e-5)


@pytest.mark.parametrize("lq", [1, 100])
def test_a_neighbour_of_nan(backend, lq):
    k, v = counting([5] * 3, 2)
    k[5:10] = v[5:10] = np.nan
    out, _ = attend_ragged(backend, 3 * lq + 4, 6, k, v, [lq] * 3, [5] * 3)
    np.testing.assert_allclose([out[:lq], out[2 * lq : 3 * lq]], 3, rtol=1e-3)
    assert (out[3 * lq :] == 0).all()


def test_no_sequences_and_no_rows(backend):
    for rows in (0, 40):
        out, lse = attend_ragged(backend, rows, 6, *counting([0], 2), [], [])
        assert out.shape == (rows, 6, 64)
        assert (out == 0).all()
        assert (lse == -np.inf).all()


@pytest.mark.parametrize("lq", [2, 100])
@pytest.mark.parametrize("value", [0, -(2**40), 2**40])
@pytest.mark.parametrize("name", ["q_offsets", "kv_offsets"])
def test_bad_offsets_harm_only_the_sequences_that_they_bound(backend, name, value, lq):
    batch = Batch(
        backend,
        np.random.default_rng(0),
        [200] * 40,
        lq=[lq] * 40,
        layout="ragged",
        index=np.int64,
        heads=(2, 1),
    )
    batch.options[name][33] = value
    with pytest.raises(
        raddle.Error, match=f"{name} runs backwards or outside .*, for sequence 3[23]"
    ):
        batch.attend()
    batch.compare([*range(32), *range(34, 40)])


@pytest.mark.parametrize(
    ("offsets", "means"),
    [
        ([8, 2, 4, 8], [0, 0, 2, 2, 3, 3, 3, 3]),
        ([0, 1, 8, 3, 4, 6, 8], [1, 0, 0, 4, 5, 5, 6, 6]),
        ([0, 2, 5, 0, 0], [1, 1, 2, 2, 2, 0, 0, 0]),
        ([0, 5, 0, 0], [1] * 5 + [0] * 3),
    ],
)
def test_a_bad_offset_within_the_rows_takes_none_from_others(backend, offsets, means):
    v = np.arange(1, len(offsets), dtype=np.float16).reshape(-1, 1, 1, 1).repeat(64, axis=3)
    q, v, offsets = map(backend.put, (np.zeros((8, 1, 64), np.float16), v, np.int32(offsets)))
    out = backend.nans((8, 1, 64), np.float16)
    with pytest.raises(raddle.Error, match="q_offsets runs backwards"):
        raddle.attention(q, v, v, q_offsets=offsets, out=out), raddle.check()
    assert wide(out)[:, 0, 0].tolist() == means


@pytest.mark.parametrize(
    "lengths",
    [[9000, *[70] * 35], [*[500] * 3, 0, 6000, 2500], [2100] * 3],
    ids=["one long", "two long", "even"],
)
@pytest.mark.parametrize("lq", [1, 16])
def test_uneven_lengths_are_balanced(backend, lengths, lq):
    batch = Batch(
        backend,
        np.random.default_rng(0),
        lengths,
        lq=lq,
        page=16,
        window=0,
        heads=(10, 2),
        spare=6200,
    )
    before = raddle.stats().launches
    batch.check()
    # The plan, the split kernel and the merge.
    assert raddle.stats().launches == before + 3


@pytest.mark.parametrize("seed", range(8))
def test_any_lengths_are_balanced(backend, seed):
    rng = rng_for(backend, seed)
    count = pick(rng, [2, 7, 40, 600])
    lengths = rng.lognormal(np.log(9000 / count), 1.2, count).clip(0, 9000).astype(int)
    lengths[rng.integers(count)] = 0
    # Only a ragged batch is planned even if its capacity is small.
    ragged = count > 100 or pick(rng, [False, True])
    lq = rng.choice([0, 1, 1, 1, 16, 40], count).tolist() if ragged else pick(rng, [1, 16])
    batch = Batch(
        backend,
        rng,
        lengths.tolist(),
        pick(rng, [None, (lengths // 5).tolist()]),
        lq=lq,
        page=16,
        window=pick(rng, [None, 0, 8500]),
        heads=pick(rng, [(10, 2), (1, 1)]),
        dim=16,
        spare=3 if ragged else 9000 - lengths.max(),
    )
    batch.check(**pick(rng, [{}, {}, {"max_scratch_bytes": 1 << 18}]))


def bits(array):
    return wide(array).tobytes()


def lone(batch, b, row, window):
    """A call of one query, on a plain copy of the keys up to its own."""
    first, end = batch.spans[b]
    q = batch.sequence(batch.q, b)
    k, v = map(batch.backend.put, batch.clean[:, b : b + 1, :, first : end - q.shape[2] + row + 1])
    return raddle.attention(
        q[:, :, row : row + 1], k, v, mask=mask_of(window), invariant=True, return_lse=True
    )


def test_an_invariant_row_does_not_depend_on_the_batch(backend):
    rng = np.random.default_rng(0)
    batch = Batch(backend, rng, [*rng.integers(1, 4097, 63).tolist(), 1000], heads=(32, 8), dim=16)
    batch.attend(invariant=True)
    for b in (0, 17, 63):
        assert [bits(x[b : b + 1]) for x in batch.out] == list(map(bits, lone(batch, b, 0, None)))


@pytest.mark.parametrize(
    ("layout", "page", "window", "padded"),
    [
        ("token-major", None, 0, True),
        ("head-major", 16, 0, False),
        ("one layer", 1, 3000, True),
        ("ragged", None, 1030, False),
    ],
)
def test_invariant_drafts_equal_serial_decoding(backend, layout, page, window, padded):
    # The drafts cross the ends of a block, of a partition, and of 32 partitions.
    lengths, lq = [1030, 20, 135, 700, 65540, 18440], [16, 5, 9, 200, 7, 16]
    starts = [3, 0, 1, 90, 0, 5] if padded else None
    batch = Batch(
        backend,
        np.random.default_rng(0),
        lengths,
        starts,
        lq=lq,
        heads=(5, 1),
        dim=32,
        layout=layout,
        page=page,
        window=window,
    )
    batch.check(invariant=True)
    for b in (0, 1, 2, 4, 5):
        for row in range(lq[b]):
            together = [bits(batch.sequence(x, b)[:, :, row : row + 1]) for x in batch.out]
            assert together == list(map(bits, lone(batch, b, row, window or None))), (b, row)


@pytest.mark.parametrize("seed", range(16))
def test_any_cache(backend, seed):
    rng = np.random.default_rng(seed)

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    layout, kv_heads, ragged, padded = (
        pick(*LAYOUTS, "ragged"),
        pick(1, 2, 3),
        pick(False, True),
        pick(False, True),
    )
    form = {
        "layout": layout,
        "page": None if layout == "ragged" else pick(None, None, 1, 3, 8, 16, 40, 256),
        "heads": (kv_heads * pick(1, 3, 4, 7), kv_heads),
        "dim": pick(40, 64, 72, 128, 256),
        "window": pick(None, 0, 0, 1, 200),
        "index": pick(np.int32, np.int64),
        "dtype": pick(bfloat16, np.float16),
    }
    invariant = pick(False, False, True)
    for size in (1, 2, 3, 6):
        lengths = [
            int(pick(0, 1, 128, *rng.integers(0, 400, 3), rng.integers(0, 3000)))
            for _ in range(size)
        ]
        starts = [int(rng.integers(0, n + 1)) for n in lengths] if padded else None
        lq = [int(pick(0, 1, 1, 4, 16, rng.integers(0, 200))) for _ in range(size)]
        Batch(backend, rng, lengths, starts, lq=lq if ragged else lq[0], **form).check(
            invariant=invariant
        )


@pytest.mark.parametrize(
    ("count", "ragged", "dim"), [(1, False, 64), (3, True, 72), (19, False, 130)]
)
def test_merged_parts_are_the_whole(backend, count, ragged, dim):
    rng = np.random.default_rng(count)
    q, k, v = (
        backend.normal(rng, (1 if ragged else 2, 3, n, dim), np.float16) for n in (37, 400, 400)
    )
    cuts = [0, *sorted(rng.integers(0, 400, count - 1)), 400]
    parts = [
        raddle.attention(
            q,
            k[:, :, a:z],
            v[:, :, a:z],
            mask=mask_of(0),
            q_start=-5 - int(a) + 300 * (count > 1),
            return_lse=True,
        )
        for a, z in itertools.pairwise(cuts)
    ]
    exact = exact_attention(q, k, v, 0, q_start=-5 + 300 * (count > 1))
    for out, lse in parts:
        out[lse == -np.inf] = np.nan
    if ragged:
        parts, exact = (
            [[x[0].swapaxes(0, 1) for x in part] for part in parts],
            [x[0].swapaxes(0, 1) for x in exact],
        )

    results = backend.nans(exact[0].shape, np.float16), backend.nans(exact[1].shape, np.float32)
    raddle.merge(*map(list, zip(*parts, strict=True)), out=results)
    assert_close(results[0], exact[0])
    np.testing.assert_allclose(wide(results[1]), exact[1], rtol=2e-5, atol=1e-4)

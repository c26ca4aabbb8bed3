"""The indexer. Small integers make every score exact, so the lists must be the oracle's."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from codes import HOST, Coded, encode, get, pick, rng_for
from raddle import mask
from support import assert_close, check_with_the_reference, exact_attention, wide
from variants import masks, places


def exact_scores(q, k, weights):
    """`[H,Lq,D]`, `[Lk,D]` and `[H,Lq]` give `[Lq,Lk]`."""
    with np.errstate(invalid="ignore"):
        return (weights[..., None] * np.maximum(wide(q) @ wide(k).T, 0)).sum(axis=0)


def exact_lists(scores, n, seen=True):
    lists = np.full((len(scores), n), -1)
    for row, own, shown in zip(lists, scores, np.broadcast_to(seen, scores.shape), strict=True):
        keys = np.flatnonzero(shown)
        best = np.sort(keys[np.argsort(-own[keys], kind="stable")][:n])
        row[: len(best)] = best
    return lists


def listed(backend, q, k, weights, n, **options):
    out = backend.put(np.full((q.shape[0], 1, *q.shape[2:-1], n), -9, np.int32))
    assert raddle.top_keys(q, k, weights, n, out=out, **options) is out
    raddle.check()
    return get(out)


def test_trap_10_one_bin_holds_every_key(router):
    one = router.put(np.ones((1, 1, 1, 1), np.float32))
    rising = (1 + np.arange(8192) * 2.0**-23).astype(np.float32)
    for keys, first in ((rising, 6144), (np.full(8192, -1, np.float32), 0)):
        lists = listed(router, one, router.put(keys.reshape(1, 1, -1, 1)), one[0], 2048)
        np.testing.assert_array_equal(lists.ravel(), np.arange(first, first + 2048))


def test_zeros_tie_and_nan_ranks_last(router):
    # The second weight turns a score of 0 into -0, and infinity into the lowest number.
    k = router.put(np.float16([np.nan, -1, np.inf, 2, 0, np.nan, 1, -3]).reshape(1, 1, 8, 1))
    q, weights = router.put(np.ones((1, 1, 2, 1), np.float16)), router.put(np.float32([[[1, -1]]]))
    orders = [2, 3, 6, 1, 4, 7, 0, 5], [1, 4, 7, 6, 3, 2, 0, 5]
    for n in (2, 5, 7):
        assert listed(router, q, k, weights, n)[0, 0].tolist() == [sorted(x[:n]) for x in orders]


LONG_ROWS = {
    "random": lambda rng, j: rng.integers(0, 5000, j.size),
    "rising": lambda rng, j: j,
    "mostly ties": lambda rng, j: rng.random(j.size) < 0.003,
    # The sample has every 18th key.
    "best where sampled": lambda rng, j: rng.integers(1, 999, j.size) + 999 * (j % 18 == 0),
    "worst where sampled": lambda rng, j: rng.integers(1, 999, j.size) + 999 * (j % 18 != 0),
}


@pytest.mark.parametrize("name", LONG_ROWS)
def test_a_long_row_is_exact_whatever_its_sample_shows(backend, name):
    j = np.arange(70001)
    scores = LONG_ROWS[name](np.random.default_rng(0), j).astype(np.float32)
    one, k = (
        backend.put(np.ones((1, 1, 1, 1), np.float32)),
        backend.put(scores.reshape(1, 1, -1, 1)),
    )
    for given, seen in (
        (None, True),
        (mask.window(30000), j > 40000),
        (mask.where(lambda b, h, p, j: j % 50 == 7), j % 50 == 7),
    ):
        lists = listed(backend, one, k, one[0], 2048, mask=given)
        np.testing.assert_array_equal(lists[0, 0], exact_lists(scores[None], 2048, seen))


def test_scales_of_fp8_may_be_negative_or_zero(backend):
    rng = np.random.default_rng(0)
    q, k = (
        Coded(
            encode(rng.integers(-2, 3, (*shape, 32)).astype(np.float32), "e4m3"),
            rng.choice(np.float32([-2, -1, 0, 0.5, 1]), (*shape, 1)),
            "e4m3",
        )
        for shape in ((1, 5, 3), (1, 1, 700))
    )
    weights = rng.integers(-2, 3, (1, 5, 3)).astype(np.float32)
    lists = listed(backend, q.on(backend), k.on(backend), backend.put(weights), 99)
    scores = exact_scores(q.values()[0], k.values()[0, 0], weights[0])
    np.testing.assert_array_equal(lists[0, 0], exact_lists(scores, 99))


def as_view(rng, x, formats):
    """Small integers as codes, with a power of two for each row or block, and their values."""
    format, block = pick(rng, formats), pick(rng, [x.shape[-1], x.shape[-1], 16])
    scales = np.float32(2) ** rng.integers(-1, 2, (*x.shape[:-1], -(-x.shape[-1] // block)))
    return Coded(encode(x.astype(np.float32), format), scales.astype(np.float32), format, (block,))


@pytest.mark.parametrize("seed", range(16))
def test_any_cache_and_mask(backend, seed):
    rng = rng_for(backend, seed)
    layout, lengths = pick(rng, ["head-major", "ragged"]), rng.integers(0, 1500, 3).tolist()
    heads, dtype = (
        pick(rng, [1, 5, 64, 70]),
        pick(rng, [bfloat16, bfloat16, np.float16, np.float32]),
    )
    lq = pick(rng, [1, 9, [4, 0, 9]])
    batch = Batch(
        HOST,
        rng,
        lengths,
        pick(rng, [None, [n // 5 for n in lengths]]),
        lq=lq,
        heads=(heads, 1),
        dim=pick(rng, [8, 40, 128, 128, 300]),
        page=None if layout == "ragged" else pick(rng, [None, 1, 24, 64]),
        layout=layout,
        dtype=dtype,
    )
    q, k = np.rint(batch.q), np.rint(batch.k)
    weights = rng.integers(-2, 5, q.shape[:-1]).astype(pick(rng, [np.float32, dtype]))
    operands = []
    for x, formats in ((q, ["e4m3"]), (k, ["e4m3", "e4m3", "e5m2", "int8"])):
        coded = as_view(rng, x, formats) if rng.random() < 0.5 else None
        operands.append(coded.on(backend, dtype) if coded else backend.put(x))
        x[...] = coded.values() if coded else x
    variants = masks(backend, rng, 3, 1, np.max(lq), 1500)
    seen = pick(rng, [None, *(x for name, x in variants.items() if name != "by head")])
    n, start = pick(rng, [1, 30, 700, 2048]), pick(rng, [None, 700])
    lists = listed(
        backend,
        *operands,
        backend.put(weights),
        n,
        mask=seen and seen.ours,
        q_start=start,
        max_scratch_bytes=pick(rng, [None, 40_000]),
        **{name: backend.put(x) for name, x in batch.options.items()},
    )
    for b, (first, end) in enumerate(batch.spans):
        if layout == "ragged":
            keys = k[slice(*batch.options["kv_offsets"][b : b + 2]), 0]
        else:
            pages = batch.options["page_table"][b] if "page_table" in batch.options else b
            keys = k[pages].reshape(-1, k.shape[-1])[first:end]
        own = (batch.sequence(x, b)[0] for x in (q, wide(weights)[..., None]))
        scores = exact_scores(next(own), keys, next(own)[..., 0])
        at = places(b, 1, len(scores), end - first, 0 if layout == "ragged" else first, start)
        shown = np.broadcast_to(seen.theirs(at), (1, *scores.shape))[0] if seen else True
        np.testing.assert_array_equal(batch.sequence(lists, b)[0, 0], exact_lists(scores, n, shown))
    if batch.q_offsets is not None:
        assert (np.delete(lists, np.s_[batch.q_offsets[0] : batch.q_offsets[-1]], 0) == -1).all()


def random_call(backend, lq, lk, dtype=bfloat16):
    rng = np.random.default_rng(0)
    q, k = (backend.normal(rng, (2, *sizes, 128), dtype) for sizes in ((16, lq), (1, lk)))
    return q, k, backend.normal(rng, (2, 16, lq), np.float32)


def test_a_list_ignores_the_other_rows_and_the_cap(backend, scratch_taken):
    q, k, weights = random_call(backend, 40, 3000)
    whole = listed(backend, q, k, weights, 500, mask=mask.causal())
    # On real numbers, only keys within a rounding of the last one kept may be exchanged.
    scores = exact_scores(q[1], k[1, 0], wide(weights)[1])[-1]
    assert scores[whole[1, 0, -1]].min() >= np.delete(scores, whole[1, 0, -1]).max() - 1e-3
    capped = listed(backend, q, k, weights, 500, mask=mask.causal(), max_scratch_bytes=100_000)
    assert 50_000 < scratch_taken[-1] <= 100_000 < scratch_taken[0]
    np.testing.assert_array_equal(capped, whole)
    one = (x[1:, :, 7:8] for x in (q, weights))
    alone = listed(backend, next(one), k[1:], next(one), 500, mask=mask.causal(), q_start=2967)
    np.testing.assert_array_equal(alone, whole[1:, :, 7:8])


def test_keys_within_listed_blocks(backend):
    q, k, weights = random_call(backend, 3, 400)
    blocks = backend.put(np.broadcast_to(np.int32([5, 1]), (2, 1, 3, 2)))
    lists = listed(backend, q, k, weights, 40, mask=mask.select(blocks, block=16))
    assert (lists == [*range(16, 32), *range(80, 96), *[-1] * 8]).all()


def test_lists_feed_attention_in_one_graph(backend):
    q, k, weights = random_call(backend, 1, 600)

    def sparse(q, k, weights):
        lists = raddle.top_keys(q, k, weights, 64)
        return raddle.attention(q, k, k[..., :96], mask=mask.select(lists)), lists

    assert "raddle.mask.select %out_of_0" in raddle.jit(sparse).mlir(q, k, weights)
    out, lists = raddle.jit(sparse)(q, k, weights)
    np.testing.assert_array_equal(get(lists), listed(backend, q, k, weights, 64))
    kept = np.take_along_axis(wide(k), get(lists).swapaxes(2, 3), axis=2)
    assert_close(out, exact_attention(q, kept, kept[..., :96])[0])


@pytest.mark.parametrize(("lq", "lk"), [(0, 5), (3, 0)])
def test_no_rows_or_no_keys(backend, lq, lk):
    np.testing.assert_array_equal(
        listed(backend, *random_call(backend, lq, lk), 4), np.full((2, 1, lq, 4), -1)
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"n": 0}, "n is 0, expected 1 to 8192"),
        ({"n": 8193}, "n is 8193"),
        ({"k": np.zeros((2, 2, 9, 8), np.float32)}, "k must have one head"),
        ({"k": np.zeros((2, 1, 9, 8), np.float16)}, "k holds .f16., but q holds .f32."),
        ({"k": np.zeros((3, 1, 9, 8), np.float32)}, "k has batch size 3, but q has 2"),
        ({"weights": np.zeros((2, 3, 4), np.float32)}, "weights must hold"),
        ({"weights": np.zeros((2, 4, 5), np.float32)}, "weights has 5 queries, but q has 3"),
        ({"weights": np.zeros((2, 4, 3), np.float16)}, "weights must hold"),
        ({"mask": mask.where(lambda b, h, p, j: j > h)}, "cannot depend on the head"),
        ({"kv_lengths": np.zeros(5, int)}, "kv_lengths has 5 entries"),
        ({"max_scratch_bytes": 10}, "max_scratch_bytes is 10, but the call needs at least 48"),
    ],
)
def test_refusals(change, message):
    shapes = {"q": (2, 4, 3, 8), "k": (2, 1, 9, 8), "weights": (2, 4, 3)}
    given = {name: np.zeros(shape, np.float32) for name, shape in shapes.items()}
    with pytest.raises(raddle.Error, match=message):
        raddle.top_keys(**{**given, "n": 4, **change})


def test_a_graph_cannot_write_lists_to_out():
    arrays = *random_call(HOST, 1, 5), np.zeros((2, 1, 1, 4), np.int32)
    with pytest.raises(raddle.Error, match="return them instead"):
        raddle.jit(lambda q, k, w, out: raddle.top_keys(q, k, w, 4, out=out))(*arrays)


def test_the_op_against_the_reference(backend, tmp_path):
    q, k, weights = "tensor<2x4x3x64xf16>", "tensor<2x1x?x64xf16>", "tensor<2x4x3xf32>"
    lists = "tensor<2x1x3x50xi32>"
    text = f"""func.func @f(%q: {q}, %k: {k}, %w: {weights}) -> {lists} {{
      %near = raddle.mask.window 200
      %lists = raddle.top_keys %q, %k, %w mask(%near) : {q}, {k}, {weights} -> {lists}
      return %lists : {lists}
    }}"""
    rng = np.random.default_rng(0)
    kinds = [((2, 4, 3, 64), np.float16), ((2, 1, 300, 64), np.float16), ((2, 4, 3), np.float32)]
    inputs = [rng.integers(-2, 3, shape).astype(dtype) for shape, dtype in kinds]
    check_with_the_reference(backend, tmp_path, text, inputs)

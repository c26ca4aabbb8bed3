"""Attention over listed keys."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from codes import CodedBatch, pick, random_coded, rng_for
from raddle import mask
from support import assert_close, check_with_the_reference, exact_attention, wide
from variants import Variant, check_variant, masks, scores


class Lists:
    """Random lists for each sequence's rows, with repeats and entries that name nothing."""

    def __init__(self, rng, lengths, lq, heads, count, block=1):
        self.block, self.each = block, []
        for length, rows in zip(lengths, np.broadcast_to(lq, len(lengths)), strict=True):
            blocks = -(-length // block)
            # The rows draw from half of the blocks, so that there are some which none lists.
            pool = [*rng.permutation(blocks)[: blocks // 2 + 1], -1, -7, blocks, 2**31 - 1]
            self.each.append(rng.choice(pool, (heads, rows, count)))

    def positions(self, lengths):
        return [
            np.flatnonzero(np.isin(np.arange(length) // self.block, own))
            for length, own in zip(lengths, self.each, strict=True)
        ]

    def variant(self, batch, dtype=np.int32):
        if batch.q_offsets is None:
            indices = np.stack(self.each)
        else:
            indices = np.zeros((len(batch.q), *self.each[0].shape[::2]), int)
            indices[batch.q_offsets[0] : batch.q_offsets[-1]] = np.hstack(self.each).swapaxes(0, 1)

        def sees(at):
            own = self.each[at.b].repeat(len(at.h) // len(self.each[at.b]), axis=0)
            return (own[:, :, None] == (at.j // self.block)[..., None]).any(axis=-1)

        given = batch.backend.put(indices.astype(dtype))
        return Variant(mask.select(given, block=self.block), sees)


def both(a, b):
    return Variant(a.ours & b.ours, lambda at: a.theirs(at) & b.theirs(at))


@pytest.mark.parametrize("dtype", [bfloat16, np.float32])
def test_trap_9_minus_one_is_no_slot(router, dtype):
    k, v = (np.array(x, dtype).reshape(1, 1, 4, 1) for x in ([0, 0, 0, 0], [0, 2, 4, 0]))
    k[:, :, ::3] = v[:, :, ::3] = np.nan
    lists = np.int32([[[[-1, 2, -1, 1], [2, 2, 1, 9], [-1] * 4]]])
    q, k, v, lists = map(router.put, (np.zeros((1, 1, 3, 1), dtype), k, v, lists))
    out, lse = raddle.attention(q, k, v, mask=mask.select(lists), scale=1, return_lse=True)
    assert wide(out).ravel().tolist() == [3, 3, 0]
    np.testing.assert_allclose(wide(lse).ravel(), [math.log(2), math.log(2), -np.inf], rtol=1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_any_list_with_nan_in_every_other_slot(backend, seed):
    rng = rng_for(backend, seed)
    heads, layout = pick(rng, [(4, 4), (6, 2), (72, 1)]), pick(rng, ["token-major", "ragged"])
    lq, lengths = pick(rng, [1, 3, 20, [5, 0, 2]]), rng.integers(0, 1200, 3).tolist()
    starts = pick(rng, [None, [n // 5 for n in lengths]])
    sizes = [end - first for first, end in zip(starts or [0] * 3, lengths, strict=True)]
    block = pick(rng, [1, 1, 1, 3, 16, 64, 128])
    count = pick(rng, [5, 70, 400]) // min(block, 30) + 1
    lists = Lists(rng, sizes, lq, pick(rng, [1, *heads]), count, block)
    form = {
        "lq": lq,
        "heads": heads,
        "dim": pick(rng, [32, 64, 128, 576]),
        "page": None if layout == "ragged" else pick(rng, [None, 1, 16, 64]),
        "layout": layout,
        "dtype": pick(rng, [bfloat16, bfloat16, np.float16, np.float32]),
        "index": pick(rng, [np.int32, np.int64]),
        "listed": lists.positions(sizes),
    }
    coded = rng.random() < 0.25 and form["dim"] < 576
    if coded:
        code = lambda x: [random_coded(rng, x, block=pick(rng, [(), (16,)]))]  # noqa: E731
        batch = CodedBatch(backend, rng, lengths, starts, code=code, **form)
    else:
        batch = Batch(backend, rng, lengths, starts, **form)
    if form["dim"] == 576:
        batch.share(512, pick(rng, [(), (512,)]))
    seen = lists.variant(batch, form["index"])
    other = pick(rng, [None, *masks(backend, rng, 3, heads[0], np.max(lq), 1200).values()])
    check_variant(
        batch,
        both(other, seen) if other else seen,
        pick(rng, [None, None, *scores(backend, rng, heads[0]).values()]),
        softcap=pick(rng, [None, 2.5]),
        bias=pick(rng, [None, None, rng.standard_normal((heads[0], 1, 1200), np.float32)]),
        sinks=pick(rng, [None, rng.standard_normal(heads[0]).astype(np.float32)]),
        lse_error=2e-2 if coded else 1e-3,
        **pick(rng, [{}, {}, {"route": "tiled"}, {"invariant": True}, {"partitions": 3}]),
    )
    if batch.q_offsets is not None:
        assert (wide(batch.out[0][batch.q_offsets[-1] :]) == 0).all()


@pytest.mark.parametrize("block", [1, 64])
def test_a_window_hides_listed_keys_that_hold_nan(backend, block):
    rng = np.random.default_rng(0)
    batch = Batch(backend, rng, [900, 400], lq=3, heads=(4, 2), window=150, page=16)
    lists = Lists(rng, [900, 400], 3, 2, 600 // block, block)
    check_variant(batch, both(lists.variant(batch), masks(backend, rng, 2, 4, 3, 900)["window"]))


JOINS = {
    "or": lambda a, b, causal: a | causal,
    "not": lambda a, b, causal: ~a & causal,
    "two lists": lambda a, b, causal: a & b,
    "either list": lambda a, b, causal: (a | b) & causal,
}


@pytest.mark.parametrize("lq", [150, [3, 80]], ids=str)
@pytest.mark.parametrize("name", JOINS)
def test_lists_that_become_tables(backend, name, lq, scratch_taken):
    rng = np.random.default_rng(0)
    batch = Batch(backend, rng, [500, 300], lq=lq, heads=(4, 2), page=16)
    parts = [
        Lists(rng, [500, 300], lq, 1, 200).variant(batch),
        Lists(rng, [500, 300], lq, 2, 20, block=8).variant(batch),
        masks(backend, rng, 2, 4, 150, 500)["causal"],
    ]
    join = JOINS[name]
    seen = Variant(join(*(x.ours for x in parts)), lambda at: join(*(x.theirs(at) for x in parts)))
    check_variant(batch, seen)
    plan = raddle.plan(batch.q, batch.k, batch.v, mask=seen.ours, **batch.options)
    assert "becomes a table" in str(plan)
    assert plan.scratch_bytes == scratch_taken[-1]


@pytest.mark.parametrize(("block", "count"), [(1, 40), (1, 700), (64, 9)])
def test_order_and_repeats_change_no_bit(backend, block, count):
    rng = np.random.default_rng(0)
    q, k, v = (backend.normal(rng, (1, h, n, 64), bfloat16) for h, n in ((8, 2), *[(2, 3000)] * 2))
    plain = np.sort([rng.permutation(3000 // block)[:count] for _ in range(2)])[None, None]
    padding = np.full((1, 1, 2, 300), -1)
    noisy = rng.permuted(np.concatenate([plain, plain, padding, plain], axis=-1), axis=-1)
    first, second = (
        raddle.attention(q, k, v, mask=mask.select(backend.put(x), block=block), return_lse=True)
        for x in (plain, noisy)
    )
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_array_equal(wide(ours), wide(theirs))


def test_an_invariant_row_ignores_its_batch_and_its_cache(backend):
    rng = np.random.default_rng(0)
    batch = Batch(backend, rng, [2000, 900, 50], lq=4, heads=(8, 1), page=16)
    lists = Lists(rng, [2000, 900, 50], 4, 1, 800)
    batch.attend(lists.variant(batch).ours, invariant=True)
    k, v = (backend.put(x[:1, :, :2000].copy()) for x in batch.clean)
    seen = mask.select(backend.put(lists.each[0][None, :, 2:3]))
    alone = raddle.attention(batch.q[:1, :, 2:3], k, v, mask=seen, invariant=True)
    np.testing.assert_array_equal(wide(alone), wide(batch.out[0][:1, :, 2:3]))


# One level of bits names 2^16 keys. With two, a round takes 2,048 groups of 32, within 2^21 keys.
@pytest.mark.parametrize(
    ("length", "count"),
    [
        (1 << 16, 3000),
        (1 + (1 << 16), 3000),
        (1 << 20, 500),
        (1 << 20, 3000),
        (5 << 20, 50),
        (5 << 20, 3000),
    ],
)
def test_a_list_at_the_limits_of_a_round_of_sorting(backend, length, count):
    rng = np.random.default_rng(0)
    near = rng.integers(0, min(length, 1 << 20), count)
    keys = np.concatenate([near, rng.integers(0, length, 200), [0, length - 1]])
    v = np.full((1, 1, length, 1), np.nan, np.float32)
    v[0, 0, keys, 0] = keys % 1000
    q, k, v = backend.put(np.zeros((1, 1, 1, 1), np.float32)), backend.put(v), backend.put(v)
    seen = mask.select(backend.put(keys[None, None, None]))
    out, lse = raddle.attention(q, k, v, mask=seen, return_lse=True)
    distinct = np.unique(keys)
    assert wide(out).item() == pytest.approx((distinct % 1000).mean(), rel=1e-5)
    assert math.exp(wide(lse).item()) == pytest.approx(len(distinct), abs=0.1)


@pytest.mark.parametrize(("heads", "skipped"), [(64, 0), (64, 1), (24, 0)])
def test_many_latent_lists_of_any_length(backend, heads, skipped):
    # Each block of a GPU takes several items, and some of those have no step.
    rng, queries, length = np.random.default_rng(0), 300, 200
    q, k = (
        backend.normal(rng, (1, h, n, 576 + skipped), bfloat16)[..., skipped:]
        for h, n in ((heads, queries), (1, length))
    )
    seen = rng.random((queries, length)) < rng.choice([0, 0.1, 0.5, 1], (queries, 1))
    lists = backend.put(np.where(seen, np.arange(length), -1)[None, None])
    out = raddle.attention(q, k, k[..., :512], mask=mask.select(lists))
    weights = seen * np.exp(wide(q) @ wide(k).swapaxes(2, 3) * 576**-0.5)
    totals = np.maximum(weights.sum(axis=3, keepdims=True), 1e-300)
    assert_close(out, weights @ wide(k)[..., :512] / totals)


def test_heads_too_wide_for_a_tile(router):
    rng = np.random.default_rng(0)
    q, k, v = (router.normal(rng, (1, h, n, 1100), np.float16) for h, n in ((2, 1), *[(1, 90)] * 2))
    out = raddle.attention(
        q, k, v, mask=mask.select(router.put(np.arange(5, 80)[None, None, None]))
    )
    assert_close(out, exact_attention(q, k[:, :, 5:80], v[:, :, 5:80])[0])


def test_scratch_follows_the_list_and_keeps_to_its_cap(backend, scratch_taken):
    rng = np.random.default_rng(0)
    q, row = (backend.normal(rng, (1, heads, 1, 64), bfloat16) for heads in (8, 1))
    seen = mask.select(backend.put(rng.permutation(4000)[None, None, None, :2048]))

    def plan_and_run(length, **options):
        k = backend.broadcast(row, (1, 1, length, 64))
        out = raddle.attention(q, k, k, mask=seen, **options)
        assert_close(out, np.broadcast_to(wide(row), out.shape))
        plan = raddle.plan(q, k, k, mask=seen, **options)
        assert (plan.route, plan.scratch_bytes) == ("listed", scratch_taken[-1])
        return plan

    short, long = plan_and_run(4000), plan_and_run(1 << 27)
    assert short.scratch_bytes == long.scratch_bytes
    assert short.partitions > 2
    capped = plan_and_run(4000, max_scratch_bytes=short.scratch_bytes - 3000)
    assert capped.capped
    assert 1 < capped.partitions < short.partitions
    with pytest.raises(raddle.Error, match="max_scratch_bytes is 1000, but the call needs"):
        plan_and_run(4000, max_scratch_bytes=1000)


@pytest.mark.parametrize("shape", [(0, 2, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)], ids=str)
def test_nothing_to_list(backend, shape):
    batch, heads, lq, _ = shape
    q, k = (backend.put(np.ones((batch, heads, n, 16), np.float16)) for n in (lq, 5))
    out = raddle.attention(q, k, k, mask=mask.select(backend.put(np.zeros(shape, np.int32))))
    np.testing.assert_array_equal(wide(out), np.zeros(q.shape))


@pytest.mark.parametrize("block", [1, 64])
def test_a_listed_page_that_is_missing_is_a_fault(backend, block):
    batch = Batch(backend, np.random.default_rng(0), [200, 200], heads=(2, 2), page=16)
    batch.options["page_table"][1, 4] = 999
    lists = backend.put(np.full((2, 1, 1, 1), 70 // block))
    with pytest.raises(raddle.Error, match="sequence 1"):
        batch.attend(mask.select(lists, block=block))
    batch.attend(mask.select(lists * 0, block=block))


@pytest.mark.parametrize(
    ("indices", "block", "options", "message"),
    [
        (np.zeros((2, 1, 3, 4), np.float32), 1, {}, "of i32 or i64"),
        (np.zeros((3, 4), int), 1, {}, r"must be \[B,Hs,Lq,n\]"),
        (np.zeros((6, 1, 4), int), 1, {}, "a list for each row of q"),
        (np.zeros((1, 1, 3, 4), int), 1, {}, "lists for 1 sequences, but q has 2"),
        (np.zeros((2, 1, 1, 4), int), 1, {}, "lists for 1 queries, but q has 3"),
        (np.zeros((2, 3, 3, 4), int), 1, {}, "lists for 3 heads"),
        (np.zeros((2, 1, 3, 1025), int), 1024, {}, r"n \* block may be at most 2\^20"),
        (np.zeros((2, 1, 3, 4), int), 0, {}, "at least 1"),
        (np.zeros((2, 1, 3, 4), int), 1 << 70, {}, r"at most 2\^20"),
        (np.zeros((2, 1, 3, 4), int), 1, {"route": "composed"}, "composed route cannot"),
    ],
)
def test_refusals(indices, block, options, message):
    q, k = (np.zeros((2, heads, 3, 8), np.float32) for heads in (6, 2))
    with pytest.raises(raddle.Error, match=message):
        raddle.attention(q, k, k, mask=mask.select(indices, block=block), **options)


def test_a_list_cannot_be_built_into_an_array():
    with pytest.raises(raddle.Error, match="positions alone"):
        raddle.build_mask(mask.select(np.zeros((1, 1, 2, 2), int)), 2, 2, like=np.zeros(1))


@pytest.mark.parametrize("join", ["and", "or"])
def test_the_op_against_the_reference(backend, tmp_path, join):
    q, k, lists = "tensor<2x4x3x64xf16>", "tensor<2x2x300x64xf16>", "tensor<2x2x3x?xi64>"
    text = f"""func.func @f(%q: {q}, %k: {k}, %v: {k}, %lists: {lists}) -> {q} {{
      %listed = raddle.mask.select %lists block(3) : {lists}
      %near = raddle.mask.window 200
      %seen = raddle.mask.{join} %listed, %near
      %out = raddle.attention %q, %k, %v mask(%seen) : {q}, {k}, {k} -> {q}
      return %out : {q}
    }}"""
    rng = np.random.default_rng(0)
    heads = [rng.standard_normal((2, *x, 64)).astype(np.float16) for x in ((4, 3), *[(2, 300)] * 2)]
    check_with_the_reference(
        backend, tmp_path, text, [*heads, rng.integers(-5, 110, (2, 2, 3, 40))]
    )

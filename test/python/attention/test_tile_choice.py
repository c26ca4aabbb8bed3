"""Calls that choose tall tiles on the device, or for a ragged or paged batch."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from codes import pick
from support import (
    assert_close,
    check_attention,
    check_with_the_reference,
    exact_attention,
    launches_of,
    mask_of,
    wide,
)


@pytest.fixture(autouse=True)
def two_multiprocessors(monkeypatch):
    """Small calls then have the waves that tall tiles need."""
    monkeypatch.setenv("RADDLE_MULTIPROCESSORS", "2")


def in_blocks(band, listed, side):
    table = raddle.table(listed)
    return band & raddle.mask.where(lambda b, h, p, j: table[b, h, p // side, j // side])


@pytest.mark.parametrize(("window", "side", "past"), [(0, 128, 0), (0, 64, 0), (2100, 128, 2048)])
def test_a_table_of_blocks_takes_tall_tiles_if_it_hides_nothing(
    backend, scratch_taken, window, side, past
):
    """Steps of other sizes round otherwise, so the bits show which tiles a call took."""
    rng, keys = np.random.default_rng(6), past + 763
    q, k, v = (backend.normal(rng, (2, 2, n, 128), bfloat16) for n in (763, keys, keys))
    band, count = mask_of(window), -(-keys // side)
    plain = wide(check_attention(q, k, v, window, route="tiled")[0])

    def attend(listed):
        mask, out = in_blocks(band, backend.put(listed), side), backend.nans(q.shape, bfloat16)
        raddle.attention(q, k, v, mask=mask, route="tiled", out=out)
        assert scratch_taken[-1] == raddle.plan(q, k, v, mask=mask, route="tiled").scratch_bytes
        return out

    # This leaves out only what the band hides anyway.
    listed = np.broadcast_to(np.tri(count, k=128 // side - 1, dtype=bool), (2, 2, count, count))
    whole = attend(listed.copy())
    assert_close(whole, plain)
    assert backend.plans != "sm_90a" or np.array_equal(wide(whole), plain)
    last = count - 1
    for block in [(0, 0, past // side + 1, 0), (1, 1, last, last), (1, 0, last, last - 2)]:
        fewer = listed.copy()
        fewer[block] = False
        seen = fewer.repeat(side, 2).repeat(side, 3)[..., past:keys, :keys]
        mask = band & raddle.mask.array(backend.put(seen.copy()))
        assert_close(attend(fewer), wide(raddle.attention(q, k, v, mask=mask)))


@pytest.mark.parametrize(("queries", "launches"), [(100, 2), (256, 3), (763, 4)])
def test_the_device_chooses_tiles_only_where_it_has_a_choice(
    backend, scratch_taken, queries, launches
):
    """A call of one wave needs no queue. One with more has it in the place of a counter."""
    arrays = np.random.default_rng(7).standard_normal((3, 1, 2, queries, 128)).astype(bfloat16)
    q, k, v = map(backend.put, arrays)
    mask = in_blocks(raddle.mask.causal(), backend.put(np.ones((1, 2, 6, 6), bool)), 128)
    out, taken = launches_of(lambda: raddle.attention(q, k, v, mask=mask, route="tiled"))
    assert_close(out, exact_attention(q, k, v, 0)[0])
    assert scratch_taken[-1] == raddle.plan(q, k, v, mask=mask, route="tiled").scratch_bytes
    assert taken == (launches if backend.plans == "sm_90a" else 2)


@pytest.mark.parametrize("window", [None, 0, 700])
@pytest.mark.parametrize(
    ("lq", "lengths"),
    [([2900, 1, 1210], [2900, 40, 1500]), ([200, 0, 129, 3], [200, 9, 129, 300])],
    ids=["long", "short"],
)
def test_ragged_sequences_choose_their_tiles(backend, window, lq, lengths):
    sizes = {"lq": lq, "heads": (2, 1), "dim": 128, "layout": "ragged", "window": window}
    batch = Batch(backend, np.random.default_rng(8), lengths, **sizes)
    plan = raddle.plan(batch.q, batch.k, batch.v, target="sm_90a", **batch.options)
    assert ("192 rows" in str(plan)) == (sum(lq) > 1000)
    batch.check()


@pytest.mark.parametrize(("more_keys", "tall"), [(0, True), (900, False)])
def test_whole_prompts_take_tall_tiles_however_they_pad(backend, more_keys, tall):
    lq = [200, 128, 31, 256, 128, 200]
    sizes = {"lq": lq, "heads": (2, 1), "dim": 128, "layout": "ragged", "window": 0}
    batch = Batch(backend, np.random.default_rng(8), [n + more_keys for n in lq], **sizes)
    plan = raddle.plan(batch.q, batch.k, batch.v, target="sm_90a", **batch.options)
    assert ("192 rows" in str(plan)) == tall
    batch.check()


def test_prompts_that_outgrow_the_l2(backend):
    """The last ones are listed in two runs, and the first in one."""
    lq = [600, 580, 3, 640, 590, 610]
    sizes = {"lq": lq, "heads": (12, 12), "dim": 256, "layout": "ragged", "window": 0}
    Batch(backend, np.random.default_rng(8), lq, **sizes).check()


@pytest.mark.parametrize(
    ("page", "dim", "window"), [(16, 128, 0), (48, 96, None), (256, 128, 300), (8, 128, 0)]
)
def test_pages_of_sixteens_take_tall_tiles(backend, page, dim, window):
    sizes = {"lq": 570, "heads": (2, 1), "dim": dim, "page": page, "window": window}
    batch = Batch(backend, np.random.default_rng(8), [570, 1203], [0, 21], **sizes)
    plan = raddle.plan(batch.q, batch.k, batch.v, target="sm_90a", route="tiled", **batch.options)
    assert ("192 rows" in str(plan)) == (page != 8)
    batch.check(route="tiled")


@pytest.mark.parametrize("seed", range(4))
def test_any_table_of_blocks_beside_a_band(backend, seed):
    rng = np.random.default_rng(seed)
    side, window = pick(rng, [64, 100, 128, 256]), pick(rng, [0, 300, 700])
    lq, lk = pick(rng, [380, 570, 763]), pick(rng, [300, 763, 1100])
    q, k, v = (
        backend.put(rng.standard_normal((2, heads, n, 128)).astype(bfloat16))
        for heads, n in ((2, lq), (1, lk), (1, lk))
    )
    options = {"route": "tiled", "q_start": pick(rng, [0, 37, 400]), "return_lse": True}
    if rng.random() < 0.5:
        options["kv_lengths"] = backend.put(np.int32([lk - 90, lk]))
    for hidden in (0, 0.01, 0.5):
        listed = rng.random((2, 2, 1200 // side + 1, 1200 // side + 1)) >= hidden
        seen = listed.repeat(side, 2).repeat(side, 3)[:, :, options["q_start"] :][..., :lq, :lk]
        by_block = in_blocks(mask_of(window), backend.put(listed), side)
        by_pair = mask_of(window) & raddle.mask.array(backend.put(seen.copy()))
        (out, lse), expected = (
            raddle.attention(q, k, v, mask=mask, **options) for mask in (by_block, by_pair)
        )
        assert_close(out, wide(expected[0]))
        np.testing.assert_allclose(wide(lse), wide(expected[1]), rtol=2e-5, atol=1e-4)


def test_given_tall_tiles_test_a_ragged_predicate_themselves(backend, tmp_path):
    text = """!t = tensor<900x1x64xbf16>
func.func @f(%q: !t, %k: !t, %v: !t, %at: tensor<3xi32>) -> !t {
  %m = raddle.mask.where {
  ^bb0(%b: i64, %h: i64, %p: i64, %j: i64):
    %c200 = arith.constant 200 : i64
    %sum = arith.addi %p, %j : i64
    %sees = arith.cmpi sgt, %sum, %c200 : i64
    raddle.yield %sees : i1
  }
  %out = raddle.attention %q, %k, %v q_offsets(%at : tensor<3xi32>) kv_offsets(%at : tensor<3xi32>)
      mask(%m) plan(#raddle.plan<rows = 64, keys = 64>)
      tall(#raddle.tall<plan = <rows = 128, keys = 64>, cost = 10, fill = 2>) : !t, !t, !t -> !t
  return %out : !t
}"""
    arrays = np.random.default_rng(9).standard_normal((3, 900, 1, 64)).astype(bfloat16)
    check_with_the_reference(backend, tmp_path, text, [*arrays, np.int32([0, 330, 900])])

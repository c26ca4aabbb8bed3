"""Arrays whose rows start anywhere, with NaN on both sides of each."""

import math

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from batches import Batch
from support import check_attention, wide


def moved(backend, array, offset, gap):
    """A copy that starts `offset` elements into its memory, with `gap` more between its rows."""
    *outer, dim = array.shape
    memory = backend.nans(offset + math.prod(outer) * (dim + gap), array.dtype)
    view = memory[offset:].reshape(*outer, dim + gap)[..., :dim]
    view[...] = backend.put(array)
    return view


# Under a cap, even many queries read the arrays where they are.
@pytest.mark.parametrize(("lq", "cap"), [(2, {}), (210, {"max_scratch_bytes": 1 << 30})], ids=str)
@pytest.mark.parametrize(
    ("dtype", "dim"), [(bfloat16, 20), (bfloat16, 64), (bfloat16, 125), (np.float32, 64)]
)
def test_alignment_changes_no_bit(backend, dtype, dim, lq, cap):
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal((2, heads, length, dim), np.float32).astype(dtype)
        for heads, length in [(4, lq), (2, 301), (2, 301)]
    ]
    aligned = check_attention(*(moved(backend, x, 0, -dim % 8) for x in arrays), 0, **cap)
    # An odd stride gives each row of a tile another place in its 16 bytes.
    for offset, gap in [(1, 0), (2, 8), (4, 0), (7, 8), (0, 1), (3, 2), (0, 4)]:
        results = check_attention(*(moved(backend, x, offset, gap) for x in arrays), 0, **cap)
        for result, expected in zip(results, aligned, strict=True):
            np.testing.assert_array_equal(wide(result), wide(expected))


@pytest.mark.parametrize("lq", [2, 400])
def test_arrays_that_share_their_copying_code_keep_their_own_places(backend, lq):
    rng, cap = np.random.default_rng(1), {"max_scratch_bytes": 1 << 30}
    arrays = [
        rng.standard_normal((2, heads, length, dim), np.float32).astype(bfloat16)
        for heads, length, dim in [(4, lq, 128), (2, 401, 128), (2, 401, 117)]
    ]
    for places in [[(1, 0), (0, 3), (5, 8)], [(0, 0), (0, 0), (3, 0)], [(0, 0), (0, 1), (0, 3)]]:
        given = (moved(backend, x, *place) for x, place in zip(arrays, places, strict=True))
        check_attention(*given, 0, **cap)


@pytest.mark.parametrize("misaligned", ["q", "kv", "qkv"])
def test_many_queries_read_aligned_copies(backend, misaligned, scratch_taken):
    arrays = np.random.default_rng(0).standard_normal((3, 2, 2, 130, 64)).astype(bfloat16)
    aligned = check_attention(*(moved(backend, x, 0, 0) for x in arrays))
    plain = scratch_taken[-1]
    # The first of these differs from the call before only in its addresses.
    for place in [(1, 0), (0, 3)] if backend.on_gpu else [(0, 3)]:
        given = [
            moved(backend, x, *(place if name in misaligned else (0, 0)))
            for name, x in zip("qkv", arrays, strict=True)
        ]
        for result, expected in zip(check_attention(*given), aligned, strict=True):
            np.testing.assert_array_equal(wide(result), wide(expected))
        copies = len(misaligned) * arrays[0].nbytes if backend.on_gpu or backend.as_gpu else 0
        assert scratch_taken[-1] == plain + copies == raddle.plan(*given).scratch_bytes


def test_what_is_not_copied_to_be_aligned():
    def copied(lq=128, dim=64, batch=2, target="sm_90a", **options):
        x = np.zeros((batch, 2, 128, dim + 1), bfloat16)[..., :dim]
        x = np.broadcast_to(x, (2, *x.shape[1:]))
        return "first be copied" in str(raddle.plan(x[:, :, :lq], x, x, target=target, **options))

    assert copied() and copied(target="sm_80")
    assert not copied(target="cpu") and not copied(lq=127) and not copied(dim=60)
    assert not copied(batch=1) and not copied(max_scratch_bytes=1 << 30)
    assert not copied(kv_lengths=np.int32([5, 6]))


@pytest.mark.parametrize("lq", [1, [3, 140]], ids=str)
@pytest.mark.parametrize("page", [1, 16])
def test_pages_with_odd_rows(backend, page, lq):
    rng = np.random.default_rng(0)
    Batch(
        backend, rng, [333, 150], [7, 0], lq=lq, dim=77, page=page, layout="odd base offset"
    ).check()


def test_the_plan_names_misaligned_keys():
    q = np.zeros((1, 1, 4, 36), np.float16)
    for target in ("sm_90a", "sm_80"):
        assert "misaligned: q, k, v cannot be read in whole" in str(
            raddle.plan(q, q, q, target=target)
        )
    assert "misaligned" not in str(raddle.plan(*[q[..., :8].copy()] * 3, target="sm_90a"))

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


@pytest.mark.parametrize("lq", [2, 210])
@pytest.mark.parametrize(
    ("dtype", "dim"), [(bfloat16, 20), (bfloat16, 64), (bfloat16, 125), (np.float32, 64)]
)
def test_alignment_changes_no_bit(backend, dtype, dim, lq):
    rng = np.random.default_rng(0)
    arrays = [
        rng.standard_normal((2, heads, length, dim), np.float32).astype(dtype)
        for heads, length in [(4, lq), (2, 301), (2, 301)]
    ]
    aligned = check_attention(*(moved(backend, x, 0, -dim % 8) for x in arrays), 0)
    # An odd stride gives each row of a tile another place in its 16 bytes.
    for offset, gap in [(1, 0), (2, 8), (4, 0), (7, 8), (0, 1), (3, 2), (0, 4)]:
        results = check_attention(*(moved(backend, x, offset, gap) for x in arrays), 0)
        for result, expected in zip(results, aligned, strict=True):
            np.testing.assert_array_equal(wide(result), wide(expected))


@pytest.mark.parametrize("lq", [1, [3, 140]], ids=str)
@pytest.mark.parametrize("page", [1, 16])
def test_pages_with_odd_rows(backend, page, lq):
    rng = np.random.default_rng(0)
    Batch(
        backend, rng, [333, 150], [7, 0], lq=lq, dim=77, page=page, layout="odd base offset"
    ).check()


def test_the_plan_names_misaligned_keys():
    q = np.zeros((1, 1, 4, 36), np.float16)
    assert "misaligned: loads of k, v go row by row" in str(raddle.plan(q, q, q, target="sm_90a"))
    assert "k, v go element by element" in str(raddle.plan(q, q, q, target="sm_80"))
    assert "misaligned" not in str(raddle.plan(*[q[..., :8].copy()] * 3, target="sm_90a"))

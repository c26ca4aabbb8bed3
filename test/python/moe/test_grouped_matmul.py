"""`grouped_matmul`: every size of group, both layouts, both plans, and bad offsets."""

import mmap

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from experts import check_matmul, exact_matmul, matrices, offsets_of
from support import HALVES, assert_close, launches_of, nans_like, wide

# The first two take the plan for few rows.
GROUPS = [[2, 0, 3, 0, 1], [0, 0, 70, 0, 33], [128, 1, 0, 257, 127], [0, 2700, 0, 5, 300]]


def types_of(backend):
    return [*HALVES, np.float32, np.float64]


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize(("depth", "columns"), [(320, 520), (33, 65)])
def test_groups_of_any_size(backend, depth, columns, transposed):
    rng = np.random.default_rng(0)
    for n, dtype in enumerate(types_of(backend)):
        w = matrices(backend, rng, (5, depth, columns), dtype, transposed)
        bias = backend.normal(rng, (5, columns), [dtype, np.float32][transposed]) if n else None
        for sizes in GROUPS:
            x = backend.normal(rng, (sum(sizes), depth), dtype)
            offsets = backend.put(offsets_of(sizes, dtype=[np.int32, np.int64][n % 2]))
            assert launches_of(check_matmul, x, w, offsets, bias)[1] == 1


@pytest.mark.parametrize("seed", range(6))
def test_any_problem(backend, seed):
    rng = np.random.default_rng(seed)
    experts = int(rng.choice([1, 3, 31, 130, 300]))
    depth, columns = (int(rng.integers(1, 40) * rng.choice([1, 8])) for _ in range(2))
    dtype = types_of(backend)[seed % len(types_of(backend))]
    w = matrices(backend, rng, (experts, depth, columns), dtype, rng.random() < 0.5)
    bias = backend.normal(rng, (experts, columns), dtype)
    for mean in (0.3, 8, 40):
        sizes = rng.multinomial(int(mean * experts) + 1, rng.dirichlet(np.full(experts, 0.3)))
        before, after, gap = rng.integers(0, [150, 150, 3])
        x = backend.normal(rng, (before + sum(sizes) + after, depth + gap), dtype)[:, gap:]
        check_matmul(x, w, backend.put(offsets_of(sizes, before)), bias)


def test_empty_groups_are_not_read(backend):
    w = np.ones((4, 64, 64), np.float16) * np.float16([1, np.nan, 3, np.nan])[:, None, None] / 64
    x, offsets = np.ones((5, 64), np.float16), offsets_of([2, 0, 3, 0])
    out = raddle.grouped_matmul(*map(backend.put, (x, w, offsets)))
    assert (wide(out) == np.c_[[1, 1, 3, 3, 3]]).all()


@pytest.mark.parametrize("depth", [33, 72, 96])
@pytest.mark.parametrize("rows", [4, 40])
def test_sizes_off_the_tile_read_no_padding(backend, rows, depth):
    x, w = np.full((2 * rows, 128), np.nan, np.float16), np.full((2, 128, 128), np.nan, np.float16)
    x[:, :depth], w[:, :depth, :65] = 1, np.float16([1, 2])[:, None, None]
    x, offsets = backend.put(x)[:, :depth], backend.put(offsets_of([rows, rows]))
    for stored in (backend.put(w), backend.put(w.swapaxes(1, 2).copy()).swapaxes(1, 2)):
        out = backend.nans((2 * rows, 128), np.float16)
        raddle.grouped_matmul(x, stored[:, :depth, :65], offsets, out=out[:, :65])
        assert (wide(out)[:, :65] == np.repeat([depth, 2 * depth], rows)[:, None]).all()
        assert np.isnan(wide(out)[:, 65:]).all()


@pytest.mark.parametrize("size", [3, 200])
def test_nan_stays_in_its_row_and_outside_every_group_gives_zero(backend, size):
    rng = np.random.default_rng(0)
    x = rng.standard_normal((4 * size, 64)).astype(bfloat16)
    x[:size] = x[3 * size :] = x[2 * size - 1] = np.nan
    w, offsets = matrices(backend, rng, (2, 64, 64), bfloat16), offsets_of([size, size], size)
    out = wide(raddle.grouped_matmul(backend.put(x), w, backend.put(offsets)))
    assert np.isnan(out).any(axis=1).nonzero()[0].tolist() == [2 * size - 1]
    assert not out[:size].any()
    assert not out[3 * size :].any()


@pytest.mark.parametrize("shape", [(0, 2, 8, 8), (5, 0, 8, 8), (5, 2, 0, 8), (5, 2, 8, 0)], ids=str)
def test_any_size_may_be_zero(backend, shape):
    rng, (rows, experts, depth, columns) = np.random.default_rng(0), shape
    check_matmul(
        backend.normal(rng, (rows, depth), np.float16),
        matrices(backend, rng, shape[1:], np.float16),
        backend.put(np.linspace(0, rows, experts + 1).astype(np.int32)),
        backend.normal(rng, (experts, columns), np.float16),
    )


@pytest.mark.parametrize("bad", [-5, 3, 47, 51, 2**32 + 20, -(2**63)])
@pytest.mark.parametrize("unit", [1, 30])
def test_a_bad_offset_spoils_only_its_own_groups(backend, unit, bad):
    rng = np.random.default_rng(0)
    x, w = (
        backend.normal(rng, (50 * unit, 64), bfloat16),
        matrices(backend, rng, (5, 64, 64), bfloat16),
    )
    good = offsets_of([10 * unit] * 5, dtype=np.int64)
    given = good.copy()
    given[2] = bad * unit if abs(bad) < 100 else bad
    out = nans_like(x, tuple(x.shape))

    def call():
        raddle.grouped_matmul(x, w, backend.put(given), out=out)
        raddle.check()

    with pytest.raises(raddle.Error, match=r"offsets runs backwards .* for expert [12]"):
        call()
    kept = np.r_[: good[1], good[3] : good[5]]
    assert_close(out[kept], exact_matmul(x, w, good)[kept])
    assert np.isfinite(wide(out)).all()


def test_weights_past_2_to_the_31_elements(backend):
    rng, shape = np.random.default_rng(0), (4100, 1024, 1024)
    if backend.on_gpu:
        whole = backend.put(np.zeros(1, np.float16)).new_empty(shape)
    else:
        # Only the pages that are touched take memory.
        flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | 0x4000  # MAP_NORESERVE
        whole = np.frombuffer(mmap.mmap(-1, 2 * np.prod(shape), flags), np.float16).reshape(shape)
    sizes = np.zeros(shape[0], int)
    for e in (1, 2048, 4099):
        whole[e], sizes[e] = matrices(backend, rng, (1, *shape[1:]), np.float16)[0], 9
    x = backend.normal(rng, (27, 1024), np.float16)
    for w in (whole, whole.swapaxes(1, 2)):
        check_matmul(x, w, backend.put(offsets_of(sizes)))


def test_new_row_counts_compile_nothing():
    w = np.ones((2, 8, 24), np.float32)
    check_matmul(np.ones((1, 8), np.float32), w, offsets_of([1, 0]))
    before = raddle.stats().compiles
    for rows in (0, 2, 500):
        check_matmul(np.ones((rows, 8), np.float32), w, offsets_of([0, rows]))
    assert raddle.stats().compiles == before


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("changed", "message"),
    [
        ({"x": zeros(5, 9)}, r"x has shape \[5, 9\], but w has shape \[3, 8, 6\]"),
        ({"w": zeros(3, 6, 9).mT}, r"x has shape \[5, 8\], but w has shape \[3, 9, 6\]"),
        ({"offsets": zeros(3, dtype=int)}, r"offsets has shape \[3\], but w has shape \[3, 8, 6\]"),
        ({"bias": zeros(3, 8)}, r"bias has shape \[3, 8\], but w has shape \[3, 8, 6\]"),
        ({"out": zeros(5, 7)}, r"out has shape \[5, 7\], expected \[5, 6\]"),
        ({"x": zeros(8)}, r"x has shape \[8\] .* expected \[T,K\]"),
        ({"w": zeros(8, 6)}, r"w has shape \[8, 6\], expected 3 axes"),
        ({"w": zeros(3, 8, 12)[..., ::2]}, "one of its last two axes must be contiguous"),
        ({"w": zeros(3, 8, 6, dtype=np.float16)}, "w holds f16, expected f32"),
        ({"w": zeros(3, 8, 6, dtype=np.int8)}, "w holds int8"),
        ({"bias": zeros(3, 6, dtype=np.float16)}, "bias .* holds f16, expected .* f32"),
        ({"offsets": zeros(4)}, "offsets .* holds f32, expected .* i32 or i64"),
    ],
)
def test_refusals(changed, message):
    given = {"x": zeros(5, 8), "w": zeros(3, 8, 6), "offsets": zeros(4, dtype=int), **changed}
    with pytest.raises(raddle.Error, match=message):
        raddle.grouped_matmul(**given)

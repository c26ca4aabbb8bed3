"""Kernels written by hand in rtile, and graphs of several ops."""

import re
from pathlib import Path

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from support import EXAMPLES, assert_close, exact_attention, wide

PROGRAMS = Path(__file__).parents[1] / "programs"


def matmul_of(backend):
    text = (EXAMPLES / "matmul.mlir").read_text()
    return backend.compile(
        text.replace("stages = 4", "stages = 2") if backend.plans == "sm_80" else text
    ).matmul


@pytest.mark.parametrize(
    ("m", "k", "n"), [(128, 64, 256), (1, 1, 1), (300, 0, 70), (257, 333, 519), (2200, 136, 2304)]
)
def test_matmul(backend, m, k, n):
    rng = np.random.default_rng(0)
    a, b = backend.normal(rng, (m, k), bfloat16), backend.normal(rng, (k, n), bfloat16)
    assert_close(matmul_of(backend)(a, b, out=backend.nans((m, n), bfloat16)), wide(a) @ wide(b))


def test_a_failed_requirement_writes_nothing(backend):
    a, b, out = (backend.put(np.ones(shape, bfloat16)) for shape in [(4, 8), (16, 4), (4, 4)])
    with pytest.raises(raddle.Error, match="a has 8 columns, but b has 16 rows"):
        matmul_of(backend)(a, b, out=out)
    assert np.all(wide(out) == 1)


def test_groups_found_on_the_device(backend):
    rng = np.random.default_rng(0)
    x, w = backend.normal(rng, (150, 64), np.float16), backend.normal(rng, (3, 72, 64), np.float16)
    bias = backend.normal(rng, (3, 72), np.float32)
    experts = np.array([2, 0, 1], np.int32)
    text = (PROGRAMS / "grouped.mlir").read_text()
    module = backend.compile(
        re.sub(r"(tile<(\d+x)?)72", r"\g<1>80", text) if backend.plans == "sm_80" else text
    )
    out = module.grouped(x, w, bias, backend.put(experts), out=backend.nans((150, 72), np.float32))
    of_row = np.repeat(experts, 64)[:150]
    exact = np.tanh((np.einsum("tk,tnk->tn", wide(x), wide(w)[of_row]) + wide(bias)[of_row]) / 8)
    assert_close(out, exact)


@pytest.mark.parametrize("steps", [0, 1, 4])
def test_carried_tiles_may_trade_places(backend, steps):
    x = backend.normal(np.random.default_rng(0), (50, 20), bfloat16)
    first, second = np.zeros((50, 20), bfloat16), wide(x).astype(bfloat16)
    for _ in range(steps):
        first, second = second, first + second
    module = backend.compile((PROGRAMS / "fibonacci.mlir").read_text())
    out, top = module.fibonacci(x, steps)
    np.testing.assert_array_equal(wide(out), wide(first))
    np.testing.assert_array_equal(wide(top), wide(first).max(axis=1, initial=0))


def test_an_intermediate_lives_in_the_workspace(backend):
    rng = np.random.default_rng(0)
    x, k = (backend.normal(rng, (2, 2, n, 64), np.float16) for n in (140, 75))
    out = backend.compile((PROGRAMS / "chain.mlir").read_text()).chain(x, k)
    middle = exact_attention(x, x, x, 0)[0].astype(np.float16)
    assert_close(out, exact_attention(middle, k, k, 20, 0.25, 3)[0], 2e-3)


def test_pages_found_on_the_device(backend):
    rng = np.random.default_rng(0)
    q = backend.normal(rng, (3, 8, 64), np.float16, 0.1)
    k, v = (backend.normal(rng, (30, 16, 64), np.float16) for _ in range(2))
    table, lengths = rng.permutation(30).reshape(3, 10).astype(np.int32), np.int32([160, 1, 37])
    module = backend.compile((PROGRAMS / "paged.mlir").read_text())
    out = module.decode(q, k, v, backend.put(table), backend.put(lengths))
    for b, length in enumerate(lengths):
        keys, values = (wide(x)[table[b]].reshape(1, 1, -1, 64)[:, :, :length] for x in (k, v))
        assert_close(out[b], exact_attention(q[None, None, b], keys, values, scale=1)[0][0, 0])


@pytest.mark.parametrize(
    ("dividend", "expected"),
    [(100, [20, 100, -100]), (-(2**31), [-429496729, -(2**31), -(2**31)]), (0, [5, 0, -1])],
)
def test_no_division_traps(backend, dividend, expected):
    module = backend.compile((PROGRAMS / "divide.mlir").read_text())
    assert module.divide(backend.put(np.int32([[5, 0, -1]])), dividend).tolist() == [expected]


def test_a_row_that_a_table_lacks_has_no_pages(backend):
    x = backend.normal(np.random.default_rng(0), (48, 1, 64), np.float32)
    table = backend.put(np.arange(48, dtype=np.int32).reshape(3, 16))[1:2]
    gather = backend.compile((PROGRAMS / "gather.mlir").read_text()).gather
    np.testing.assert_array_equal(wide(gather(x, table, 0)), wide(x)[16:32, 0])
    assert not any(wide(gather(x, table, which)).any() for which in (-1, 1))

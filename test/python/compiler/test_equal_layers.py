"""Layers that differ only in their arrays have their kernels written once, and no others."""

import re

import numpy as np
import pytest
from ml_dtypes import float8_e4m3fn

import raddle
from support import assert_close, tool

mask = raddle.mask
STARTS = np.int32([3])


def coded(x, format):
    return raddle.Quantized(x, np.ones(1, np.float32), format=format)


def shifted(by):
    return {"score": lambda s, b, h, p, j: s + by * (j - p)}


# Each gives a call's k, v and options, from two arrays of values and one of bytes.
PAIRS = {
    "windows": [lambda k, v, _, n=n: (k, v, {"mask": mask.window(n)}) for n in (3, 4)],
    "masks": [
        lambda k, v, _, m=m: (k, v, {"mask": m})
        for m in (mask.window(2) & mask.chunked(8), mask.window(2) | mask.chunked(8))
    ],
    "constants of a score": [lambda k, v, _, n=n: (k, v, shifted(n)) for n in (1, 2)],
    "formats": [lambda k, _, c, f=f: (k, coded(c, f), {}) for f in ("e4m3", "e5m2")],
    "shared keys": [
        lambda k, v, _: (k, k[..., :16], {}),
        lambda k, v, _: (k, v[..., :16], {}),
    ],
    "lengths or starts": [
        lambda k, v, _, name=name: (k, v, {name: STARTS}) for name in ("kv_lengths", "kv_starts")
    ],
}


def arrays():
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 20, 32), np.float32)
    return q, k, v, v.astype(float8_e4m3fn).view(np.uint8)


def call(layer, q, *others):
    k, v, options = layer(*others)
    return raddle.attention(q, k, v, route="tiled", **options)


@pytest.mark.parametrize("name", PAIRS)
def test_layers_that_differ_keep_their_own_results(name):
    together = raddle.jit(lambda *given: [call(layer, *given) for layer in PAIRS[name]])
    for layer, out in zip(PAIRS[name], together(*arrays()), strict=True):
        assert_close(out, call(layer, *arrays()).astype(np.float64))


def test_equal_layers_write_one_kernel(tmp_path):
    def model(q, layers):
        for k, v in layers:
            q = raddle.attention(q, k, v, mask=mask.causal(), route="tiled")
        return q

    q, k, v, _ = arrays()
    source = tmp_path / "f.mlir"
    source.write_text(raddle.jit(model).mlir(q, [[k.copy(), v.copy()] for _ in range(4)]))
    text = tool("raddle-opt", source, "-raddle-route=target=cpu", "-convert-raddle-to-tile")
    assert len(re.findall(r"rtile\.kernel @", text)) == 1
    assert len(re.findall(r"rtile\.launch @attention_kernel\(", text)) == 4

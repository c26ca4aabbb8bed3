"""What a view cannot be, and where it cannot go, is refused by name."""

import ml_dtypes
import numpy as np
import pytest

import raddle
from codes import E4M3, E5M2, as_tensor
from raddle import Quantized, concat


def zeros(*shape, dtype=np.float32):
    return np.zeros(shape, dtype)


def refused(message, call, *arguments, **options):
    before = raddle.stats().launches
    with pytest.raises(raddle.Error, match=message):
        call(*arguments, **options)
    assert raddle.stats().launches == before


def coded(*shape, format="e4m3", scales=1.0, **options):
    return Quantized(zeros(*shape, dtype=np.uint8), scales, format=format, **options)


FNUZ = zeros(4, 64, dtype=ml_dtypes.float8_e4m3fnuz)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": None}, "codes holds uint8, so format must say"),
        ({"format": "fp8"}, "format must be one of 'e4m3', .* got 'fp8'"),
        ({"format": "e4m3fnuz"}, "got 'e4m3fnuz'"),
        ({"codes": FNUZ}, "float8_e4m3fnuz, .* fnuz formats are not supported"),
        ({"codes": zeros(4, 64, dtype=E5M2)}, "codes holds float8_e5m2, but format is 'e4m3'"),
        ({"codes": zeros(4, 64, dtype=np.int8), "format": "e2m1"}, "int8, but format is 'e2m1'"),
        ({"codes": zeros(4, 64)}, "codes holds float32, expected"),
        ({"codes": zeros(dtype=np.uint8)}, r"codes has shape \[\], expected 1 to 5 axes"),
        ({"codes": [1]}, "codes must be a NumPy array"),
        ({"scales": zeros(4)}, r"scales has shape \[4\], which does not broadcast to \[4, 64\]"),
        ({"scales": zeros(4, 2)}, r"scales has shape \[4, 2\].* give block="),
        ({"scales": zeros(4, 2), "block": (24,)}, r"scales .* to \[4, 3\]"),
        ({"scales": zeros(1, 4, 1)}, r"scales has shape \[1, 4, 1\]"),
        ({"scales": zeros(4, 2), "block": (32,), "format": "e2m1"}, r"scales .* to \[4, 4\]"),
        ({"scales": zeros(4, 1, dtype=float)}, "scales holds float64, expected float32 or"),
        ({"scales": zeros(4, 1, dtype=E5M2)}, "scales holds float8_e5m2"),
        ({"scales": None}, "scales must be a number"),
        ({"scales": float("nan")}, "scales is nan, expected a finite f32"),
        ({"block": 32}, "block must be a tuple"),
        ({"block": (1, 1, 1)}, "block must be a tuple of extents for up to 2 last axes"),
        ({"block": (0,)}, r"block is \(0,\), expected extents from 1"),
        ({"block": (2.0,)}, "each extent of block must be an integer"),
        ({"zeros": 8}, "only format 'uint4' takes zeros"),
        ({"format": "uint4"}, "format 'uint4' needs zeros"),
        ({"format": "uint4", "zeros": 17}, "zeros is 17, expected an integer from 0 to 16"),
        ({"format": "uint4", "zeros": 7.5}, "zeros is 7.5, expected an integer"),
        ({"format": "uint4", "zeros": zeros(4, 1)}, "zeros holds float32, expected uint8"),
        ({"format": "uint4", "zeros": zeros(3, 1, dtype=np.uint8)}, r"zeros has shape \[3, 1\]"),
        ({"factor": zeros(4, 64)}, r"factor has shape \[4, 64\], .* to \[4, 1\]"),
        ({"factor": zeros(4, 1, dtype=np.float16)}, "factor holds float16, expected float32"),
        ({"scaling": "dynamic"}, "scaling must be one of"),
        ({"dtype": "int8"}, "dtype is int8, expected float16"),
    ],
)
def test_a_wrong_quantized(changes, message):
    given = {"codes": zeros(4, 64, dtype=np.uint8), "format": "e4m3", **changes}
    refused(message, Quantized, **given)


@pytest.mark.parametrize(
    ("index", "message"),
    [
        (np.s_[..., 8:], "starts at 8, which is not on the edge of a block of 32"),
        (np.s_[:, 1:], "starts at 1, which is not on the edge of a block of 2"),
        (np.s_[..., :7], "ends at 7, which is not on the edge of a byte"),
        (np.s_[::2], "must have a step of 1"),
        (np.s_[..., 0], "the last axis of a view can only be sliced"),
        (np.s_[3], "index 3 is outside axis 0"),
        (np.s_[[0, 1]], "must be an integer"),
        (np.s_[:, :, :, :], "too many parts"),
    ],
    ids=str,
)
def test_a_wrong_slice(index, message):
    refused(message, coded(3, 4, 32, format="e2m1", block=(2, 32)).__getitem__, index)


def test_a_slice_cannot_start_inside_a_byte():
    refused("not on the edge of a byte", coded(8, format="e2m1").__getitem__, np.s_[1:])


@pytest.mark.parametrize(
    ("parts", "message"),
    [
        ([], "1 to 4 parts, got 0"),
        ([zeros(2)] * 5, "1 to 4 parts, got 5"),
        (zeros(2, 2), "parts must be a list"),
        ([zeros(2, 3), coded(3, 3)], r"part 1 has shape \[3, 3\], but part 0 has shape \[2, 3\]"),
        ([zeros(2), zeros(2, dtype=np.float16)], "part 1 holds float16, but an earlier part"),
        ([zeros(2, dtype=E4M3)], "part 0 holds float8_e4m3fn, expected floats, or codes in a"),
    ],
)
def test_a_wrong_concat(parts, message):
    refused(message, concat, parts)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format": "e2m1"}, "the format of quantize must be one of"),
        ({"x": zeros(4, dtype=np.int32)}, "holds int32, expected 1 to 5 axes of floats"),
        ({"x": coded(4)}, "x must be a NumPy array, .* got Quantized"),
        ({"scaling": "fixed"}, "scaling is 'fixed', which needs scales"),
        ({"scaling": "pow2", "scales": 1.0}, "scaling is 'pow2', .* but scales are given"),
        ({"scales": zeros(3)}, r"scales has shape \[3\]"),
        ({"block": (1, 1, 2)}, "block must be a tuple"),
    ],
)
def test_a_wrong_quantize(changes, message):
    refused(message, raddle.quantize, **{"x": zeros(4, 8), "format": "e4m3", **changes})


def test_a_wrong_dequantize():
    refused("a must be a raddle.Quantized or a raddle.concat", raddle.dequantize, zeros(4))
    refused("dtype is int32", raddle.dequantize, coded(4), np.int32)
    refused("out holds f16, expected f32", raddle.dequantize, coded(4), out=zeros(4, dtype="f2"))


K = 1, 2, 5, 16


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"k": zeros(*K, dtype=E4M3)}, "k holds float8_e4m3fn, .* raddle.Quantized, with their"),
        ({"v": as_tensor(zeros(*K, dtype=E5M2), "cpu")}, "v holds float8_e5m2, .* raddle.Quant"),
        ({"k": FNUZ}, "k holds float8_e4m3fnuz, and the fnuz formats are not supported"),
        ({"q": coded(*K, format="e5m2")}, "q has format 'e5m2', but a quantised q must be 'e4m3'"),
        ({"q": concat([coded(*K)])}, "q must be a plain array or a concat of such"),
        ({"q": coded(*K, dtype="float16")}, "k holds 'f32', but q holds 'f16'"),
        ({"k": coded(1, 2, 5, 8, format="e2m1")}, "k has format 'e2m1', but keys and values"),
        ({"v": concat([coded(*K, format="uint4", zeros=8)])}, "v has format 'uint4'"),
        ({"k": coded(2, 5, 16)}, r"k has shape \[2, 5, 16\], expected 4 axes"),
        ({"k": coded(1, 2, 5, 8)}, "k has head dim 8, but q has 16"),
        ({"v": coded(1, 2, 6, 16)}, "v has length 6, but k has 5"),
        ({"v": concat([zeros(*K, dtype=np.float16)])}, "v holds 'f16', but q holds 'f32'"),
        ({"bias": coded(5, 5)}, "bias must be a NumPy array, .* got Quantized"),
    ],
)
def test_a_wrong_attention(changes, message):
    refused(message, raddle.attention, **{**dict.fromkeys("qkv", zeros(*K)), **changes})


ROWS = 1, 2, 5, 1


@pytest.mark.parametrize(
    ("cache", "message"),
    [
        (zeros(*K, dtype=E4M3), "holds float8_e4m3fn"),
        (coded(*K, factor=2.0), "is written, so it cannot have a factor"),
        (coded(1, 2, 5, 8, format="e2m1"), "has format 'e2m1'"),
        (coded(2, 5, 16), r"has shape \[2, 5, 16\]"),
        (coded(*K, scaling="absmax"), "its scales must be an array, and not a number"),
        (coded(*K, scales=zeros(2, 1, 1), scaling="absmax"), "an entry for each slot, head and"),
        (coded(*K, scales=zeros(*ROWS), block=(8,), scaling="pow2"), r"block, \[1, 2, 5, 2\]"),
        (coded(*K, scales=zeros(1, 2, 1, 1), block=(5, 16), scaling="pow2"), "within one row"),
        (coded(*K, scales=zeros(*ROWS, dtype="u1"), scaling="absmax"), "must hold float32, but"),
        (coded(*K, scales=zeros(*ROWS, dtype="f2"), scaling="pow2"), "but hold float16"),
        (
            coded(*K, scales=np.broadcast_to(zeros(1), ROWS), scaling="absmax"),
            "'s scales is read-only",
        ),
        (Quantized(zeros(1, 2, 5, 32, dtype=E4M3)[..., ::2]), "a stride of 2 along its last axis"),
    ],
)
def test_a_cache_that_cannot_be_written(cache, message):
    refused(f"k_cache.*{message}", raddle.append_kv, cache, None, zeros(*K), None, 0)
    refused(f"present.*{message}", raddle.copy_kv, zeros(*K), cache, np.int32([1]))


def test_what_is_appended_is_plain():
    refused("k must be a plain array", raddle.append_kv, coded(*K), None, coded(*K), None, 0)


def test_two_caches_cannot_write_one_array_of_scales():
    scales = zeros(*ROWS)
    caches = (coded(*K, scales=scales, scaling="absmax") for _ in "kv")
    refused("scales is written, so it must not", raddle.append_kv, *caches, zeros(*K), zeros(*K), 0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"w": zeros(2, 16, 8, dtype=E4M3)}, "w holds float8_e4m3fn"),
        ({"w": coded(2, 16, 4, format="e2m1")}, "packed along N, but they must be packed along K"),
        ({"w": coded(16, 8)}, r"w has shape \[16, 8\], expected 3 axes"),
        ({"w": coded(2, 8, 16, format="e2m1").mT}, r"but w has shape \[2, 32, 8\]"),
        ({"w": concat([zeros(2, 16, 8, dtype="f2")])}, "w holds f16, expected f32"),
        ({"x": coded(3, 16, format="int8")}, "x has format 'int8', but a quantised x must be"),
        ({"x": coded(16)}, r"x has shape \[16\], expected \[T,K\]"),
        ({"x": concat([zeros(3, 16)])}, "x must be a NumPy array, .* got Concat"),
    ],
)
def test_a_wrong_matmul(changes, message):
    given = {"x": zeros(3, 16), "w": coded(2, 16, 8), "offsets": np.int32([0, 1, 3]), **changes}
    refused(message, raddle.grouped_matmul, **given)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantize": "int8"}, "quantize must be one of 'e4m3', None"),
        ({"scaling": "fixed"}, "scaling must be one of 'absmax', 'pow2'"),
        ({"quantize": None, "scaling": "pow2"}, "scaling is 'pow2', which needs quantize"),
        ({"w_in": zeros(2, 16, 8)}, "needs weights of format 'e4m3', but w_in is plain"),
        ({"w_out": coded(2, 4, 16, format="e5m2")}, "but w_out has format 'e5m2'"),
        ({"x": coded(3, 16)}, "x must be a NumPy array, .* got Quantized"),
        (
            {"w_in": concat([coded(2, 16, 4), coded(2, 16, 4, scales=zeros(2, 1), block=(8, 1))])},
            r"one block along K, but w_in's parts have \[8, 16\]",
        ),
    ],
)
def test_a_wrong_layer(changes, message):
    given = {"x": zeros(3, 16), "w_in": coded(2, 16, 8), "w_out": coded(2, 4, 16)}
    given |= {"weights": zeros(3, 1), "ids": zeros(3, 1, dtype=np.int32), "quantize": "e4m3"}
    refused(message, raddle.moe, **{**given, **changes})

"""`quantize` and `dequantize`, bit for bit, and the slices of a view."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from codes import (
    E4M3,
    E8M0,
    HOST,
    LARGEST,
    SCALE_TYPES,
    TYPES,
    Coded,
    as_scales,
    as_tensor,
    assert_holds,
    assert_same,
    blocks_in,
    broadcast_sizes,
    coded_from,
    coded_like,
    cuts,
    decode,
    exact_quantize,
    get,
    joined,
    pick,
    put,
    random_coded,
    rng_for,
    scattered,
    values_of,
)
from raddle import Quantized

FORMATS = [*TYPES, "e2m1", "uint4"]
FLOATS = [np.float32, bfloat16, np.float16, np.float64]
BYTES = np.arange(256, dtype=np.uint8)


def check_dequantize(backend, view, values, dtype=np.float32):
    out = backend.nans(values.shape, dtype)
    assert view.shape == values.shape
    assert raddle.dequantize(view, dtype, out=out) is out
    with np.errstate(over="ignore"):
        assert_same(out, values.astype(dtype))


@pytest.mark.parametrize("format", FORMATS)
def test_every_code(backend, format):
    coded = Coded(BYTES.reshape(4, 64), 1.0, format, zeros=0.0 if format == "uint4" else None)
    check_dequantize(backend, coded.on(backend), coded.values())


@pytest.mark.parametrize("dtype", [E4M3, E8M0, np.uint8])
def test_every_scale_of_one_byte(backend, dtype):
    coded = Coded(np.int8([[1, -3]] * 256), BYTES[:, None].view(dtype), "int8")
    check_dequantize(backend, coded.on(backend), coded.values())


def test_writes_saturate_and_round_ties_to_even(backend):
    x = np.float32([1000, -np.inf, 256, 17, 19, 2**-10, 1.5 * 2**-9])
    made = raddle.quantize(backend.put(x), "e4m3", scales=1)
    assert get(made.codes).tobytes().hex(" ") == "7e fe 78 58 5a 00 02"


@pytest.mark.parametrize("format", TYPES)
def test_every_code_and_every_tie_is_written(backend, format):
    levels = np.unique(decode(BYTES, format))
    levels = levels[np.isfinite(levels)]
    ties = (levels[1:] + levels[:-1]) / 2
    near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    edges = np.float32([np.nan, np.inf, -np.inf, -0.0, 3e38, -1e-42, LARGEST[format] * 1.04])
    x = np.concatenate([levels, ties, *near, edges])
    for scale in (1.0, 0.3):
        made = raddle.quantize(backend.put(x * np.float32(scale)), format, scales=scale)
        assert_holds(made, exact_quantize(x * np.float32(scale), format, (), scales=scale))


def test_a_block_of_zeros_has_a_scale(backend):
    made = raddle.quantize(backend.put(np.zeros(128, np.float32)), "e4m3")
    assert not get(made.codes).any()
    assert_same(made.scales, np.float32([1e-4]) / np.float32(448))


def test_a_power_of_two_is_not_rounded_up(backend):
    x = np.float32([[448 * 4, 1], [np.nextafter(np.float32(448 * 4), np.inf), 1], [0, 0]])
    made = raddle.quantize(backend.put(x), "e4m3", scaling="pow2")
    assert_same(made.scales, np.float32([[4], [8], [2**-22]]))


@pytest.mark.parametrize(("zeros", "values"), [(8, [-4, 3.5]), (0, [0, 7.5]), (16, [-8, -0.5])])
def test_a_zero_point_is_taken_as_it_is(backend, zeros, values):
    for given in (zeros, put(backend, np.uint8([zeros]))):
        view = Quantized(put(backend, np.uint8([0xF0])), 0.5, format="uint4", zeros=given)
        check_dequantize(backend, view, np.float32(values))


def random_shape(rng):
    leading = [int(pick(rng, [1, 2, 3, 5])) for _ in range(rng.integers(5))]
    if leading:
        leading[-1] = int(pick(rng, [1, 7, 40, 130]))
    return *leading, int(pick(rng, [2, 18, 64, 128, 200]))


@pytest.mark.parametrize("seed", range(12))
def test_random_views_are_dequantized(backend, seed):
    rng = rng_for(backend, seed)
    x, plain = rng.standard_normal(random_shape(rng)), pick(rng, FLOATS)
    parts = [
        scattered(rng, x[..., cut].astype(plain))
        if i and rng.random() < 0.4
        else random_coded(rng, x[..., cut], FORMATS)
        for i, cut in enumerate(cuts(rng, x.shape[-1], pick(rng, [1, 1, 2, 4]), 2))
    ]
    if len(parts) == 1 and x.ndim > 1 and rng.random() < 0.5:
        parts = [parts[0].mT]
    check_dequantize(backend, joined(backend, parts), values_of(parts), pick(rng, FLOATS))


@pytest.mark.parametrize("seed", range(12))
def test_random_arrays_are_quantized(backend, seed):
    rng = rng_for(backend, seed)
    shape, dtype, format = random_shape(rng), pick(rng, FLOATS), pick(rng, list(TYPES))
    x = rng.standard_normal(shape, np.float32) * np.float32(10) ** rng.integers(-6, 3, shape[-1])
    x = scattered(rng, x.astype(np.float32).astype(dtype))
    block = tuple(pick(rng, [1, 3, 32, 128]) for _ in range(rng.integers(min(len(shape), 3) + 1)))
    options = {"scaling": pick(rng, ["absmax", "pow2", "fixed"])}
    if options["scaling"] == "fixed":
        numbers = rng.uniform(0.01, 2, broadcast_sizes(rng, blocks_in(shape, block)))
        options["scales"] = scattered(rng, as_scales(numbers, pick(rng, SCALE_TYPES)))
    given = {name: put(backend, value) for name, value in options.items()}
    made = raddle.quantize(put(backend, x), format, block=block, **given)
    assert_holds(made, exact_quantize(x, format, block, **options))
    assert (made.block, made.dtype, made.shape) == (block, np.dtype(dtype).name, shape)
    assert get(made.codes).dtype == (np.int8 if format == "int8" else np.uint8)


@pytest.mark.parametrize("block", [None, (128,), (128, 128)])
def test_the_usual_blocks(backend, block):
    x = np.random.default_rng(0).standard_normal((2, 300, 448)).astype(bfloat16)
    made = raddle.quantize(backend.put(x), "e4m3", block=block)
    assert_holds(made, exact_quantize(x, "e4m3", block or (448,)))


def test_new_sizes_and_numbers_compile_nothing():
    def round_trip(rows, scale):
        x = np.full((rows, 3, rows + 1, 24), 6, np.float32)
        for made in (raddle.quantize(x, "int8"), raddle.quantize(x, "int8", scales=scale)):
            np.testing.assert_allclose(raddle.dequantize(made), x, rtol=1e-6)

    round_trip(4, 0.5)
    before = raddle.stats()
    for rows in (1, 0, 9):
        round_trip(rows, 3.0)
    assert (raddle.stats().compiles, raddle.stats().cache_hits) == (
        before.compiles,
        before.cache_hits,
    )


class Foreign:
    """It has DLPack, and nothing else."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("library", ["numpy", "torch", "dlpack", "jax"])
@pytest.mark.parametrize("format", TYPES)
def test_a_librarys_type_names_the_format(library, format):
    def move(array):
        if library == "jax":
            return pytest.importorskip("jax.numpy").asarray(array)
        tensor = as_tensor(array, "cpu")
        return {"numpy": array, "torch": tensor, "dlpack": Foreign(tensor)}[library]

    coded = Coded(BYTES.reshape(4, 64), np.uint8([[126], [127], [0], [130]]), format)
    view = Quantized(move(coded.codes.view(TYPES[format])), move(coded.scales.view(E8M0)))
    assert view.format == format
    check_dequantize(HOST, view, coded.values())


def test_a_view_has_its_arguments():
    codes, scales, factor = np.zeros((3, 4, 8), np.uint8), np.ones((4, 2), np.float32), 2.0
    given = {"format": "uint4", "block": (8,), "zeros": 3, "factor": factor, "scaling": "pow2"}
    view = Quantized(codes, scales, **given, dtype=np.float16)
    assert view.codes is codes and view.scales is scales and view.dtype == "float16"
    assert {name: getattr(view, name) for name in given} == given
    assert (view.shape, view.mT.shape, view.mT.mT.shape) == ((3, 4, 16), (3, 16, 4), (3, 4, 16))


def test_one_element_of_e8m0_scales_is_still_e8m0():
    view = Quantized(np.int8([3]), np.uint8([128, 129])[1])
    assert raddle.dequantize(view) == 12


def sliceable(format):
    rng = np.random.default_rng(0)
    zeros = rng.integers(0, 16, (3, 1, 5), np.uint8)
    factor = rng.uniform(1, 2, (10, 1)).astype(np.float32)
    x = rng.standard_normal((2, 3, 10, 72))
    return coded_like(rng, x, format, (4, 16), (2, 1, 3, 5), zeros=zeros, factor=factor)


@pytest.mark.parametrize("format", ["e4m3", "uint4"])
@pytest.mark.parametrize(
    "index",
    [
        np.s_[1],
        np.s_[-1, 1:],
        np.s_[:, 2, 4:9],
        np.s_[..., 16:50],
        np.s_[..., 8:, -8:],
        np.s_[:, :, 7],
        np.s_[0, None, :, None],
        np.s_[..., 5:2, :],
        np.s_[:9, ..., :1000],
    ],
    ids=str,
)
def test_slices(format, index):
    coded = sliceable(format)
    view, expected = coded.on(HOST)[index], coded.values()[index]
    assert view.shape == expected.shape
    if expected.size:
        assert np.shares_memory(view.codes, coded.codes)
        assert_same(coded_from(view).values(), expected)


def test_slices_of_a_transpose_and_of_a_concat():
    coded, plain = sliceable("uint4"), np.ones((2, 3, 10, 5), np.float32).cumsum(-1)
    check_dequantize(HOST, coded.on(HOST).mT[1, :, 32:, 4:7], coded.mT.values()[1, :, 32:, 4:7])
    whole = raddle.concat([plain, raddle.concat([coded.on(HOST), plain])])
    values = values_of([plain, coded, plain])
    for index, parts in [(np.s_[1, :, 4:, 3:-1], 3), (np.s_[..., 21:77], 1), (np.s_[..., 77:], 1)]:
        assert len(whole[index].parts) == parts
        check_dequantize(HOST, whole[index], values[index])

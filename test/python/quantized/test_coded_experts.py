"""Experts whose weights are quantised, as checkpoints store them."""

import functools
import math
import mmap

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from codes import (
    E4M3,
    ON_GPU_PLANS,
    TYPES,
    blocks_in,
    coded_like,
    cuts,
    decode,
    encode,
    exact_quantize,
    get,
    joined,
    pick,
    put,
    random_coded,
    rng_for,
    values_of,
    viewed,
)
from experts import EXACT, exact_matmul, exact_moe, gpt_oss, offsets_of
from raddle import Quantized
from support import assert_close, launches_of, wide

NO_RESERVE = mmap.MAP_PRIVATE | 0x4000
FORMATS = [*TYPES, "e2m1", "uint4"]
STORED = ["fp8 blocks", "fp8 by channel", "mxfp4", "nvfp4", "int4", "int4 with zeros"]


def stored(backend, rng, kind, shape):
    """`[E,K,N]` from a checkpoint's arrays, as the manual spells it, and its values."""
    experts, depth, columns = shape
    w = rng.standard_normal((experts, columns, depth), np.float32) * depth**-0.5

    def draw(format, block, dtype, **more):
        sizes = blocks_in(w.shape, block) if block else (experts, columns, 1)
        coded = coded_like(rng, w, format, block, sizes, dtype, **more)
        return coded, put(backend, coded.codes), put(backend, coded.scales)

    if kind == "fp8 blocks":
        coded, weight, scales = draw("e4m3", (128, 128), np.float32)
        view = Quantized(viewed(weight, E4M3), scales, block=(128, 128))
    elif kind == "fp8 by channel":
        coded, weight, scales = draw("e4m3", (), bfloat16)
        view = Quantized(viewed(weight, E4M3), scales)
    elif kind == "mxfp4":
        coded, weight, scales = draw("e2m1", (32,), np.uint8)
        blocks = weight.reshape(experts, columns, -1, 16)
        view = Quantized(
            blocks.reshape(experts, columns, depth // 2), scales, format="e2m1", block=(32,)
        )
    elif kind == "nvfp4":
        second = rng.uniform(0.5, 2, experts).astype(np.float32)
        coded, weight, scales = draw("e2m1", (16,), E4M3, factor=second[:, None, None])
        factor = put(backend, second)[:, None, None]
        view = Quantized(weight, scales, format="e2m1", block=(16,), factor=factor)
    else:
        zeros = 8 if kind == "int4" else rng.integers(5, 12, blocks_in(w.shape, (128,)), np.uint8)
        coded, weight, scales = draw("uint4", (128,), np.float16, zeros=zeros)
        # Nibble i of a word is its channel i.
        nibbles = decode(coded.codes, "uint4").astype(np.uint32).reshape(experts, columns, -1, 8)
        words = (nibbles << np.arange(0, 32, 4, np.uint32)).sum(-1, np.uint32).view(np.int32)
        weight = viewed(put(backend, words), np.uint8)
        view = Quantized(weight, scales, format="uint4", block=(128,), zeros=put(backend, zeros))
    return view.mT, coded.mT.values()


def check_matmul(backend, x, w, values, sizes, dtype, limit=None, bias=None):
    """`x` is a pair of the operand and its values. Its first row and its last two have no group."""
    offsets = offsets_of(sizes, 1)
    out = backend.nans((x[1].shape[0], w.shape[2]), dtype)
    raddle.grouped_matmul(x[0], w, backend.put(offsets), bias=bias, out=out)
    assert_close(out, exact_matmul(x[1], values, offsets, bias), limit)


def routing(backend, rng, tokens, experts, top_k=2):
    ids = np.argsort(rng.random((tokens, experts)), axis=1)[:, :top_k].astype(np.int32)
    return backend.put(rng.uniform(0.2, 1, ids.shape).astype(np.float32)), backend.put(ids)


def test_a_short_last_block_is_not_guessed_from_the_shapes(backend):
    codes, scales = np.ones((1, 16, 192), E4M3), np.float32([[[1, 2]]])
    w = Quantized(put(backend, codes), put(backend, scales), block=(128, 128)).mT
    x, offsets = np.ones((3, 192), bfloat16), backend.put(np.int32([0, 3]))
    for rows in (backend.put(x), Quantized(put(backend, x.astype(E4M3)))):
        assert (wide(raddle.grouped_matmul(rows, w, offsets)) == 256).all()


def test_gate_and_up_keep_their_own_factors(backend):
    codes, scales = put(backend, np.full((1, 16, 8), 0x21, np.uint8)), np.ones((1, 16, 1), E4M3)
    gate, up = (
        Quantized(codes, put(backend, scales), format="e2m1", block=(16,), factor=factor).mT
        for factor in (put(backend, np.full((1, 1, 1), n, np.float32)) for n in (1, 3))
    )
    identity = backend.put(np.eye(16, dtype=bfloat16))
    chosen = backend.put(np.float32([[1]])), backend.put(np.int32([[0]]))
    w_in = raddle.concat([gate, up])
    out = raddle.moe(identity[:1], w_in, identity[None], *chosen, activation=lambda g, u: g * u)
    assert (wide(out) == 0.75).all()


def test_a_zero_point_in_a_matmul(backend):
    codes, x = put(backend, np.full((1, 1, 1), 0xF0, np.uint8)), np.eye(2, dtype=bfloat16)
    for zeros, expected in [(8, [-4, 3.5]), (0, [0, 7.5])]:
        w = Quantized(codes, 0.5, format="uint4", zeros=zeros).mT
        out = raddle.grouped_matmul(backend.put(x), w, backend.put(np.int32([0, 2])))
        assert wide(out).ravel().tolist() == expected


def test_an_experts_offset_may_pass_32_bits(backend):
    shape = 256, 4096, 7168
    if backend.on_gpu:
        import torch

        codes = torch.zeros(shape, dtype=torch.uint8, device="cuda")
    else:
        # Only the pages that are touched take memory.
        codes = np.frombuffer(mmap.mmap(-1, math.prod(shape), NO_RESERVE), np.uint8).reshape(shape)
    codes[255] = 0x38
    x, offsets = np.ones((2, 7168), bfloat16), offsets_of(np.isin(np.arange(256), [74, 255]))
    w = Quantized(codes, format="e4m3").mT
    out = wide(raddle.grouped_matmul(backend.put(x), w, backend.put(offsets)))
    assert (out[0] == 0).all() and (out[1] == 7168).all()


@pytest.mark.parametrize("kind", STORED)
def test_a_matmul_with_few_rows_and_many(backend, kind):
    rng = np.random.default_rng(0)
    w, values = stored(backend, rng, kind, (4, 448 if "int4" not in kind else 384, 320))
    dtype = np.float16 if kind in ("int4", "fp8 by channel") else bfloat16
    for sizes in ([1, 0, 1, 1], [9, 16, 3, 0], [40, 70, 1, 33], [300, 0, 129, 520]):
        x = backend.normal(rng, (sum(sizes) + 3, w.shape[1]), dtype)
        check_matmul(backend, (x, x), w, values, sizes, dtype)


@ON_GPU_PLANS
@pytest.mark.parametrize(
    ("kind", "depth"),
    [
        ("mxfp4", 1088),
        ("nvfp4", 320),
        ("int4 with zeros", 1152),
        ("int4", 320),
        ("fp8 blocks", 192),
    ],
)
def test_a_short_last_step_adds_each_term_once(backend, kind, depth):
    """Its tiles start early, unless that would be within a block of scales, as in the last two."""
    rng = np.random.default_rng(0)
    w, values = stored(backend, rng, kind, (2, depth, 136))
    dtype = np.float16 if kind.startswith("int4") else bfloat16
    for sizes in ([12, 1], [35, 4], [70, 9], [200, 30]):
        x = backend.normal(rng, (sum(sizes) + 3, depth), dtype)
        check_matmul(backend, (x, x), w, values, sizes, dtype)


@pytest.mark.parametrize(
    ("kind", "block", "depth"),
    [("fp8 blocks", (128,), 448), ("fp8 by channel", None, 4096), ("mxfp4", (128,), 256)],
)
def test_an_x_in_fp8(backend, kind, block, depth):
    rng = np.random.default_rng(0)
    w, values = stored(backend, rng, kind, (3, depth, 256))
    for sizes in ([1, 0, 2], [20, 64, 7], [300, 1, 200]):
        x = rng.standard_normal((sum(sizes) + 3, depth), np.float32)
        x = exact_quantize(x, "e4m3", block or (depth,))
        check_matmul(backend, (x.on(backend), x.values()), w, values, sizes, bfloat16, 0.005)


def random_weights(rng, shape, dtype, count):
    """The parts of `[E,K,N]`."""
    w = rng.standard_normal(shape) * shape[1] ** -0.5
    parts = []
    for cut in cuts(rng, shape[2], count, pick(rng, [1, 16])):
        if parts and rng.random() < 0.3:
            parts.append(w[..., cut].astype(dtype))
        elif rng.random() < 0.25:
            parts.append(random_coded(rng, w[..., cut]))
        else:
            formats = FORMATS if shape[1] % 2 == 0 else list(TYPES)
            parts.append(random_coded(rng, w[..., cut].swapaxes(1, 2).copy(), formats).mT)
    return parts


@pytest.mark.parametrize("seed", range(5))
def test_random_matmuls(router, seed):
    rng = rng_for(router, seed)
    shape = pick(rng, [1, 3, 5]), pick(rng, [33, 64, 200, 384]), pick(rng, [1, 40, 136, 256])
    dtype = pick(rng, [bfloat16, bfloat16, np.float16, np.float32])
    parts = random_weights(rng, shape, dtype, pick(rng, [1, 1, 2, 4]))
    bias = router.normal(rng, shape[::2], dtype) if rng.random() < 0.3 else None
    for most in (4, 200):
        # One sum alone may be near 0 by chance, which makes its relative error meaningless.
        sizes = rng.integers(1, most, shape[0]) + 16 // shape[2]
        x = router.normal(rng, (sum(sizes) + 3, shape[1]), dtype)
        w = joined(router, parts)
        check_matmul(router, (x, x), w, values_of(parts), sizes, dtype, bias=bias)


def check_moe(backend, rng, layer, tokens, dtype=bfloat16, **options):
    """`layer` has a view and its values for each of the two weights."""
    (w_in, first), (w_out, second) = layer
    x = backend.normal(rng, (tokens, w_in.shape[1]), dtype)
    chosen, out = routing(backend, rng, tokens, len(first)), backend.nans(x.shape, dtype)
    raddle.moe(x, w_in, w_out, *chosen, **options, out=out)
    assert_close(out, exact_moe(x, first, second, *chosen, **options))


def apart(backend, rng, kind, shape):
    """A gate and an up projection that were quantised apart."""
    views, values = zip(*(stored(backend, rng, kind, shape) for _ in range(2)), strict=True)
    return raddle.concat(views), np.concatenate(values, axis=-1)


@ON_GPU_PLANS
@pytest.mark.parametrize("kind", ["fp8 blocks", "mxfp4", "nvfp4", "int4"])
def test_a_layer(backend, kind):
    rng, options = np.random.default_rng(0), {}
    hidden, inner = (352, 160) if kind == "mxfp4" else (256, 128)
    if kind == "mxfp4":
        options = {"activation": gpt_oss, "gate": "interleaved"}
        options["b_in"] = backend.normal(rng, (4, 2 * inner), bfloat16)
        options["b_out"] = backend.normal(rng, (4, hidden), bfloat16)
    layer = (
        apart(backend, rng, kind, (4, hidden, inner))
        if kind == "nvfp4"
        else stored(backend, rng, kind, (4, hidden, 2 * inner)),
        stored(backend, rng, kind, (4, inner, hidden)),
    )
    for tokens in (1, 20, 100, 700):
        check_moe(backend, rng, layer, tokens, **options)


@pytest.mark.parametrize("backend", ["cpu-as-sm_90a"], indirect=True)
@pytest.mark.parametrize(("inner", "launches"), [(128, 5), (136, 6)])
def test_a_four_bit_layer_deals_its_hidden_rows_as_it_stores_them(backend, inner, launches):
    """Only whole runs of 32 can be stored so; others take a launch to copy them."""
    rng = np.random.default_rng(0)
    layer = [stored(backend, rng, "int4", size) for size in ((4, 128, 2 * inner), (4, inner, 128))]
    assert launches_of(check_moe, backend, rng, layer, 9)[1] == launches


@ON_GPU_PLANS
@pytest.mark.parametrize("hidden", [512, 1344])
def test_a_four_bit_layer_without_a_gate(backend, hidden):
    """The shorter first matmul stores two strips in the dealt order, and the longer one."""
    rng = np.random.default_rng(0)
    layer = [stored(backend, rng, "mxfp4", size) for size in ((4, hidden, 320), (4, 320, hidden))]
    check_moe(backend, rng, layer, 14, gate=None, activation="relu")


@ON_GPU_PLANS
@pytest.mark.parametrize(("kind", "hidden"), [("mxfp4", 2368), ("int4", 2560)])
def test_a_few_tokens_on_large_four_bit_experts(backend, kind, hidden):
    """Their steps have 512 terms, but with a gate only if no step is short."""
    rng, inner = np.random.default_rng(0), 1920 if kind == "int4" else 1856
    shapes = (2, hidden, 2 * inner), (2, inner, hidden)
    layer = [stored(backend, rng, kind, shape) for shape in shapes]
    for tokens in (1, 7):
        check_moe(backend, rng, layer, tokens)


@pytest.mark.parametrize("seed", range(3))
def test_random_layers(backend, seed):
    rng = rng_for(backend, seed)
    hidden, inner, dtype = pick(rng, [64, 136]), pick(rng, [50, 96]), pick(rng, [bfloat16, "f4"])
    gate = pick(rng, ["first", "second", "interleaved", None])
    shapes = (3, hidden, inner * (2 if gate else 1)), (3, inner, hidden)
    parts = [random_weights(rng, shape, dtype, pick(rng, [1, 2, 3])) for shape in shapes]
    layer = [(joined(backend, each), values_of(each)) for each in parts]
    options = {"gate": gate, "activation": "swiglu" if gate else "gelu"}
    options["weigh"] = pick(rng, ["input", "output"])
    for tokens in (2, 150):
        check_moe(backend, rng, layer, tokens, dtype, **options)


def exact_quantized_moe(x, w_in, w_out, weights, ids, blocks, scaling, weigh):
    def rounded(rows, block):
        return wide(exact_quantize(rows, "e4m3", (block,), scaling).values())

    x, weights, out = wide(x), wide(weights), np.zeros(x.shape)
    for e in range(len(w_in)):
        tokens, choices = np.nonzero(wide(ids) == e)
        if len(tokens):
            weight = weights[tokens, choices, None]
            rows = rounded(x[tokens] * (weight if weigh == "input" else 1), blocks[0])
            hidden = EXACT["swiglu"](*np.split(rows @ w_in[e], 2, axis=1))
            out[tokens] += (
                rounded(hidden, blocks[1]) @ w_out[e] * (1 if weigh == "input" else weight)
            )
    return out


@pytest.mark.parametrize(
    ("kind", "scaling", "weigh", "dtype"),
    [
        ("fp8 blocks", "absmax", "output", bfloat16),
        ("fp8 blocks", "pow2", "input", np.float32),
        ("fp8 by channel", "absmax", "output", np.float16),
    ],
)
def test_a_layer_that_quantises_its_rows(backend, kind, scaling, weigh, dtype):
    rng = np.random.default_rng(0)
    w_in, first = (
        apart(backend, rng, kind, (4, 512, 256))
        if scaling == "pow2"
        else stored(backend, rng, kind, (4, 512, 512))
    )
    w_out, second = stored(backend, rng, kind, (4, 256, 512))
    blocks = (128, 128) if kind == "fp8 blocks" else (512, 256)
    for tokens in (3, 64, 600):
        x, chosen = backend.normal(rng, (tokens, 512), dtype), routing(backend, rng, tokens, 4)
        # Its first row is a block of zeros.
        x[0] = 0
        out, options = backend.nans(x.shape, dtype), {"scaling": scaling, "weigh": weigh}
        raddle.moe(x, w_in, w_out, *chosen, quantize="e4m3", **options, out=out)
        exact = exact_quantized_moe(x, first, second, *chosen, blocks, **options)
        # Rows that were not quantised would be off by more.
        assert np.linalg.norm(wide(out) - exact) <= 0.025 * np.linalg.norm(exact)
        assert not wide(out)[0].any()


@ON_GPU_PLANS
@pytest.mark.parametrize("kind", ["fp8 blocks", "fp8 by channel"])
def test_a_wide_layer_in_fp8_gathers_its_rows_beforehand(backend, kind):
    rng, launches = np.random.default_rng(0), []
    x, chosen = backend.normal(rng, (150, 256), bfloat16), routing(backend, rng, 150, 3)
    for inner in (3968, 4096):
        w_in, first = stored(backend, rng, kind, (3, 256, 2 * inner))
        w_out, second = stored(backend, rng, kind, (3, inner, 256))
        out = backend.nans(x.shape, bfloat16)
        layer = functools.partial(raddle.moe, quantize="e4m3", out=out)
        launches.append(launches_of(layer, x, w_in, w_out, *chosen)[1])
        blocks = (128, 128) if kind == "fp8 blocks" else (256, inner)
        exact = exact_quantized_moe(x, first, second, *chosen, blocks, "absmax", "output")
        assert np.linalg.norm(wide(out) - exact) <= 0.025 * np.linalg.norm(exact)
    assert launches[1] - launches[0] == (backend.plans == "sm_90a")


QUANTIZED_PRODUCT = """
!codes = tensor<?x320xui8>
!scales = tensor<?x3xf32>
!rows = tensor<?x320xbf16>
func.func @f(%a: tensor<?x256xui8>, %b: tensor<3x640x256xui8>, %s: f32, %offsets: tensor<4xi32>)
    -> (!codes, !scales{}) {{
  %x = raddle.quantized e4m3 %a scales(%s : f32) : tensor<?x256xui8> -> tensor<?x256xbf16>
  %w = raddle.quantized e4m3 %b scales(%s : f32) : tensor<3x640x256xui8> -> tensor<3x640x256xbf16>
  %both = raddle.grouped_matmul %x, %w, %offsets transposed
      : tensor<?x256xbf16>, tensor<3x640x256xbf16>, tensor<4xi32> -> tensor<?x640xbf16>
  %times = raddle.activation {{
  ^bb0(%gate: f32, %up: f32):
    %product = arith.mulf %gate, %up : f32
    raddle.yield %product : f32
  }}
  %rows = raddle.moe_activate %both, %times gate first : tensor<?x640xbf16> -> !rows
  %codes, %scales = raddle.quantize e4m3 %rows block([1, 128]) scaling absmax
      : !rows -> !codes, !scales
  return %codes, %scales{} : !codes, !scales{}
}}"""


def test_a_matmul_that_quantises_its_result_gives_the_same_codes(backend):
    rng = np.random.default_rng(0)
    fused, apart = (
        backend.compile(QUANTIZED_PRODUCT.format(*more))["f"]
        for more in (["", "", ""], [", !rows", ", %rows", ", !rows"])
    )
    # The largest call without the plan for many rows has 144.
    for sizes in ([70, 0, 71], [70, 1, 71], [300, 1, 129]):
        x, w = (
            backend.put(encode(rng.standard_normal(shape, np.float32), "e4m3"))
            for shape in ((sum(sizes) + 3, 256), (3, 640, 256))
        )
        arguments = x, w, 0.25, backend.put(offsets_of(sizes, 1).astype(np.int32))
        exact = exact_quantize(wide(apart(*arguments)[2]).astype(np.float32), "e4m3", (128,))
        codes, scales = fused(*arguments)
        np.testing.assert_array_equal(get(codes), exact.codes)
        np.testing.assert_array_equal(get(scales), exact.scales)

"""Views in warm calls, under `jit`, and in compiled modules."""

import re

import numpy as np
import pytest
from ml_dtypes import bfloat16

import raddle
from codes import (
    E4M3,
    E5M2,
    E8M0,
    HOST,
    Coded,
    as_tensor,
    assert_holds,
    assert_same,
    coded_from,
    coded_like,
    exact_quantize,
    get,
    put,
)
from raddle import Quantized
from support import ROOT, Backend, angles, assert_close, exact_attention, launches_of


@pytest.fixture(params=["numpy", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def move(request):
    """Takes one of NumPy's arrays to a library and a device."""
    if request.param == "numpy":
        return lambda x: x
    return lambda x: as_tensor(x, request.param) if isinstance(x, np.ndarray) else x


@pytest.fixture
def graphs(monkeypatch):
    """The graphs that were built, and the runs of functions under `jit`."""
    built = []
    for kind in (raddle._ir.graph.Graph, raddle._replay.recording.Recording):

        def make(self, *arguments, original=kind.__init__, **options):
            built.append(self)
            original(self, *arguments, **options)

        monkeypatch.setattr(kind, "__init__", make)
    return built


def on(move, coded):
    return coded.on(None, move=lambda _, x: move(x))


def test_warm_calls_build_nothing_and_read_their_own_arrays(move, graphs):
    rng = np.random.default_rng(0)
    for _ in range(3):
        graphs.clear()
        q, x = rng.standard_normal((2, 1, 2, 9, 32), np.float32)
        scale = np.array(rng.uniform(0.01, 0.02), np.float32)
        k, v = exact_quantize(x, "int8", (), scales=scale), exact_quantize(x, "e4m3", (32,))
        keys = raddle.quantize(move(x), "int8", scales=move(scale))
        values = on(move, Coded(0 * v.codes, 0 * v.scales, "e4m3", scaling="absmax"))
        raddle.append_kv(values, None, move(x), None, 0)
        out = raddle.attention(move(q), raddle.concat([keys[..., :16], keys[..., 16:]]), values)
        assert_close(out, exact_attention(q, k.values(), v.values())[0])
        assert_same(raddle.dequantize(values), v.values())
    assert graphs == []


def test_a_warm_call_sees_each_change_to_a_view():
    codes, scales = np.arange(16, dtype=np.uint8).reshape(4, 4), np.float32([1, 2])
    views = [
        Coded(codes, 1.0, "e4m3"),
        Coded(codes, 2.0, "e4m3"),
        Coded(codes, 2.0, "e5m2"),
        Coded(codes, 2.0, "e5m2").mT,
        Coded(codes, 2.0, "e5m2", factor=3.0),
        Coded(codes, scales, "int8", (2,)),
        Coded(codes, scales, "int8", (3,)),
    ]
    for coded in views * 2:
        assert_same(raddle.dequantize(coded.on(HOST)), coded.values())


@pytest.mark.gpu
def test_a_scale_without_axes_may_stay_on_the_cpu():
    import torch

    codes = put(Backend(on_gpu=True), np.int8([3]))
    for scale, value in [(0.5, 1.5), (2.0, 6), (np.uint8(129), 12)]:
        assert raddle.dequantize(Quantized(codes, torch.tensor(scale))).item() == value


def test_the_manuals_example():
    (code,) = re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs/quantization.md").read_text())
    names = {}
    exec(code, names)
    assert_close(names["out"], exact_attention(*(names[x] for x in "qkv"))[0], 0.06)


def step(q, k, v, k_cache, v_cache, cos, sin, lengths, table):
    q = raddle.rope(q, cos, sin, lengths[:, None])
    k = raddle.rope(k, cos, sin, lengths[:, None])
    raddle.append_kv(k_cache, v_cache, k, v, lengths, page_table=table)
    return raddle.attention(q, k_cache, v_cache, kv_lengths=lengths + 1, page_table=table)


def step_arguments(move):
    rng = np.random.default_rng(0)
    past = rng.standard_normal((6, 2, 16, 64))
    caches = exact_quantize(past, "e4m3", (64,)), coded_like(rng, past, "int8")
    tokens = [rng.standard_normal((2, heads, 1, 64)).astype(bfloat16) for heads in (6, 2, 2)]
    rest = *angles(48, 32), np.int32([40, 0]), np.int32([[5, 1, 3], [0, -1, -1]])
    return [*map(move, tokens), *(on(move, x) for x in caches), *map(move, rest)]


def assert_same_step(out, arguments, expected, eager):
    assert_same(out, get(expected))
    for cache, other in zip(arguments[3:5], eager[3:5], strict=True):
        assert_holds(cache, coded_from(other))


def test_rope_and_append_are_one_launch_with_the_same_bits(backend):
    eager, fused = (step_arguments(lambda x: put(backend, x)) for _ in range(2))
    (expected, apart), (out, joint) = (
        launches_of(step, *eager),
        launches_of(raddle.jit(step), *fused),
    )
    assert joint == apart - 2
    assert_same_step(out, fused, expected, eager)


def test_a_warm_step_skips_its_function(move, graphs):
    jitted, eager, fused = raddle.jit(step), step_arguments(move), step_arguments(move)
    for _ in range(3):
        expected = step(*eager)
        graphs.clear()
        assert_same_step(jitted(*fused), fused, expected, eager)
        for arguments in (eager, fused):
            arguments[1], arguments[7] = -arguments[1], arguments[7] + 1
    assert graphs == []


def test_views_are_made_and_returned_under_jit(move, graphs):
    def function(x, codes, scales):
        cache = Quantized(codes, scales, format="e4m3", scaling="pow2")
        raddle.append_kv(cache[1:], None, x, None, 0)
        values = raddle.dequantize(cache[1:])
        return {
            "made": raddle.quantize(values, "int8", block=(8,)),
            "cache": raddle.concat([cache]),
        }

    jitted, rng = raddle.jit(function), np.random.default_rng(0)
    for _ in range(3):
        graphs.clear()
        x = rng.standard_normal((1, 2, 3, 16), np.float32)
        codes, scales = (move(np.zeros((2, 2, 3, n), np.uint8)) for n in (16, 1))
        returned = jitted(move(x), codes, scales)
        values = exact_quantize(x, "e4m3", (16,), "pow2").values()
        assert_holds(returned["made"], exact_quantize(values, "int8", (8,)))
        assert returned["cache"].parts[0].codes is codes
    assert graphs == []


def test_a_view_in_a_closure_is_read_at_each_call():
    rng = np.random.default_rng(0)
    k = exact_quantize(rng.standard_normal((1, 2, 40, 32)), "e4m3", (32,))
    view = k.on(HOST)

    def function(q):
        return raddle.attention(raddle.quantize(q, "e4m3"), view, view, score=lambda s, *_: s / 2)

    jitted = raddle.jit(function)
    for _ in range(3):
        q = rng.standard_normal((1, 2, 5, 32), np.float32)
        k.scales *= 1.5
        values = exact_quantize(q, "e4m3", (32,)).values(), k.values(), k.values()
        assert_close(jitted(q), exact_attention(*values, scale=32**-0.5 / 2)[0], 0.04)


def test_a_result_that_is_transposed_runs_call_by_call():
    def function(x, w, offsets):
        made = raddle.quantize(w, "int8")
        return raddle.dequantize(made.mT), raddle.grouped_matmul(x, made.mT, offsets)

    rng = np.random.default_rng(0)
    x, w = rng.standard_normal((2, 8), np.float32), rng.standard_normal((1, 8, 8), np.float32)
    values, out = raddle.jit(function)(x, w, np.int32([0, 2]))
    assert_same(values, exact_quantize(w, "int8", (8,)).mT.values())
    assert_close(out, x @ values[0])
    with pytest.raises(raddle.Error, match="these calls can only run one by one"):
        raddle.jit(function).mlir(x, w, np.int32([0, 2]))


def test_codes_that_may_be_written_cannot_be_computed_on():
    def function(x, codes, lengths):
        raddle.append_kv(Quantized(codes[:1], format="e4m3"), None, x, None, lengths + 1)
        return codes + 1

    given = np.ones((1, 1, 1, 8), np.float32), np.zeros((2, 1, 4, 8), np.uint8), np.uint8([0])
    with pytest.raises(raddle.Error, match=r"inside raddle\.jit"):
        raddle.jit(function)(*given)
    assert not given[1].any()


@pytest.mark.parametrize(
    ("format", "element", "dtype"),
    [("e4m3", "f8E4M3FN", E4M3), ("e5m2", "f8E5M2", E5M2), ("int8", "i8", np.int8)],
)
def test_a_modules_function_takes_and_gives_codes(format, element, dtype):
    codes, floats, scales = (f"tensor<?x8x{t}>" for t in (element, "f32", "f8E8M0FNU"))
    function = raddle.compile(
        f"""func.func @f(%codes: {codes}, %scales: {scales}) -> {codes} {{
          %view = raddle.quantized {format} %codes scales(%scales : {scales}) : {codes} -> {floats}
          %x = raddle.dequantize %view : {floats} -> {floats}
          %one = arith.constant 1.0 : f32
          %out = raddle.quantize {format} %x scales(%one : f32) : {floats} -> {codes}
          return %out : {codes}
        }}""",
        "cpu",
    ).f
    given = np.arange(8).reshape(1, 8).astype(dtype), np.full((1, 8), 4, E8M0)
    expected = (4 * np.arange(8).reshape(1, 8)).astype(dtype)
    assert_same(function(*given), expected)
    assert_same(function(*(as_tensor(x, "cpu") for x in given)), expected)
    with pytest.raises(raddle.Error, match="holds"):
        function(given[1], given[1])

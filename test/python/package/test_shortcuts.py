"""A warm call builds no graph, reads its own arrays, and keeps none of them."""

import functools
import gc
import weakref

import numpy as np
import pytest
import torch

import raddle
from raddle import mask
from support import Backend, assert_close, exact_attention, to_torch, wide
from test_jit import step, step_arguments


@pytest.fixture(params=["numpy", "torch", pytest.param("cuda", marks=pytest.mark.gpu)])
def put(request):
    return {"numpy": np.array, "torch": to_torch, "cuda": Backend(on_gpu=True).put}[request.param]


@pytest.fixture
def graphs(monkeypatch):
    """The names of the graphs that were built."""
    built, build = [], raddle._ir.graph.Graph.__init__
    monkeypatch.setattr(
        raddle._ir.graph.Graph,
        "__init__",
        lambda *x, **named: built.append(x[1]) or build(*x, **named),
    )
    return built


def test_a_mask_or_a_score_that_reads_new_arrays(put, graphs):
    rng = np.random.default_rng(0)
    for _ in range(3):
        graphs.clear()
        q, k = (put(rng.standard_normal((1, 2, 9, 32), np.float32)) for _ in range(2))
        length, scale = int(rng.integers(1, 9)), rng.random()
        lengths, scales = put(np.int32([length])), put(np.float32([scale, scale]))
        table = raddle.table(scales)
        out = raddle.attention(
            q,
            k,
            k,
            scale=1.0,
            mask=mask.prefix(lengths),
            score=lambda s, b, h, p, j, t=table: s * t[h],
        )
        assert_close(out, exact_attention(q, k[:, :, :length], k[:, :, :length], scale=scale)[0])
    assert graphs == []


def test_a_step_under_jit(put, graphs):
    jitted = raddle.jit(step)
    eager, fused = ([*map(put, step_arguments(Backend(on_gpu=False)))] for _ in range(2))
    for _ in range(3):
        expected = step(*eager)
        graphs.clear()
        out = jitted(*fused)
        for a, b in zip([out, *fused], [expected, *eager], strict=True):
            np.testing.assert_array_equal(wide(a), wide(b))
        for arguments in (eager, fused):
            arguments[0], arguments[7] = -arguments[0], arguments[7] + 1
    assert graphs == []


def test_a_function_under_jit_may_change_its_calls_and_its_views(put):
    def function(x, y, more):
        parts = [raddle.attention(x[:], y[:], y[:], return_lse=True, scale=scale)]
        if more:
            parts.append(raddle.attention(x[:], x[:], y[:], return_lse=True))
        outs, lses = map(list, zip(*parts, strict=True))
        merged = raddle.merge(outs, lses)
        outs.clear()
        return merged[more]

    rng, jitted = np.random.default_rng(0), raddle.jit(function)
    for _ in range(40):
        arrays = [put(rng.standard_normal((1, 2, 5, 16), np.float32)) for _ in range(2)]
        given, scale = (
            (*(arrays[i] for i in rng.integers(2, size=2)), int(rng.integers(2))),
            float(rng.choice([0.2, 0.5])),
        )
        np.testing.assert_array_equal(wide(jitted(*given)), wide(function(*given)))


def test_a_warm_graph_whose_arrays_now_overlap_runs_its_calls_apart():
    def function(x, y, out):
        return raddle.attention(raddle.attention(x, y, y), x, x, out=out)

    jitted = raddle.jit(function)
    for start in (5, 5, 1):
        ours, theirs = (np.random.default_rng(0).standard_normal((9, 1, 5, 16)) for _ in range(2))
        for call, x in ((jitted, ours), (function, theirs)):
            call(np.ones((2, 1, 5, 16)), x[:2], x[start : start + 2])
        np.testing.assert_array_equal(ours, theirs)


def test_parameters_under_no_grad_inside_jit():
    @raddle.jit
    def function(x, lengths):
        with torch.no_grad():
            return raddle.attention(x, x, x, kv_lengths=lengths)

    x = torch.nn.Parameter(torch.ones(2, 1, 3, 8))
    # These lengths are copied, so each call builds its graph.
    for _ in range(3):
        assert function(x, torch.ones(2, 2).int()[:, 0]).mean() == pytest.approx(1)


@pytest.mark.parametrize("wrap", [raddle.jit, lambda f: f], ids=["jit", "eager"])
def test_arguments_are_freed_on_return(put, wrap):
    @wrap
    def function(x, slopes):
        return raddle.attention(
            raddle.attention(x, x, x), x, x, score=lambda s, b, h, p, j: s * raddle.table(slopes)[h]
        )

    gc.disable()
    try:
        for _ in range(3):
            arrays = [put(np.ones(shape, np.float32)) for shape in [(1, 2, 3, 8), 2]]
            arrays.append(function(*arrays))
            alive = [*map(weakref.ref, arrays)]
            del arrays
            assert [x() for x in alive] == [None] * 3
    finally:
        gc.enable()


def test_a_pure_function_under_jit_is_not_run_again(put, monkeypatch):
    def function(qkv, lengths, more):
        q, k, v = qkv
        out = raddle.attention(q, k, v, kv_lengths=lengths[:1] + more, scale=scale, mask=seen)
        return {"out": out, "also": (k, 3)}

    runs, begin = [], raddle._replay.recording.Recording.__init__
    monkeypatch.setattr(
        raddle._replay.recording.Recording, "__init__", lambda x: runs.append(1) or begin(x)
    )
    rng, jitted = np.random.default_rng(0), raddle.jit(function)
    for turn in range(12):
        scale, seen = 1 / (1 + turn // 6), mask.prefix(put(rng.integers(1, 9, 1)))
        given = (
            put(rng.standard_normal((3, 1, 2, 9, 16))),
            put(rng.integers(1, 5, 2)),
            put(rng.integers(5, size=1)),
        )
        runs.clear()
        ours, expected = jitted(*given), function(*given)
        np.testing.assert_array_equal(wide(ours["out"]), wide(expected["out"]))
        np.testing.assert_array_equal(wide(ours["also"][0]), wide(given[0][1]))
        assert (ours["also"][1], runs) == (3, []) or turn % 6 < 2


class Settings:
    slope = 0.0


def test_a_function_that_could_differ_runs_at_each_call():
    q = torch.zeros(1, 1, 1, 8)
    v = torch.tensor([1.0, 2])[:, None].repeat(1, 1, 1, 8)
    tensor, array, log, settings = torch.zeros(1), np.zeros(1), [], Settings()
    tagged = torch.zeros(1)
    tagged.slope = 0.0

    def attend(q, v, slope):
        return raddle.attention(q, v, v, score=slope)

    @functools.wraps(torch.nn.functional.silu)
    def disguised(x):
        return x * number

    del disguised.__wrapped__
    slopes = [
        lambda s, b, h, p, j: s + disguised(j),
        lambda s, b, h, p, j: s + j * float(tensor),
        lambda s, b, h, p, j: s + j * (tensor * 1)[0],
        lambda s, b, h, p, j: s + j * array[0],
        lambda s, b, h, p, j: s + j * settings.slope,
        lambda s, b, h, p, j: s + j * Settings.slope,
        lambda s, b, h, p, j: s + j * tagged.slope,
        lambda s, b, h, p, j: s + j * number,
        lambda s, b, h, p, j: log.append(1) or s + j * number,
    ]
    jitted = raddle.jit(attend)
    for number, mean in [(0.0, 1.5)] * 3 + [(float(np.log(3)), 1.75)]:
        tensor[0] = array[0] = settings.slope = Settings.slope = tagged.slope = number
        for slope in slopes:
            for call in (attend, jitted):
                assert call(q, v, slope)[0, 0, 0, 0] == pytest.approx(mean)
    assert len(log) == 8

"""What test_driver.py shows against a mock, on a real driver."""

import gc
import threading

import pytest

import raddle
from raddle import _native
from support import python

pytestmark = pytest.mark.gpu

SQUARE = """func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.mulf %x, %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""


@pytest.fixture
def torch():
    import torch

    return torch


def busy_stream(torch):
    """A stream with about half a second of work."""
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(1_000_000_000)
    return stream


def test_a_mark_orders_two_streams(torch):
    x, second = torch.zeros(4, device="cuda"), torch.cuda.Stream()
    # A kernel's first launch waits for other streams.
    y = x.fill_(0).clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(first := busy_stream(torch)):
        x.fill_(3)
    mark = _native.gpu_mark(0, first.cuda_stream)
    _native.gpu_wait(mark, second.cuda_stream)
    assert not _native.gpu_has_passed(mark)
    with torch.cuda.stream(second):
        y.copy_(x)
    second.synchronize()
    assert _native.gpu_has_passed(mark)
    assert y.tolist() == [3] * 4


def test_marks_leave_a_capture_whole(torch):
    x, graph, answers = torch.zeros(4, device="cuda"), torch.cuda.CUDAGraph(), []
    other = torch.cuda.Stream()
    mark = _native.gpu_mark(0, other.cuda_stream)
    with torch.cuda.graph(graph):
        x += 1
        stream = torch.cuda.current_stream().cuda_stream
        assert _native.gpu_mark(0, stream) is None
        _native.gpu_wait(_native.gpu_mark(0, other.cuda_stream), stream)
        answers.append(_native.gpu_has_passed(mark))
        thread = threading.Thread(target=lambda: answers.append(_native.gpu_has_passed(mark)))
        thread.start()
        thread.join()
        mark = None
        x += 1
    graph.replay()
    assert (x.tolist(), answers) == ([2] * 4, [True, True])


def test_a_module_is_freed_during_a_capture(torch):
    x, graph = torch.full((4,), 3.0, device="cuda"), torch.cuda.CUDAGraph()
    kept, unrelated = raddle.compile(SQUARE), raddle.compile(SQUARE)
    kept.f(unrelated.f(x))
    with torch.cuda.graph(graph):
        del unrelated
        gc.collect()
        y = kept.f(x)
    # This unloads what was freed.
    assert raddle.compile(SQUARE).f(x).tolist() == [9] * 4
    x.fill_(2)
    graph.replay()
    assert y.tolist() == [4] * 4


def test_another_stream_loads_and_unloads_kernels_during_a_capture(torch):
    x, y = torch.full((4,), 3.0, device="cuda"), torch.zeros(4, device="cuda")
    kept, unrelated, fresh = (raddle.compile(SQUARE) for _ in range(3))
    kept.f(unrelated.f(x))
    graph, other = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph):
        del unrelated
        gc.collect()
        fresh.f(x, out=y, stream=other)
        z = kept.f(x)
    graph.replay()
    torch.cuda.synchronize()
    assert y.tolist() == z.tolist() == [9] * 4


def test_checks_of_every_call_leave_a_capture_whole(torch, monkeypatch):
    monkeypatch.setenv("RADDLE_CHECK", "1")
    q, graph = torch.ones(1, 1, 1, 64, device="cuda").half(), torch.cuda.CUDAGraph()
    lengths = torch.tensor([1], device="cuda")
    raddle.attention(q, q, q, kv_lengths=lengths)
    with torch.cuda.graph(graph):
        out = raddle.attention(q, q, q, kv_lengths=lengths)
    graph.replay()
    assert torch.equal(out, q)
    lengths.fill_(2)
    graph.replay()
    with pytest.raises(raddle.Error, match="past the capacity"):
        raddle.check()


@pytest.mark.parametrize("stream", [1, 2], ids=["legacy", "per thread"])
def test_the_default_streams_by_their_handles(torch, stream):
    x, y = torch.full((4,), 3.0, device="cuda"), torch.zeros(4, device="cuda")
    module = raddle.compile(SQUARE)
    torch.cuda.synchronize()
    module.f(x, out=y, stream=stream)
    mark = _native.gpu_mark(0, stream)
    _native.gpu_free(0, _native.gpu_allocate(0, 100, stream), stream)
    torch.cuda.synchronize()
    assert _native.gpu_has_passed(mark)
    assert y.tolist() == [9] * 4


def test_compiling_makes_no_context():
    code = f"""
import ctypes, raddle
module, flags, active = raddle.compile({SQUARE!r}), ctypes.c_uint(), ctypes.c_int(1)
ctypes.CDLL("libcuda.so.1").cuDevicePrimaryCtxGetState(0, ctypes.byref(flags), ctypes.byref(active))
print(module, active.value)"""
    assert python(code).strip() == "<raddle module for sm_90a: f> 0"


def test_a_call_is_captured_in_a_green_context():
    code = """
import torch, raddle
from torch.cuda.green_contexts import GreenContext
q = torch.randn(8, 8, 1024, 64, device="cuda", dtype=torch.float16)
expected, graph = raddle.attention(q, q, q), torch.cuda.CUDAGraph()
torch.cuda.synchronize()
context = GreenContext.create(num_sms=16, device_id=0)
with torch.cuda.stream(context.Stream()):
    eager = raddle.attention(q, q, q)
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        captured = raddle.attention(q, q, q)
    graph.replay()
torch.cuda.synchronize()
print(torch.equal(eager, expected), torch.equal(captured, expected))"""
    assert "True True" in python(code)

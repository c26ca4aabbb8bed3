"""What only a GPU can show: long sequences, streams, graphs, and the sanitizer."""

import math
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import raddle
from support import EXAMPLES, LIMITS, assert_close, exact_attention, mask_of, run, tool

pytestmark = pytest.mark.gpu

LENGTHS = [(1, 16384), (16384, 1), (1000, 4099), (4097, 2500), (16383, 16384), (16384, 16381)]


@pytest.fixture
def torch():
    import torch

    torch.manual_seed(0)
    return torch


def normal(torch, *shape, dtype="bfloat16"):
    return torch.randn(shape, device="cuda").to(getattr(torch, dtype))


def check_in_f64(torch, q, k, v, window):
    """Compares head by head on the GPU, where NumPy would take minutes."""
    out = raddle.attention(q, k, v, mask=mask_of(window), out=torch.full_like(q, math.nan))
    (_, heads, lq, dim), lk = q.shape, k.shape[2]
    behind = torch.arange(lk - lq, lk, device="cuda")[:, None] - torch.arange(lk, device="cuda")
    limit = LIMITS[str(q.dtype).removeprefix("torch.")]
    for h in range(heads):
        kv = h // (heads // k.shape[1])
        scores = q[:, h].double() @ k[:, kv].double().mT / math.sqrt(dim)
        if window is not None:
            scores.masked_fill_((behind < 0) | (behind >= (window or lk)), -math.inf)
        exact = scores.softmax(-1).nan_to_num_(0) @ v[:, kv].double()
        difference = out[:, h] - exact
        assert difference.norm() <= limit * exact.norm()
        assert (difference.norm(dim=-1) <= 2 * limit * exact.norm(dim=-1)).all()


@pytest.mark.parametrize("window", [None, 0, 1500])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_long_sequences(torch, dtype, dim, window):
    for lq, lk in LENGTHS:
        q = normal(torch, 1, 2, lq, dim, dtype=dtype)
        k, v = (normal(torch, 1, 1, lk, dim, dtype=dtype) for _ in range(2))
        for boost in (1, 8):
            check_in_f64(torch, q * boost, k, v, window)


@pytest.mark.parametrize("window", [None, 0])
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("gap", [0, 1], ids=["TMA", "shifted"])
def test_many_items_for_each_block(torch, gap, dim, window):
    q = normal(torch, 67, 2, 1100, dim + gap)[..., gap:]
    k, v = (normal(torch, 67, 1, 900, dim + gap)[..., gap:] for _ in range(2))
    check_in_f64(torch, q, k, v, window)


def test_a_graph_replays_with_new_contents(torch):
    q, k, v = (normal(torch, 70, 2, 300, 128) for _ in range(3))
    starts = torch.zeros(70, dtype=torch.int32, device="cuda")
    raddle.attention(q, k, v, mask=mask_of(0), q_start=starts)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = raddle.attention(q, k, v, mask=mask_of(0), q_start=starts)
    for _ in range(3):
        q.normal_()
        starts.random_(-200, 200)
        out.fill_(math.nan)
        graph.replay()
        assert_close(out, exact_attention(q, k, v, 0, q_start=starts)[0])


@pytest.mark.parametrize("explicit", [False, True])
def test_a_call_is_ordered_on_its_stream(torch, explicit):
    q, k, v = (normal(torch, 1, 2, 300, 128) for _ in range(3))
    expected = raddle.attention(q, k, v, mask=mask_of(0))
    late, stream = torch.zeros_like(q), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(200_000_000)
        late.copy_(q)
    with torch.cuda.stream(None if explicit else stream):
        out = raddle.attention(late, k, v, mask=mask_of(0), stream=stream if explicit else None)
    assert not stream.query(), "the call waited for the GPU"
    stream.synchronize()
    assert torch.equal(out, expected)


class Foreign:
    """A GPU array that offers DLPack alone."""

    def __init__(self, tensor):
        self.__dlpack__, self.__dlpack_device__ = tensor.__dlpack__, tensor.__dlpack_device__


def test_arrays_of_another_library(torch):
    q, k, v, out = (normal(torch, 70, 2, 300, 128) for _ in range(4))
    arrays = [Foreign(x) for x in (q, k, v)]
    with pytest.raises(raddle.Error, match="stream must be given"):
        raddle.attention(*arrays, mask=mask_of(0), out=Foreign(out))
    with pytest.raises(raddle.Error, match="must be given in out="):
        raddle.attention(*arrays, mask=mask_of(0), stream=0)
    raddle.attention(*arrays, mask=mask_of(0), out=Foreign(out), stream=0)
    assert torch.equal(out, raddle.attention(q, k, v, mask=mask_of(0)))


def test_a_graph_replays_with_new_lengths(torch):
    q = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device="cuda")
    v = torch.arange(1, 1025, device="cuda").half()[:, None].repeat(1, 1, 1, 64)
    lengths = torch.tensor([4], device="cuda")
    raddle.attention(q, v, v, kv_lengths=lengths)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = raddle.attention(q, v, v, kv_lengths=lengths)
    for length, mean in [(1000, 500.5), (1, 1), (0, 0)]:
        lengths.fill_(length)
        graph.replay()
        assert (out == mean).all()


def test_a_fault_waits_for_check_unless_every_call_checks(torch, monkeypatch):
    q, lengths = normal(torch, 1, 1, 1, 64), torch.tensor([2], device="cuda")
    raddle.attention(q, q, q, kv_lengths=lengths)
    with pytest.raises(raddle.Error, match="past the capacity"):
        raddle.check()
    monkeypatch.setenv("RADDLE_CHECK", "1")
    with pytest.raises(raddle.Error, match="past the capacity"):
        raddle.attention(q, q, q, kv_lengths=lengths)


def test_refusals(torch):
    q = normal(torch, 1, 2, 8, 128)
    with pytest.raises(raddle.Error, match=r"k is on the CPU, but .* for sm_90a"):
        raddle.attention(q, q.cpu(), q)
    with pytest.raises(raddle.Error, match=r"q is on a GPU, but .* for cpu"):
        raddle.compile((EXAMPLES / "attention.mlir").read_text(), "cpu").prefill(q, q, q)


@pytest.mark.parametrize(
    "environment", [{}, {"RADDLE_PTXAS": ""}, {"RADDLE_TRAP_ON_STALL": "1"}], ids=str
)
def test_raddle_run_checks_the_example(environment):
    printed = tool("raddle-run", EXAMPLES / "attention.mlir", "--random", "--check", **environment)
    assert "prefill on sm_90a" in printed
    assert printed.count("passed") == 2


def test_the_variants_example():
    assert run(sys.executable, EXAMPLES / "variants.py").count("on cuda: ") == 5


def test_a_module_compiled_ahead_of_time(torch, tmp_path):
    source, path = EXAMPLES / "attention.mlir", tmp_path / "attention.so"
    tool("raddle-compile", source, "--target=sm_90a", "--emit=shared", "-o", path)
    q, k = normal(torch, 2, 8, 150, 128), normal(torch, 2, 2, 170, 128)
    out, _ = raddle.load(path).prefill(q, k, k)
    assert_close(out, exact_attention(q, k, k, 0)[0])
    assert "us a call" in tool("raddle-run", path, "--random", "--benchmark")


def test_a_stalled_ring_traps_in_debug_mode():
    program = Path(__file__).parents[1] / "programs/stall.mlir"
    printed = tool("raddle-run", program, "--random", fails=True, RADDLE_TRAP_ON_STALL=1)
    assert "CUDA failed to finish its work" in printed


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_memcheck_is_clean(target, monkeypatch):
    monkeypatch.setenv("RADDLE_TARGET", target)
    sanitizer = shutil.which("compute-sanitizer") or "/usr/local/cuda/bin/compute-sanitizer"
    script = Path(__file__).parents[1] / "programs/edges.py"
    # These runs fill the disk cache, so that the sanitizer has only kernels to watch.
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda part: run(sys.executable, script, part, 8), range(8)))
    printed = run(
        sanitizer,
        "--tool=memcheck",
        "--error-exitcode=1",
        sys.executable,
        script,
        PYTORCH_NO_CUDA_MEMORY_CACHING=1,
    )
    assert "ERROR SUMMARY: 0 errors" in printed
    assert "calls: 344" in printed

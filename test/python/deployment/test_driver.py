"""The runtime against a mock of the CUDA driver, for machines and states that no test GPU has."""

from pathlib import Path

import pytest

from support import EXAMPLES, python, run, tool

MOCK = Path(__file__).parents[1] / "mock"


@pytest.fixture(scope="module")
def mock(tmp_path_factory):
    """The environment of a process that finds the mock."""
    folder = tmp_path_factory.mktemp("driver")
    run("cc", "-shared", "-fPIC", MOCK / "cuda.c", "-o", folder / "libcuda.so.1")
    return {"LD_LIBRARY_PATH": folder, "RADDLE_PTXAS": ""}


@pytest.fixture
def script(mock):
    prelude = (MOCK / "prelude.py").read_text()
    return lambda code, **environment: python(prelude + code, **mock | environment).strip()


def test_marks(script):
    code = """
mark = raddle._native.gpu_mark(0, 7)
put("busy", 1)
print(raddle._native.gpu_has_passed(mark))
raddle._native.gpu_wait(mark, 8)
print(get("stream_waits"), get("busy"))

put("captured", 9)
print(raddle._native.gpu_mark(0, 9), raddle._native.gpu_has_passed(mark))
raddle._native.gpu_wait(mark, 9)
print(raddle._native.gpu_has_passed(mark))
del mark
print(get("spoiled"), get("events"))"""
    assert script(code).splitlines() == ["False", "1 1", "None False", "True", "0 0"]


def test_a_module_that_is_freed_during_a_capture_is_unloaded_later(script):
    code = """
import gc
module = called()
put("captured", 9)
del module
gc.collect()
kept = called(stream=9)
print(get("spoiled"), get("libraries"))
put("captured", 0)
for _ in range(5):
    called()
    gc.collect()
print(get("libraries"))"""
    assert script(code).splitlines() == ["0 2", "2"]


def test_checks_of_every_call_leave_a_capture_whole(script):
    code = """
put("captured", 9)
called(stream=9)
called(stream=7)
put("fault", 1)
called(stream=9)
try:
    called(stream=7)
except raddle.Error as error:
    print(error)
print(get("spoiled"))"""
    fault, spoiled = script(code, RADDLE_CHECK=1).splitlines()
    assert "past the capacity" in fault
    assert spoiled == "0"


def test_the_default_streams_reach_the_driver(script):
    code = """
for stream in (0, 1, 2):
    called(stream)
    print(get("launched_on"))"""
    # The first two are one stream.
    assert script(code, RADDLE_CHECK=1).split() == ["0", "0", "2"]


def test_a_driver_without_memory_pools(script, mock):
    code = """
called()
raddle._native.gpu_free(0, raddle._native.gpu_allocate(0, 100, 7), 7)
print(get("allocations"))
put("captured", 9)
try:
    raddle._native.gpu_allocate(0, 100, 9)
except raddle.Error as error:
    print(error)"""
    status_words, refusal = script(code, MOCK_NO_POOLS=1).splitlines()
    assert status_words == "1"
    assert "no memory pools" in refusal
    printed = tool("raddle-run", EXAMPLES / "matmul.mlir", "--random", MOCK_NO_POOLS=1, **mock)
    assert "matmul on sm_90a" in printed


@pytest.mark.parametrize(
    ("setup", "target", "contexts"),
    [
        ("", "sm_90a", 0b00),
        ("put('contexts', 2)", "sm_80", 0b10),
        ("put('contexts', 3); cuda.cuCtxPushCurrent_v2(2)", "sm_80", 0b11),
    ],
)
def test_the_default_target_is_the_gpu_in_use(script, setup, target, contexts):
    printed = script(f"{setup}\nprint(raddle.compile(TEXT), get('contexts'))", MOCK_GPUS=98)
    assert printed == f"<raddle module for {target}: f> {contexts}"


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"MOCK_INIT": 100}, None),
        ({"MOCK_INIT": 34}, None),
        ({"MOCK_INIT": 803}, "the CUDA driver failed to start: error 803"),
        ({"MOCK_GPUS": 7}, "GPU 0 has compute capability 7.0"),
    ],
    ids=["no GPU", "a stub", "a mismatch", "an old GPU"],
)
def test_the_cpu_is_silently_the_default_only_without_a_gpu(script, mock, machine, cause):
    for printed in (
        script("print(raddle.compile(TEXT))", **machine),
        tool("raddle-run", EXAMPLES / "attention.mlir", "--random", **mock, **machine),
    ):
        assert " cpu: " in printed
        assert f"the CPU, because {cause}" in printed if cause else "because" not in printed


def test_plans_fill_the_gpu_that_holds_the_arrays(script):
    code = """
import os
for gpu in (0, 1, 0):
    q, out, k = (OnGpu((1, 1, n, 64), np.float16, gpu) for n in (1, 1, 1 << 15))
    print(raddle.plan(q, k, k).partitions, end=" ")
    raddle.attention(q, k, k, out=out, stream=7)
    print(raddle.stats().compiles + raddle.stats().cache_hits)
os.environ["RADDLE_MULTIPROCESSORS"] = "20"
print(raddle.plan(q, k, k).partitions, raddle.plan(q, k, k, multiprocessors=30).partitions)"""
    assert script(code, MOCK_GPUS=99).splitlines() == ["114 1", "108 2", "114 2", "20 30"]


def test_a_program_is_planned_for_the_gpu_that_gives_its_target(script, mock, tmp_path):
    code = """
for options in ({"target": "sm_90a"}, {"multiprocessors": 132}, {}, {"multiprocessors": 114}):
    raddle.compile(TEXT, **options)
    print(raddle.stats().compiles)"""
    assert script(code, RADDLE_CACHE_DIR=tmp_path / "python").split() == ["1", "1", "2", "2"]
    command = "raddle-run", EXAMPLES / "matmul.mlir", "--random"
    for flags, entries in (([], 1), (["--multiprocessors=114"], 1), (["--multiprocessors=132"], 2)):
        tool(*command, *flags, RADDLE_CACHE_DIR=tmp_path / "tool", **mock)
        assert len(list((tmp_path / "tool").iterdir())) == entries


LAUNCHES = """
q, out = (OnGpu((8, 8, 1024, 64), np.float16) for _ in range(2))
t = "tensor<8x8x1024x64xf16>"
module = raddle.compile(f'''func.func @f(%q: {t}) -> {t} {{
  %a = raddle.attention %q, %q, %q : {t}, {t}, {t} -> {t}
  return %a : {t}
}}''')
for stream in (7, 1080, 1016, 7):
    module.f(q, out=out, stream=stream)
    print(get("launched_blocks"))"""


def test_a_decode_of_several_waves_leaves_no_room_for_a_second_block(script):
    """The second call asks for more shared memory than the first, and during a capture."""
    code = """
module = raddle.compile('''!q = tensor<?x32x1x128xf16>
!k = !raddle.cache<?x8x?x128xf16, bnsh>
func.func @f(%q: !q, %k: !k, %n: tensor<?xi32>) -> !q {
  %a = raddle.attention %q, %k, %k kv_lengths(%n : tensor<?xi32>) : !q, !k, !k -> !q
  return %a : !q
}''')
for batch in (1, 40, 1):
    q, out = (OnGpu((batch, 32, 1, 128), np.float16) for _ in range(2))
    module.f(q, OnGpu((batch, 8, 64, 128), np.float16), OnGpu(batch, np.int32), out=out, stream=7)
    put("captured", 7)
    print(2 * get("launched_shared_bytes") > 227 << 10, get("spoiled"))"""
    assert script(code).splitlines() == ["False 0", "True 0", "False 0"]


def test_persistent_blocks_fill_the_streams_green_context(script):
    assert script(LAUNCHES).split() == ["114", "80", "16", "114"]


def test_a_driver_without_green_contexts(script, tmp_path):
    flags = "-shared", "-fPIC", "-DBEFORE_GREEN_CONTEXTS"
    run("cc", *flags, MOCK / "cuda.c", "-o", tmp_path / "libcuda.so.1")
    assert script(LAUNCHES, LD_LIBRARY_PATH=tmp_path).split() == ["114"] * 4


@pytest.mark.parametrize(("version", "warns"), [(12020, True), (12040, False)])
def test_an_old_driver_without_a_ptxas_is_reported(script, version, warns):
    assert ("raddle[ptxas]" in script("raddle.compile(TEXT)", MOCK_CUDA=version)) == warns


def test_a_benchmark_is_set_against_the_gpus_limits(script):
    code = """
for queries in (1, 1024):
    q, k, v, out = (OnGpu((1, 2, n, 64), np.float16) for n in (queries, 1024, 1024, queries))
    timing = raddle.benchmark(lambda: raddle.attention(q, k, v, out=out, stream=7))
    print(timing.bound, timing.least_seconds, "of the GPU's limit" in str(timing), sep=",")"""
    decode, prefill = (line.split(",") for line in script(code).splitlines())
    assert (decode[::2], prefill[::2]) == (["memory", "True"], ["the tensor cores", "True"])
    assert float(decode[1]) == pytest.approx(2 * 1025 * 256 / 3.352e12, rel=1e-3)
    assert float(prefill[1]) == pytest.approx(2 * 1024**2 * 256 / (114 * 4096 * 1.98e9))

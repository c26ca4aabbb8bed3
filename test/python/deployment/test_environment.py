"""Environment variables, and the programs that the compiler runs."""

import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import raddle
from support import EXAMPLES, python, tool

TEXT = """func.func @f(%x: tensor<?xf32>) -> tensor<?xf32> {
  %y = arith.mulf %x, %x : tensor<?xf32>
  return %y : tensor<?xf32>
}"""
COMPILE = f"import raddle; raddle.compile({TEXT!r}, 'sm_90a')"


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RADDLE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.mark.parametrize(
    ("size", "kept"),
    [("10G", 2), ("1t", 2), ("3GiB", 2), ("2100MB", 2), ("2000M", 1), ("", 1), ("1K", 0), ("0", 0)],
)
def test_the_size_of_the_cache_takes_a_unit(cache, monkeypatch, size, kept):
    cache.mkdir()
    with open(cache / ("0" * 64), "wb") as old:
        old.truncate(2 << 30)
    os.utime(old.name, (0, 0))
    monkeypatch.setenv("RADDLE_CACHE_BYTES", size)
    raddle.compile(TEXT, "cpu")
    assert len(list(cache.iterdir())) == kept


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("RADDLE_CACHE_BYTES", size) for size in ("ten", "-1", "1.5G", "10X", "1e9", "9" * 30)),
        ("RADDLE_CACHE_DIR", "~no such user/x"),
        ("RADDLE_TRAP_ON_STALL", "true"),
        ("RADDLE_CHECK", "true"),
        ("RADDLE_TARGET", "gpu"),
        ("RADDLE_PLAN_FOR", "h100"),
    ],
)
def test_a_value_that_makes_no_sense_is_refused(monkeypatch, name, value):
    monkeypatch.setenv("RADDLE_TARGET", "cpu")
    monkeypatch.setenv(name, value)
    with pytest.raises(raddle.Error, match=f"'{value}'"):
        raddle.compile(TEXT).f(np.ones(3, np.float32))


@pytest.mark.parametrize(
    ("name", "value", "folder"),
    [("RADDLE_CACHE_DIR", "~/x", "x"), ("XDG_CACHE_HOME", "", ".cache/raddle/modules")],
)
def test_a_cache_in_the_home_folder(tmp_path, monkeypatch, name, value, folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("RADDLE_CACHE_DIR")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv(name, value)
    raddle.compile(TEXT, "cpu")
    assert os.listdir() == ["home"]
    assert len(os.listdir(tmp_path / "home" / folder)) == 1


def test_an_entry_does_not_pass_for_another_programs(cache):
    raddle.compile(TEXT, "cpu")
    (square,) = cache.iterdir()
    raddle.compile(TEXT.replace("mulf", "addf"), "cpu")
    (double,) = set(cache.iterdir()) - {square}
    double.replace(square)
    assert raddle.compile(TEXT, "cpu").f(np.float32([3])) == 9


def test_raddle_run_takes_its_plans_from_the_environment():
    command = "raddle-run", EXAMPLES / "attention.mlir", "--random", "--target=cpu"
    assert "'h100' is not supported" in tool(*command, fails=True, RADDLE_PLAN_FOR="h100")


@pytest.fixture
def ptxas(tmp_path, monkeypatch, cache):
    """Puts a shell script first on PATH as ptxas. Its fifth argument is its output."""

    def install(script):
        (tmp_path / "ptxas").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "ptxas").chmod(0o755)
        return tmp_path / "ptxas"

    monkeypatch.delenv("RADDLE_PTXAS", raising=False)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    return install


OLD = "echo \"ptxas fatal : Value 'sm_90a' is not defined for option 'gpu-name'\" >&2; exit 255"
# Any ELF file will do for a cubin that is never loaded.
CUBIN = EXAMPLES.parent / "test/python/stored/format-1.so"
WORKING = f'cp "{CUBIN}" "$5"'


def has_cubin(cache):
    (entry,) = cache.iterdir()
    assert b".target sm_90a" in entry.read_bytes()
    return CUBIN.read_bytes() in entry.read_bytes()


@pytest.mark.parametrize("script", [OLD, "kill -KILL $$", "true"], ids=["old", "killed", "idle"])
def test_the_driver_assembles_where_a_ptxas_that_was_found_fails(ptxas, cache, script):
    ptxas(script)
    raddle.compile(TEXT, "sm_90a")
    assert not has_cubin(cache)


@pytest.mark.parametrize("name", ["ptxas", "~/ptxas"])
def test_a_ptxas_that_was_chosen_must_work(ptxas, monkeypatch, name):
    monkeypatch.setenv("HOME", str(ptxas(OLD).parent))
    monkeypatch.setenv("RADDLE_PTXAS", name)
    with pytest.raises(raddle.Error, match=r"(?s)'sm_90a' is not defined.*Set RADDLE_PTXAS"):
        raddle.compile(TEXT, "sm_90a")


def test_an_upgraded_ptxas_is_used(ptxas, cache):
    os.utime(ptxas(OLD), (0, 0))
    raddle.compile(TEXT, "sm_90a")
    ptxas(WORKING)
    raddle.compile(TEXT, "sm_90a")
    assert sum(CUBIN.read_bytes() in entry.read_bytes() for entry in cache.iterdir()) == 1


@pytest.mark.parametrize(("script", "works"), [(WORKING, True), (OLD, False)], ids=["new", "old"])
def test_a_process_that_ignores_its_children(ptxas, cache, script, works):
    ptxas(script)
    python("import signal; signal.signal(signal.SIGCHLD, signal.SIG_IGN)\n" + COMPILE)
    assert has_cubin(cache) == works


def test_a_missing_temporary_folder(ptxas, cache, tmp_path):
    python(COMPILE, RADDLE_PTXAS=ptxas(WORKING), TMPDIR=tmp_path / "gone")
    assert has_cubin(cache)
    flags = ["--emit=shared", "-o", tmp_path / "m.so"]
    tool("raddle-compile", EXAMPLES / "matmul.mlir", *flags, TMPDIR=tmp_path / "gone")
    assert dir(raddle.load(tmp_path / "m.so")) == ["matmul"]


@pytest.mark.parametrize("chosen", [False, True])
def test_ctrl_c_during_ptxas(ptxas, cache, tmp_path, monkeypatch, chosen):
    path = ptxas(f'touch "{tmp_path}/started"; exec sleep 100')
    if chosen:
        monkeypatch.setenv("RADDLE_PTXAS", str(path))
    code = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n" + COMPILE
    with subprocess.Popen(
        [sys.executable, "-c", code], stderr=subprocess.PIPE, text=True, start_new_session=True
    ) as child:
        while child.poll() is None and not (tmp_path / "started").exists():
            time.sleep(0.05)
        os.killpg(child.pid, signal.SIGINT)
        printed = child.communicate(timeout=50)[1]
    assert printed.endswith("KeyboardInterrupt\n")
    assert "raddle.Error" not in printed
    assert not cache.exists()


def test_a_ptxas_that_serialises_the_products_is_reported(ptxas, cache, tmp_path):
    note = "(C7511) Potential Performance Loss: wgmma.mma_async instructions are serialized"
    ptxas(f"echo 'ptxas info : {note}'; {WORKING}")
    with pytest.warns(RuntimeWarning, match=r"ptxas has serialised .* 'raddle\[ptxas\]'"):
        raddle.compile(TEXT, "sm_90a")
    (source := tmp_path / "f.mlir").write_text(TEXT)
    printed = tool(
        "raddle-compile", source, "--target=sm_90a", "--emit=object", "-o", tmp_path / "f.o"
    )
    assert printed.startswith("warning: ")


def test_the_ptxas_of_the_extra_comes_before_the_one_on_the_path(
    ptxas, cache, tmp_path, monkeypatch
):
    (folder := tmp_path / "site/nvidia/cuda_nvcc/bin").mkdir(parents=True)
    ptxas(WORKING).rename(folder / "ptxas")
    ptxas(OLD)
    (info := tmp_path / "site/nvidia_cuda_nvcc_cu12-12.9.dist-info").mkdir()
    (info / "METADATA").write_text("Name: nvidia-cuda-nvcc-cu12\nVersion: 12.9\n")
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    python(COMPILE)
    assert has_cubin(cache)

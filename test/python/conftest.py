import os
import sys

import pytest

import raddle
from support import Backend, gpu_problem


def pytest_addoption(parser):
    parser.addoption("--require-gpu", action="store_true", help="fail where GPU tests would skip")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and (problem := gpu_problem()):
        (pytest.fail if item.config.getoption("--require-gpu") else pytest.skip)(problem)


def pytest_runtest_teardown(item):
    # Some tests take many gigabytes, which other processes' tests need next.
    if item.get_closest_marker("gpu") and not gpu_problem():
        sys.modules["torch"].cuda.empty_cache()


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    # The workers of one run share a cache, so that each variant is compiled once.
    own = tmp_path_factory.getbasetemp()
    run = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    os.environ["RADDLE_CACHE_DIR"] = str(run / "modules")
    for name in ("RADDLE_TARGET", "RADDLE_PLAN_FOR", "RADDLE_MULTIPROCESSORS"):
        os.environ.pop(name, None)


GPUS = [pytest.param(target, marks=pytest.mark.gpu) for target in ("sm_90a", "sm_80")]


def make_backend(name, monkeypatch):
    plans = name.removeprefix("cpu-as-")
    if name == "sm_80":
        monkeypatch.setenv("RADDLE_TARGET", name)
        # An H100 has no use for a cubin of this code, which would double the time to compile.
        monkeypatch.setenv("RADDLE_PTXAS", "")
    elif name != plans:
        monkeypatch.setenv("RADDLE_PLAN_FOR", plans)
    return Backend(on_gpu=name.startswith("sm"), as_gpu=name != plans, plans=plans)


@pytest.fixture(params=["cpu", "cpu-as-sm_90a", *GPUS])
def backend(request, monkeypatch):
    """Each way to run a kernel. "cpu-as" runs that GPU's plans and its schedule on the CPU."""
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", "cpu-as-sm_90a", "cpu-as-sm_80", *GPUS])
def router(request, monkeypatch):
    """Like `backend`, for tests that depend on each target's table."""
    return make_backend(request.param, monkeypatch)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    """PyTorch's default device, with a fixed seed and nothing compiled."""
    import torch

    torch.manual_seed(0)
    torch.compiler.reset()
    with torch.device(request.param):
        yield request.param


@pytest.fixture
def scratch_taken(monkeypatch):
    """The bytes of workspace of each call so far."""
    taken = []
    for name in ("call", "repeat"):
        call = getattr(raddle._native, name)
        monkeypatch.setattr(raddle._native, name, lambda *x, f=call: (taken.append(x[4]), f(*x)))
    return taken

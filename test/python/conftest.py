import os
import sys

import pytest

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
    os.environ["RADDLE_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))
    for name in ("RADDLE_TARGET", "RADDLE_PLAN_FOR"):
        os.environ.pop(name, None)


@pytest.fixture(params=["cpu", "cpu-as-sm_90a", pytest.param("sm_90a", marks=pytest.mark.gpu)])
def backend(request, monkeypatch):
    """Each way to run a kernel."""
    if request.param == "cpu-as-sm_90a":
        monkeypatch.setenv("RADDLE_PLAN_FOR", "sm_90a")
    return Backend(on_gpu=request.param == "sm_90a", as_gpu=request.param == "cpu-as-sm_90a")

"""Calls the compiler, and tells the user what it did."""

import functools
import importlib.metadata
import json
import logging
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextvars import ContextVar
from typing import NamedTuple

from raddle import _native
from raddle._native import Error
from raddle._run.status import is_switched_on

_logger = logging.getLogger("raddle")
# The assemblers of earlier drivers make each wgmma wait for the one before.
_LEAST_FAST_DRIVER = 12040

explanation: ContextVar[Callable[[], str] | None] = ContextVar("explanation", default=None)
"""Gives the plans of the calls that are running, for their arrays' own sizes and addresses."""


class Source(NamedTuple):
    """The arguments of the compiler."""

    text: str | bytes
    name: str | None
    target: str
    plan_for: str | None
    multiprocessors: int


@functools.cache
def prefer_packaged_ptxas() -> None:
    """That of the extra `ptxas`. Its machine code runs under every driver for CUDA 12 or later."""
    for package in importlib.metadata.distributions(name="nvidia-cuda-nvcc-cu12"):
        path = package.locate_file("nvidia/cuda_nvcc/bin/ptxas")
        return _native.prefer_ptxas(os.fsencode(str(path)))


def _warn_of_slow_code(remarks: list[str], target: str, gpu: int | None) -> None:
    problems = [x.removeprefix("warning: ") for x in remarks if x.startswith("warning: ")]
    by_driver = target == "sm_90a" and gpu is not None and not _native.has_ptxas()
    if by_driver and _native.gpu_info(gpu or 0)[0] < _LEAST_FAST_DRIVER:
        problems.append(
            "there is no ptxas, and a driver from before CUDA 12.4 assembles kernels that take up "
            "to twice as long; pip install 'raddle[ptxas]'"
        )
    if problems:
        warnings.warn(problems[0], RuntimeWarning, stacklevel=1)


def _plans_of(source: Source) -> str:
    try:
        if explain := explanation.get():
            return explain()
        return "\n".join(x["text"] for x in json.loads(_native.plan(source.text, *source[2:])))
    except Error as error:
        # The call itself is about to be refused, or else it must not be.
        return f"no plan: {error}"


def compile_source(source: Source, gpu: int | None) -> "_native.ModuleInfo":
    """`gpu` is the one that it will run on, if that is known."""
    prints = is_switched_on("RADDLE_LOG")
    if source.target != "cpu":
        prefer_packaged_ptxas()
    compiles, start = _native.counts()[0], time.perf_counter()
    info = _native.compile(*source)
    seconds, remarks = time.perf_counter() - start, _native.remarks().splitlines()
    _warn_of_slow_code(remarks, source.target, gpu)
    if prints or _logger.isEnabledFor(logging.INFO):
        what = f"{', '.join(function[1] for function in info[2])} for {source.target}"
        is_new = _native.counts()[0] > compiles
        done = f"compiled {what}" if is_new else f"read {what} from the disk cache"
        lines = [f"{done} in {seconds:.3f} s", *remarks, *_plans_of(source).splitlines()]
        message = "\n  ".join(lines)
        _logger.info("%s", message)
        if prints:
            print(f"raddle: {message}", file=sys.stderr, flush=True)
    return info

"""The target, the plans and the count of multiprocessors that a call or the environment chooses."""

import os
import re

import numpy as np

from raddle import _native
from raddle._native import Error

_MOST_MULTIPROCESSORS = 1024


def chosen_target() -> str | None:
    return os.environ.get("RADDLE_TARGET") or None


def chosen_plans(target: str) -> str | None:
    return os.environ.get("RADDLE_PLAN_FOR") or None if target == "cpu" else None


def chosen_multiprocessors(plans: str, gpu: int | None, given: int | None = None) -> int:
    """The count that plans for the target `plans` should fill, or 0 for the compiler's default."""
    expected = f"a count from 1 to {_MOST_MULTIPROCESSORS}"
    if given is not None:
        whole = isinstance(given, int | np.integer) and not isinstance(given, bool)
        if not whole or not 1 <= given <= _MOST_MULTIPROCESSORS:
            raise Error(f"multiprocessors must be {expected}, got {given!r}")
        return int(given)
    if plans == "cpu":
        return 0
    if text := os.environ.get("RADDLE_MULTIPROCESSORS"):
        if not re.fullmatch("[0-9]{1,9}", text) or not 1 <= int(text) <= _MOST_MULTIPROCESSORS:
            raise Error(f"RADDLE_MULTIPROCESSORS is {text!r}, expected {expected}")
        return int(text)
    return 0 if gpu is None else _native.gpu_multiprocessors(gpu)


def check_target(name: str, target: object) -> None:
    if target is not None and not (isinstance(target, str) and target.isprintable()):
        raise Error(f"{name} must be 'cpu', 'sm_90a' or 'sm_80', got {target!r}")

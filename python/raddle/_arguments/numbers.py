"""Checks of scalar arguments."""

import math
import operator
from typing import SupportsFloat, cast

from raddle._native import Error

MOST_FLOAT = 3.4e38


def one_of(name: str, given: object, choices: tuple[str | None, ...]) -> None:
    if not (given is None or isinstance(given, str)) or given not in choices:
        listed = ", ".join([repr(choice) for choice in choices])
        raise Error(f"{name} must be one of {listed}, got {given!r}")


def integer(name: str, value: object) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)  # type: ignore[arg-type]
    except TypeError:
        pass
    raise Error(f"{name} must be an integer, got {value!r}")


def clamped_integer(name: str, value: object) -> int:
    """The integer, brought within 64 bits."""
    limit = (1 << 63) - 1
    return max(-limit, min(integer(name, value), limit))


def real(name: str, value: object) -> float:
    try:
        if not isinstance(value, str | bytes | bool) and getattr(value, "ndim", 0) == 0:
            return float(cast(SupportsFloat, value))
    except OverflowError:
        return math.inf
    except (TypeError, ValueError):
        pass
    raise Error(f"{name} must be a number, got {value!r}")
